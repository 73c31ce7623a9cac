import dataclasses
from collections.abc import Callable

from torch import Tensor, nn


@dataclasses.dataclass(frozen=True, eq=False)
class DiscreteActionValue:
    """Q for every action, as `q_values` [B, actions]."""

    q_values: Tensor

    @property
    def greedy_actions(self) -> Tensor:
        return self.q_values.detach().argmax(1)

    @property
    def max(self) -> Tensor:
        return self.evaluate_actions(self.greedy_actions)

    def evaluate_actions(self, actions: Tensor) -> Tensor:
        """Q [B] of actions [B]."""
        return self.q_values.gather(1, actions.long().unsqueeze(1)).squeeze(1)


@dataclasses.dataclass(frozen=True, eq=False)
class ContinuousActionValue:
    """Q as a function, from actions [B, D] to values [B, 1]."""

    evaluate_actions: Callable[[Tensor], Tensor]


class DiscreteActionValueHead(nn.Module):
    """Values [B, actions] to a `DiscreteActionValue`."""

    def forward(self, q_values: Tensor) -> DiscreteActionValue:
        return DiscreteActionValue(q_values)
