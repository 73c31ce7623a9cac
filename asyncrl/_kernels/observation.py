"""The input layer: find what changed in an observation, normalise it, put channels last."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from asyncrl._kernels.jit import Floats, kernel
from asyncrl._kernels.layer import Layer
from asyncrl._kernels.simd import LANES, load, unequal_lanes

_lowest_bit: Any = trailing_zeros


@kernel
def read_observation(
    layer: Layer, observation: NDArray[Any], seen: Floats, mean: Floats, scale: Floats, limit: float
) -> None:
    """Set `layer.current` to clip((observation - mean) * scale, -limit, limit).

    Args:
        observation: [channels, P], uint8 or float32.
        seen: [channels, P], the observation before; NaN at first. Updated.
        mean, scale: [channels, P].
    """
    current, changed = layer.current, layer.changed
    channels, positions = seen.shape
    changed[:] = 0
    for c in range(channels):
        for start in range(0, positions, LANES):
            if start + LANES <= positions:
                pending = unequal_lanes(load(observation, c, start), load(seen, c, start))
            else:
                pending = (1 << (positions - start)) - 1
            while pending:
                p = start + _lowest_bit(pending)
                pending &= pending - 1
                raw = np.float32(observation[c, p])
                if raw != seen[c, p]:
                    seen[c, p] = raw
                    value = (raw - mean[c, p]) * scale[c, p]
                    current[p, c] = limit if value > limit else -limit if value < -limit else value
                    changed[p] = 1
