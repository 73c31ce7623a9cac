"""A user's own term, on top of an algorithm's loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.errors import MisfitError
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.trees import map_leaves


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
        rollouts: Each one's first row in the output, and its tensors but for the extras.
    """

    usual: Loss
    usual_outputs: int
    term: Callable[[RolloutTensors], Any]
    weight: float
    rollouts: Sequence[tuple[int, RolloutTensors]]

    def __post_init__(self) -> None:
        self.rows = self.usual.rows

    @property
    def steps(self) -> int:
        return self.usual.steps

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        total, statistics = self.usual(output)
        extras = output[self.usual_outputs :]
        for start, rollout in self.rollouts:
            added = self.weight * term_of(self.term, rollout, extras, start)
            total = total + added
            statistics["loss"] += added.item() / self.steps
        return total, statistics


def term_of(
    term: Callable[[RolloutTensors], Any], rollout: RolloutTensors, extras: Any, start: int
) -> Tensor:
    """Of a rollout whose rows of `extras` begin at `start`."""
    own = map_leaves(lambda x: x[start : start + len(rollout.rewards)], extras)
    value = term(dataclasses.replace(rollout, extras=own))
    if isinstance(value, int | float) or (torch.is_tensor(value) and not value.ndim):
        return torch.as_tensor(value)
    found = f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else repr(value)
    raise MisfitError(f"extra_loss gave {found}; return one number, such as a .sum() over steps.")
