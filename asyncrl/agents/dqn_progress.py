"""What DQN's actors and its learner tell one another, in memory that is shared and saved."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.kernels.atomic import add

STEPS, DUE, UPDATES = range(3)
_AVERAGES = ("average_q", "average_loss", "average_td_error")
_DECAY = 0.99


class Progress(nn.Module):
    """A module, so that it is shared, saved and frozen like any other part of an agent.

    Attributes:
        counts: The steps taken, the updates that they call for, and the updates done.
        averages: Running sums of `_AVERAGES`, and last their total weight.
    """

    counts: Tensor
    averages: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Shared from the start, since moving them would strand the views.
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64).share_memory_())
        self.register_buffer("averages", torch.zeros(4, dtype=torch.float64).share_memory_())
        self._view()

    def add(self, cell: int, amount: int = 1) -> int:
        """Returns the new count."""
        return add(self._counts, cell, amount)

    def count(self, cell: int) -> int:
        return self._counts.item(cell)

    @property
    def backlog(self) -> int:
        return self._counts.item(DUE) - self._counts.item(UPDATES)

    def note_update(self, q: float, loss: float, td_error: float) -> None:
        self._averages *= _DECAY
        self._averages += (q, loss, td_error, 1)

    def statistics(self) -> dict[str, float]:
        *sums, weight = self._averages.tolist()
        pairs = zip(_AVERAGES, sums, strict=True)
        return {name: total / weight if weight else math.nan for name, total in pairs}

    def start_at(self, step: int) -> None:
        if not step:
            self._counts[:], self._averages[:] = 0, 0
        self._counts[STEPS] = step

    def _view(self) -> None:
        self._counts, self._averages = self.counts.numpy(), self.averages.numpy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._view()
