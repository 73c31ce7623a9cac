"""PPO's loss. Equation numbers are those of Schulman et al. 2017."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.kernels.jit import Floats
from asyncrl.kernels.ppo import ppo_gradient
from asyncrl.losses.actor_critic import warm_tables
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import Tables, log_probs_of

LOG_PROB, ADVANTAGE, VALUE, RETURN = range(4)  # The columns of `targets`.
STATISTICS = ("loss", "entropy", "mean_value", "kl", "clip_fraction")


class PpoSettings(NamedTuple):
    clip_eps: float
    clip_eps_vf: float  # infinite for none
    value_coef: float
    entropy_coef: float


def ppo_losses(
    log_probs: Tensor, entropies: Tensor, values: Tensor, targets: Tensor, settings: PpoSettings
) -> tuple[Tensor, ...]:
    """Each step's loss (eq. 7 and 9), and then its other `STATISTICS`. All are [T].

    Args:
        targets: [T, 4]. The log-probability and the value are those of the model that acted.
    """
    old_log_probs, advantages, old_values, returns = targets.unbind(1)
    eps, log_ratios = settings.clip_eps, log_probs - old_log_probs
    ratios = log_ratios.exp()
    objectives = torch.min(ratios * advantages, ratios.clamp(1 - eps, 1 + eps) * advantages)
    errors = (values - returns).square()
    if (limit := settings.clip_eps_vf) < math.inf:
        held = values.clamp(old_values - limit, old_values + limit)
        errors = torch.max(errors, (held - returns).square())
    losses = settings.value_coef * errors - objectives - settings.entropy_coef * entropies
    divergences = (
        ratios - 1 - log_ratios
    )  # Their mean estimates KL(old, new), and none is negative.
    return losses, entropies, values, divergences, ((ratios - 1).abs() > eps).to(values.dtype)


@dataclasses.dataclass
class PpoLoss(Loss):
    """`weight` times the sum of `ppo_losses`. Its `STATISTICS` are means per step."""

    actions: NDArray[Any]
    targets: Floats
    settings: PpoSettings
    weight: float

    def __post_init__(self) -> None:
        self.rows = len(self.actions)

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        policy, values, rows = output[0], output[1].reshape(-1), self.rows
        log_probs = log_probs_of(policy, self.actions, len(values), values.device)
        known = log_probs, policy.entropy()[:rows], values[:rows], torch.from_numpy(self.targets)
        losses, *others = ppo_losses(*known, self.settings)
        means = torch.stack([losses, *others]).detach().mean(1).tolist()
        return self.weight * losses.sum(), self._statistics(means)

    def gradient(self, tables: Tables) -> LossStatistics | None:
        if not tables.is_actor_critic:
            return None
        tables.clear_grads(2)
        known = tables.parts, tables.as_floats(self.actions), self.targets
        arguments: Any = (
            *tables.values[:2],
            *known,
            (*self.settings, self.weight),
            *tables.grads[:2],
        )
        return self._statistics(ppo_gradient(*arguments))

    def _statistics(self, means: Any) -> LossStatistics:
        statistics = dict(zip(STATISTICS, means, strict=True))
        statistics["loss"] *= self.weight
        return statistics

    @staticmethod
    def warm_up() -> None:
        targets, settings = np.zeros((1, 4), np.float32), PpoSettings(0.0, 0.0, 0.0, 0.0)
        PpoLoss(np.zeros(1), targets, settings, 1.0).gradient(warm_tables())
