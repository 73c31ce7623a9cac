"""Heads for dueling, distributional and quadratic Q-functions. They have no parameters."""

import dataclasses
import math
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.bounds import Bounds
from asyncrl.checks import real_number, whole_number
from asyncrl.errors import MisfitError
from asyncrl.nn.constants import HeadWithConstants
from asyncrl.q_functions.action_value import DiscreteActionValue
from asyncrl.typed import typed


@dataclasses.dataclass(frozen=True, eq=False)
class DistributionalDiscreteActionValue(DiscreteActionValue):
    """Each action's return, as `log_probs` [B, actions, atoms] of `z_values` [atoms]."""

    log_probs: Tensor
    z_values: Tensor

    @property
    def q_dist(self) -> Tensor:
        return self.log_probs.exp()

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.q_values[rows], self.log_probs[rows], self.z_values)


@dataclasses.dataclass(frozen=True, eq=False)
class QuadraticActionValue:
    """Q(a) = v - |L^T (a - mu)|^2 / 2, with `mu` [B, D], `v` [B] and L, `lower`, [B, D, D]."""

    mu: Tensor
    lower: Tensor
    v: Tensor
    min_action: Tensor
    max_action: Tensor

    @property
    def greedy_actions(self) -> Tensor:
        return self.mu.detach().clamp(self.min_action, self.max_action)

    @property
    def max(self) -> Tensor:
        return self.evaluate_actions(self.greedy_actions)

    def evaluate_actions(self, actions: Tensor) -> Tensor:
        """Q [B] of actions [B, D]."""
        offsets = (actions.reshape(self.mu.shape) - self.mu).unsqueeze(2)
        return self.v - 0.5 * (offsets * self.lower).sum(1).square().sum(1)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return dataclasses.replace(self, mu=self.mu[rows], lower=self.lower[rows], v=self.v[rows])


class DuelingHead(nn.Module):
    """(advantages, value) to V + A - the actions' mean A (Wang et al. 2016, eq. 9).

    It follows `Branched(advantage layers, value layers)`. Their widths are [actions] and [1] or,
    in front of a `DistributionalHead`, [actions * atoms] and [atoms].
    """

    def forward(self, branches: tuple[Tensor, Tensor]) -> Tensor:
        advantages, value = branches
        if advantages.shape[1] % value.shape[1]:
            raise MisfitError(
                f"DuelingHead got {advantages.shape[1]} advantages for {value.shape[1]} values. "
                "Put the advantages first, as in Branched(advantages, value)."
            )
        advantages = advantages.unflatten(1, (-1, value.shape[1]))
        return (value.unsqueeze(1) + advantages - advantages.mean(1, keepdim=True)).flatten(1)


class DistributionalHead(nn.Module):
    """Logits [B, actions * n_atoms] to distributions of the return (Bellemare et al. 2017).

    The atoms are evenly spaced from `v_min` to `v_max`.
    """

    z_values: Tensor

    def __init__(self, n_atoms: int, v_min: float, v_max: float) -> None:
        super().__init__()
        if not real_number("v_min", v_min, -math.inf) < real_number("v_max", v_max, -math.inf):
            raise ValueError(f"v_min is {v_min} and v_max is {v_max}; make v_max the higher.")
        atoms = torch.linspace(v_min, v_max, whole_number("n_atoms", n_atoms, 2, 10_000))
        self.register_buffer("z_values", atoms)

    def forward(self, logits: Tensor) -> DistributionalDiscreteActionValue:
        log_probs = logits.unflatten(1, (-1, len(self.z_values))).log_softmax(2)
        means = log_probs.exp() @ self.z_values
        return DistributionalDiscreteActionValue(means, log_probs, self.z_values)


@typed
class QuadraticHead(HeadWithConstants):
    """A normalised advantage function (Gu et al. 2016), for Box actions of D numbers.

    It follows `Branched` layers for V [1], the best action [D], the logarithm of L's diagonal
    [D] and, if D > 1, the entries below that diagonal [D (D - 1) / 2].

    Args:
        scale_mu: Squash the best action into the bounds with tanh, where there are two. Any
            other dimension only starts inside its bounds.
    """

    low: Tensor
    high: Tensor
    constants: Tensor  # [3, D]: the best action is offset + span * sigmoid(2 x) + slope * x.

    def __init__(self, action_space: gym.spaces.Box, scale_mu: bool = True) -> None:
        super().__init__()
        if not isinstance(action_space, gym.spaces.Box):
            raise ValueError(f"action_space is {action_space}; a quadratic Q needs a Box.")
        self.scale_mu, largest = scale_mu, np.finfo(np.float32).max
        ends = action_space.low, action_space.high
        low, high = (x.astype(float).ravel().clip(-largest, largest) for x in ends)
        for name, bound in [("low", low), ("high", high)]:
            self.register_buffer(name, torch.tensor(bound, dtype=torch.float32), persistent=False)

        def constants(squashed: Any, start: Any) -> list[Any]:
            span = (self.high - self.low).clamp(max=float(largest)).numpy()
            squashed = np.broadcast_to(squashed, low.shape)
            return [np.where(squashed, low, start), span * squashed, ~squashed]

        bounds = Bounds.of(*ends)
        self._set_constants(
            constants(bounds.on_both_sides & scale_mu, bounds.centre),
            if_not_saved=constants(scale_mu and action_space.is_bounded(), 0),
        )

    def forward(self, branches: tuple[Tensor, ...]) -> QuadraticActionValue:
        v, mu, log_diagonal, *below = branches
        low, high, (offset, span, slope) = self.low, self.high, self.constants
        mu = offset + span * (2 * mu).sigmoid() + slope * mu  # The sigmoid is (1 + tanh(mu)) / 2.
        lower = log_diagonal.exp().diag_embed()
        if below:
            rows, columns = torch.tril_indices(len(low), len(low), -1)
            lower = lower.clone()
            lower[:, rows, columns] = below[0]
        return QuadraticActionValue(mu, lower, v.squeeze(1), low, high)
