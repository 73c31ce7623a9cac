"""A user's own term, on top of an algorithm's loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.errors import MisfitError
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import Tables
from asyncrl.trees import map_leaves

Rows = int | NDArray[Any]  # Each row of a rollout or, if they are consecutive, the first.


@dataclasses.dataclass(frozen=True)
class RolloutTensors:
    """What `extra_loss` gets: T consecutive steps of one episode, with a row for each.

    Attributes:
        observations: Those that the agent acted on, as the model's input.
        actions: As the policy drew them: counted from 0, and not clipped.
        rewards: [T], earned by those actions.
        extras: What the model returned after its usual outputs, with gradients.
    """

    observations: Any
    actions: Tensor
    rewards: Tensor
    extras: tuple[Any, ...] = ()


@dataclasses.dataclass
class ExtraLoss(Loss):
    """`usual`, plus `weight` times the `term` of each rollout.

    Attributes:
        usual_outputs: How many of the model's outputs are the algorithm's own.
        rollouts: Each one's rows in the output, and its tensors but for the extras.
    """

    usual: Loss
    usual_outputs: int
    term: Callable[[RolloutTensors], Any]
    weight: float
    rollouts: Sequence[tuple[Rows, RolloutTensors]]
    runs_own_code = True

    def __post_init__(self) -> None:
        self.rows = self.usual.rows

    @property
    def steps(self) -> int:
        return self.usual.steps

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        total, statistics = self.usual(output)
        added = self._terms(output)
        statistics["loss"] += added.item() / self.steps
        return total + added, statistics

    def gradient(self, tables: Tables) -> LossStatistics | None:
        self.usual.is_measured = True
        if (statistics := self.usual.gradient(tables)) is not None:
            added = tables.add_autograd(lambda output: (x := self._terms(output), x.item()))
            statistics["loss"] += added / self.steps
        return statistics

    def _terms(self, output: Any) -> Tensor:
        extras = output[self.usual_outputs :]
        first, *rest = (term_of(self.term, x, extras, rows) for rows, x in self.rollouts)
        return self.weight * sum(rest, first)


def term_of(
    term: Callable[[RolloutTensors], Any], rollout: RolloutTensors, extras: Any, rows: Rows
) -> Tensor:
    """Of a rollout that has these `rows` of `extras`."""
    index = slice(rows, rows + len(rollout.rewards)) if isinstance(rows, int) else rows
    own = map_leaves(lambda x: x[index], extras)
    value = term(dataclasses.replace(rollout, extras=own))
    if isinstance(value, int | float) or (torch.is_tensor(value) and not value.ndim):
        return torch.as_tensor(value)
    found = f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else repr(value)
    raise MisfitError(f"extra_loss gave {found}; return one number, such as a .sum() over steps.")
