import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from asyncrl.masks import Legal, require_width

_WORST = -1e30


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

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return dataclasses.replace(self, q_values=self.q_values[rows])


def only_legal(value: Any, legal: Legal) -> Any:
    """The same action values, in which no explorer would prefer an illegal action."""
    if legal is None:
        return value
    require_width(legal, value.q_values.shape[1:])
    q_values = value.q_values.masked_fill(torch.from_numpy(~legal), _WORST)
    if isinstance(value, DiscreteActionValue):
        return dataclasses.replace(value, q_values=q_values)
    return DiscreteActionValue(q_values)


@dataclasses.dataclass(frozen=True, eq=False)
class ContinuousActionValue:
    """Q as a function, from actions [B, D] to values [B, 1]."""

    evaluate_actions: Callable[[Tensor], Tensor]


class DiscreteActionValueHead(nn.Module):
    """Values [B, actions] to a `DiscreteActionValue`."""

    def forward(self, q_values: Tensor) -> DiscreteActionValue:
        return DiscreteActionValue(q_values)
