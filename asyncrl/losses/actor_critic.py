"""Advantages and the advantage actor-critic loss."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.kernels.actor_critic import actor_critic_gradient
from asyncrl.kernels.gaussian import gaussian_gradient
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import GAUSSIAN, PLAIN, SOFTMAX, Tables, log_probs_of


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
        step_rows: Those that are steps, where rows that only bootstrap lie between them.
        formula: In the place of `actor_critic_loss`. `gradient` knows nothing of it.
    """

    actions: NDArray[Any]
    advantages: list[float]
    weights: LossWeights
    value_errors: list[float] | None = None
    step_rows: list[int] | None = None
    formula: Callable[..., Tensor] = actor_critic_loss

    def __post_init__(self) -> None:
        self.rows = len(self.actions)

    @property
    def steps(self) -> int:
        return len(self.advantages)

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        (policy, values, *_), steps, rows = output, self.steps, self.step_rows or slice(self.rows)
        log_probs = log_probs_of(policy, self.actions, values.numel(), values.device)[rows]
        entropies, values = policy.entropy()[rows], values.reshape(-1)[rows]
        advantages = values.new_tensor(self.advantages)
        errors = [] if self.value_errors is None else [values.new_tensor(self.value_errors)]
        loss = self.formula(log_probs, entropies, values, advantages, self.weights, *errors)
        return loss, {
            "loss": loss.item() / steps,
            "entropy": sum(entropies.tolist()) / steps,
            "mean_value": sum(values.tolist()) / steps,
        }

    @np.errstate(all="ignore")  # An overflow shows in the gradient's norm.
    def gradient(self, tables: Tables) -> LossStatistics | None:
        is_known = tables.heads in ((SOFTMAX, PLAIN), (GAUSSIAN, PLAIN)) and tables.widths[1] == 1
        if not is_known or self.steps != self.rows:
            return None
        (policy, values), steps = tables.values, self.steps
        weights = float(self.weights.policy), float(self.weights.entropy), float(self.weights.value)
        if tables.heads[0] == SOFTMAX:
            taken = np.array([self.actions, self.advantages], np.float32)
            entropy = actor_critic_gradient(policy, tables.widths[0], taken, weights, *tables.grads)
        else:
            actions = np.array(self.actions, np.float32).reshape(steps, tables.constants.shape[1])
            known = actions, tables.constants, np.array(self.advantages, np.float32), weights
            entropy = gaussian_gradient(policy, *known, *tables.grads)
        if self.value_errors is not None:
            tables.grads[1][:steps, 0] = np.multiply(self.value_errors, -self.weights.value)
        statistics = {"entropy": entropy, "mean_value": sum(values[:steps, 0].tolist()) / steps}
        if self.is_measured:
            statistics["loss"] = self._loss_per_step(tables, entropy)
        return statistics

    def _loss_per_step(self, tables: Tables, entropy: float) -> float:
        errors, weights = np.array(self.value_errors or self.advantages), self.weights
        objective = np.dot(self.advantages, tables.log_probs(self.actions))
        total = 0.5 * weights.value * (errors @ errors) - weights.policy * objective
        return float(total / self.steps - weights.entropy * entropy)

    @staticmethod
    def warm_up() -> None:
        row, pair, weights = np.zeros((1, 1), np.float32), np.zeros((1, 2), np.float32), (0.0,) * 3
        actor_critic_gradient(row, 1, np.zeros((2, 1), np.float32), weights, row, row)
        gaussian_gradient(pair, row, np.ones((4, 1), np.float32), row[0], weights, pair, row)
