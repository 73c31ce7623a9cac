"""Which bounds of a Box are real, and where an untrained agent's actions start."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NO_BOUND = 1e9  # Some envs give the largest float in place of infinity.


class Bounds(NamedTuple):
    """Flat arrays, which are infinite where there is no bound."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]

    @classmethod
    def of(cls, low: ArrayLike, high: ArrayLike) -> Self:
        lows, highs = (np.asarray(x, np.float64).ravel() for x in (low, high))
        return cls(
            np.where(abs(lows) < _NO_BOUND, lows, -np.inf),
            np.where(abs(highs) < _NO_BOUND, highs, np.inf),
        )

    @property
    def on_both_sides(self) -> NDArray[np.bool_]:
        return np.isfinite(self.high - self.low)

    @property
    def span(self) -> NDArray[np.float64]:
        """The range, or 2 where it is infinite."""
        return np.where(self.on_both_sides, self.high - self.low, 2)

    @property
    def centre(self) -> NDArray[np.float64]:
        """The middle of a finite range. Otherwise the nearest point to 0 that is 1 inside."""
        inside = np.clip(0, self.low + 1, self.high - 1)
        return np.where(self.on_both_sides, self.low + self.span / 2, inside)
