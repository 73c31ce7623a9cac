"""Advantages and the advantage actor-critic loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.kernels.actor_critic import actor_critic_gradient
from asyncrl.kernels.policy import draw_actions
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import PLAIN, SOFTMAX, Tables, log_probs_of

Numbers = Sequence[float] | NDArray[Any]
_EVERY_ROW = np.zeros(0, np.int64)


class LossWeights(NamedTuple):
    policy: float
    entropy: float
    value: float


def generalized_advantages(
    rewards: Sequence[float], values: Sequence[float], gamma: float, gae_lambda: float
) -> list[float]:
    """A_t = sum over k of (gamma lambda)^k delta_{t+k} (Schulman et al. 2016, eq. 16).

    With lambda = 1 this is the n-step return minus the value (Mnih et al. 2016, Algorithm S3).

    Args:
        rewards: [T], from within one episode.
        values: [T + 1]. The last is the bootstrap: 0 if the episode terminated.
    """
    if len(values) != len(rewards) + 1:
        raise ValueError(f"Expected T rewards, T + 1 values; got {len(rewards)}, {len(values)}.")
    advantages, tail = [0.0] * len(rewards), 0.0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * values[t + 1] - values[t]
        advantages[t] = tail = delta + gamma * gae_lambda * tail
    return advantages


def actor_critic_loss(
    log_probs: Tensor,
    entropies: Tensor,
    values: Tensor,
    advantages: Tensor,
    weights: LossWeights,
    value_errors: Tensor | None = None,
) -> Tensor:
    """The loss of one rollout, summed over its steps (Mnih et al. 2016, section 4).

    All tensors are [T]. `advantages` and `value_errors` carry no gradient. The value target is
    V plus its error, which by default is the advantage.
    """
    shapes = [tuple(x.shape) for x in (log_probs, entropies, values, advantages)]
    if advantages.ndim != 1 or len(set(shapes)) != 1:
        raise ValueError(f"Expected four tensors of shape [T]; got {shapes}.")
    returns = (advantages if value_errors is None else value_errors) + values.detach()
    return (
        -weights.policy * (advantages * log_probs).sum()
        - weights.entropy * entropies.sum()
        + weights.value * 0.5 * (returns - values).square().sum()
    )


@dataclasses.dataclass
class ActorCriticLoss(Loss):
    """`actor_critic_loss`, for a model that returns a policy and values.

    Its statistics are means per step: `loss`, `entropy` and `mean_value`.

    Attributes:
        actions: One for each of the output's first rows.
        advantages, value_errors: One for each step.
        step_rows: The rows that are steps, where rows that only bootstrap lie between them.
        formula: A user's, in the place of `actor_critic_loss`.
    """

    actions: NDArray[Any]
    advantages: Numbers
    weights: LossWeights
    value_errors: Numbers | None = None
    step_rows: Sequence[int] | NDArray[Any] | None = None
    formula: Callable[..., Tensor] | None = None

    def __post_init__(self) -> None:
        self.rows, self.runs_own_code = len(self.actions), self.formula is not None

    @property
    def steps(self) -> int:
        return len(self.advantages)

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        (policy, values, *_), rows = output, self._step_rows()
        log_probs = log_probs_of(policy, self.actions, values.numel(), values.device)
        return self._of(log_probs[rows], policy.entropy()[rows], values.reshape(-1)[rows])

    def gradient(self, tables: Tables) -> LossStatistics | None:
        if not tables.is_actor_critic:
            return None
        if self.formula is None:
            errors = self.advantages if self.value_errors is None else self.value_errors
            totals = self._fill(tables, np.array([self.advantages, errors], float), self.weights)
            return self._statistics(*totals)
        # Autograd need only go back as far as the formula's arguments.
        known = np.vstack([tables.scores(self.actions), tables.values[1][: self.rows, 0]])
        leaves = [torch.from_numpy(x).requires_grad_() for x in known[:, self._step_rows()]]
        with torch.enable_grad():
            loss, statistics = self._of(*leaves)
        loss.backward()
        grads = [np.zeros(self.steps) if x.grad is None else x.grad.numpy() for x in leaves]
        self._fill(tables, np.array([grads[0], grads[2], grads[1]], float), LossWeights(-1, -1, -1))
        return statistics

    def _step_rows(self) -> Any:
        return slice(self.rows) if self.step_rows is None else np.asarray(self.step_rows)

    def _of(
        self, log_probs: Tensor, entropies: Tensor, values: Tensor
    ) -> tuple[Tensor, LossStatistics]:
        advantages = values.new_tensor(self.advantages)
        errors = [] if self.value_errors is None else [values.new_tensor(self.value_errors)]
        formula = self.formula or actor_critic_loss
        loss = formula(log_probs, entropies, values, advantages, self.weights, *errors)
        return loss, self._statistics(loss.item(), entropies.sum().item(), values.sum().item())

    def _statistics(self, loss: float, entropy: float, value: float) -> LossStatistics:
        steps = self.steps
        return {"loss": loss / steps, "entropy": entropy / steps, "mean_value": value / steps}

    def _fill(self, tables: Tables, factors: Any, weights: LossWeights) -> tuple[float, ...]:
        rows = _EVERY_ROW if self.step_rows is None else np.array(self.step_rows, np.int64)
        if len(rows) not in (0, self.steps):
            raise ValueError(f"There are {self.steps} advantages for {len(rows)} steps.")
        (table, values, *extras), (table_grads, value_grads, *_) = tables.values, tables.grads
        if extras:
            tables.clear_grads(2)
        scales = float(weights.policy), float(weights.entropy), float(weights.value)
        assert tables.parts is not None
        parts, actions = tables.parts, tables.as_floats(self.actions)
        return actor_critic_gradient(
            table, values, parts, actions, rows, factors, scales, table_grads, value_grads
        )

    @staticmethod
    def warm_up() -> None:
        ActorCriticLoss(np.zeros(1), [0], LossWeights(0, 0, 0)).gradient(warm_tables())


def warm_tables() -> Tables:
    """The smallest of an actor-critic. Making them compiles the kernels for acting."""
    row, parts = np.zeros((1, 1), np.float32), np.array([[0, 0, 1.0, 0, 0, 0, 0, 0]])
    tables = Tables((SOFTMAX, PLAIN), [1, 1], parts, [row] * 2, [row.copy()] * 2)
    draw_actions(row, 0, parts, np.zeros((1, 1)), row.copy())
    tables.scores(row)
    return tables
