"""What a network needs of a loss."""

import abc
from typing import Any

from torch import Tensor

from asyncrl.losses.outputs import Tables

LossStatistics = dict[str, Any]


class Loss(abc.ABC):
    """The loss of one update. It holds the update's data, and is given the model's output.

    `__call__` is the definition, and is all that a new loss needs.

    Attributes:
        rows: The loss is on the first so many rows of the output. Later ones only bootstrap.
        steps: How many of those its statistics are over.
        is_measured: If False, the statistics may leave out what is costly to find.
        runs_own_code: `gradient` calls a user's code, which may read the model's parameters.
    """

    rows: int
    is_measured = True
    runs_own_code = False

    @property
    def steps(self) -> int:
        return self.rows

    @abc.abstractmethod
    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        """A number to descend on, from what the model's `forward` returned."""

    def gradient(self, tables: Tables) -> LossStatistics | None:
        """Fill `tables.grads[i][:rows]` in closed form. None leaves it to autograd."""
        return None

    def is_finite(self, statistics: LossStatistics) -> bool:
        """False drops the update. For a loss whose gradient is finite even if it is not."""
        return True

    @staticmethod
    def warm_up() -> None:
        """Compile the kernels of `gradient`."""
        return
