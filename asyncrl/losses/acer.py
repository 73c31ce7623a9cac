"""ACER's targets and losses. Equation numbers are those of Wang et al. 2017."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Categorical, Normal, kl_divergence

from asyncrl.kernels.acer import acer_gradient
from asyncrl.kernels.jit import Floats
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import PLAIN, SOFTMAX, Outputs, Tables, parameters_of


class AcerSettings(NamedTuple):
    gamma: float
    beta: float
    policy_weight: float
    q_weight: float
    truncation: float  # c; infinite for none
    delta: float  # infinite for no trust region
    use_q_opc: bool


def retrace(
    rewards: Sequence[float], q_taken: Tensor, values: Tensor, traces: Tensor, gamma: float
) -> Tensor:
    """Q_ret [T] (eq. 5). With traces of 1 it is Q_opc.

    Args:
        rewards, q_taken, traces: [T], from within one episode.
        values: [T + 1]. The last is the bootstrap: 0 if the episode terminated.
    """
    q, v, c = q_taken.tolist(), values.tolist(), traces.tolist()
    targets, tail = [0.0] * len(rewards), v[-1]
    for t in reversed(range(len(rewards))):
        targets[t] = rewards[t] + gamma * tail
        tail = c[t] * (targets[t] - q[t]) + v[t]
    return torch.tensor(targets, dtype=torch.float64).to(values.dtype)


def trust_region_step(g: Tensor, k: Tensor, delta: float) -> Tensor:
    """The nearest z to g with k . z <= delta, for each row of [T, P] (eq. 12)."""
    length = k.square().sum(1, keepdim=True)
    excess = ((k * g).sum(1, keepdim=True) - delta).relu()
    return g - torch.where(length > 0, excess / length, 0) * k


def discrete_acer_loss(
    log_pi: Tensor,
    q_values: Tensor,
    bootstrap: float,
    log_average: Tensor,
    log_mu: Tensor | None,
    actions: Tensor,
    rewards: Sequence[float],
    settings: AcerSettings,
) -> tuple[Tensor, LossStatistics]:
    """A loss with the gradient of Algorithm 2.

    Args:
        log_pi, log_average, log_mu: [T, A], the log-probabilities of the policy, the average
            policy, and the policy that acted. `log_mu` is None on policy.
        q_values: [T, A].
        bootstrap: The value after the last step.
    """
    taken, c = actions[:, None], settings.truncation
    q_taken = q_values.gather(1, taken)[:, 0]
    with torch.no_grad():
        pi = log_pi.exp()
        values = (pi * q_values).sum(1)
        rho = torch.ones_like(values)
        if log_mu is not None:
            rho = (log_pi - log_mu).gather(1, taken)[:, 0].exp()
        q_ret, advantages = _targets(rewards, q_taken, values, bootstrap, rho, settings)
        # Eq. 9, as a weight on each action's log-probability.
        truncated = rho if log_mu is None else rho.clamp(max=c)
        weights = torch.zeros_like(pi).scatter(1, taken, (truncated * advantages)[:, None])
        if log_mu is not None and c < math.inf:
            weights += (pi - c * log_mu.exp()).relu() * (q_values - values[:, None])

    policy_loss, kl = _within_trust_region(
        [log_pi],
        lambda log_pi: -(weights * log_pi).sum(),
        lambda log_pi: (log_average.exp() * (log_average - log_pi)).sum(),
        settings.delta,
    )
    entropies = -(log_pi.exp() * log_pi).sum(1)
    return _total(policy_loss, entropies, [q_ret - q_taken], values, kl, settings)


def gaussian_acer_loss(
    pi: Normal,
    q_function: Callable[[Tensor], Tensor],
    values: Tensor,
    bootstrap: float,
    average: Normal,
    mu: Normal | None,
    actions: Tensor,
    rewards: Sequence[float],
    settings: AcerSettings,
) -> tuple[Tensor, LossStatistics]:
    """A loss with the gradient of Algorithm 3.

    Args:
        pi, average, mu: [T, D]. `mu` acted, and is None on policy.
        q_function: Maps actions [T, D] to values [T].
        values: [T].
    """
    q_taken, c = q_function(actions), settings.truncation

    def ratio(actions: Tensor) -> Tensor:
        if mu is None:
            return torch.ones_like(values)
        return (pi.log_prob(actions) - mu.log_prob(actions)).sum(1).exp()

    with torch.no_grad():
        rho = ratio(actions)
        traces = rho ** (1 / actions.shape[1])
        q_ret, advantages = _targets(rewards, q_taken, values, bootstrap, traces, settings)
        v_target = rho.clamp(max=1) * (q_ret - q_taken) + values  # Eq. 14
        # Eq. 16, as weights on the log-probabilities of the action and of one fresh sample.
        terms = [(actions, (rho if mu is None else rho.clamp(max=c)) * advantages)]
        if mu is not None and c < math.inf:
            fresh = pi.sample()
            terms.append((fresh, (1 - c / ratio(fresh)).relu() * (q_function(fresh) - values)))

    def loss(mean: Tensor, scale: Tensor) -> Tensor:
        policy = gaussian(mean, scale)
        return -torch.stack([w @ policy.log_prob(a).sum(1) for a, w in terms]).sum()

    policy_loss, kl = _within_trust_region(
        [pi.loc, pi.scale],
        loss,
        lambda mean, scale: kl_divergence(average, gaussian(mean, scale)).sum(),
        settings.delta,
    )
    errors = [q_ret - q_taken, v_target - values]
    return _total(policy_loss, pi.entropy().sum(1), errors, values, kl, settings)


@dataclasses.dataclass
class AcerLoss(Loss):
    """The loss of one window, for a model that returns a policy, action values and values.

    The output has one row more than there are steps, unless the episode `terminated`. The
    statistics are means per step: `mean_value`, `entropy`, `kl`, and as the `loss` that of Q
    alone, since the trust region gives the policy only a gradient.

    Attributes:
        behaviour: The parameters of the policy that acted, as from `parameters_of`. None on policy.
        is_masked: The policy was kept to legal actions, of which the model's V knows nothing.
        average: The average model's outputs. None without a trust region.
    """

    actions: NDArray[Any]
    rewards: list[float]
    behaviour: Floats | None
    terminated: bool
    is_masked: bool
    average: Outputs | None
    settings: AcerSettings

    def __post_init__(self) -> None:
        self.rows = len(self.rewards)

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        (policy, q, values, *_), steps = output, self.rows
        values = (policy.probs * q.q_values).sum(1) if self.is_masked else values.reshape(-1)
        bootstrap = 0.0 if self.terminated else values[steps].item()
        average = parameters_of(self.average.tensors()[0] if self.average else policy)
        average = average[:steps].detach()
        mu = None if self.behaviour is None else torch.tensor(self.behaviour)
        taken = torch.tensor(self.actions), self.rewards, self.settings
        if isinstance(policy, Categorical):
            log_pi, log_mu = parameters_of(policy), None if mu is None else mu.log_softmax(1)
            return discrete_acer_loss(
                log_pi[:steps], q.q_values[:steps], bootstrap, average, log_mu, *taken
            )

        def q_function(actions: Tensor) -> Tensor:
            padded = torch.cat([actions, actions[-1:]])[: len(values)]  # For the bootstrap's row.
            return q.evaluate_actions(padded).reshape(-1)[:steps]

        pi = gaussian(policy.base_dist.loc[:steps], policy.base_dist.scale[:steps])
        average_pi, acted = (
            gaussian(*average.unbind(1)),
            None if mu is None else gaussian(*mu.unbind(1)),
        )
        return gaussian_acer_loss(
            pi, q_function, values[:steps], bootstrap, average_pi, acted, *taken
        )

    @np.errstate(all="ignore")  # An overflow shows in the gradient's norm.
    def gradient(self, tables: Tables) -> LossStatistics | None:
        if tables.heads != (SOFTMAX, PLAIN) or tables.widths[0] != tables.widths[1]:
            return None
        (logits, q_values), behaviour = tables.values, self._checked_behaviour(tables.widths[0])
        average = self.average.arrays[0] if self.average else logits
        taken = np.array([self.actions, self.rewards], np.float32)
        known: Any = behaviour, taken, not self.terminated, tuple(self.settings)
        value, entropy, kl = acer_gradient(logits, q_values, average, *known, *tables.grads)
        statistics = {"mean_value": value, "entropy": entropy, "kl": kl}
        if self.is_measured:
            errors = tables.grads[1][: self.rows] / self.settings.q_weight
            statistics["loss"] = float(0.5 * np.square(errors).sum() / self.rows)
        return statistics

    def _checked_behaviour(self, n_actions: int) -> Floats:
        """The kernel checks no bounds, and a buffer may have been filled by hand or from a file."""
        mu = np.zeros((0, n_actions), np.float32) if self.behaviour is None else self.behaviour
        actions = self.actions.tolist()
        in_range = self.actions.ndim == 1 and 0 <= min(actions) <= max(actions) < n_actions
        if not in_range or mu.shape[1:] != (n_actions,):
            raise ValueError(
                f"The replay buffer holds actions {actions} with mu of shape {mu.shape[1:]}, "
                f"but the model has {n_actions} actions. Start with an empty buffer."
            )
        return mu

    @staticmethod
    def warm_up() -> None:
        row, taken = np.zeros((1, 1), np.float32), np.zeros((2, 1), np.float32)
        acer_gradient(row, row, row, row, taken, False, (0.0,) * 6 + (False,), row, row)


def gaussian(mean: Tensor, scale: Tensor) -> Normal:
    return Normal(mean, scale, validate_args=False)


def _targets(
    rewards: Sequence[float],
    q_taken: Tensor,
    values: Tensor,
    bootstrap: float,
    ratios: Tensor,
    settings: AcerSettings,
) -> tuple[Tensor, Tensor]:
    """Q_ret, and the advantages for the policy gradient."""
    known = rewards, q_taken, torch.cat([values, values.new_tensor([bootstrap])])
    q_ret = retrace(*known, ratios.clamp(max=1), settings.gamma)
    if settings.use_q_opc:
        return q_ret, retrace(*known, torch.ones_like(ratios), settings.gamma) - values
    return q_ret, q_ret - values


def _within_trust_region(
    statistics: list[Tensor],
    loss: Callable[..., Tensor],
    kl: Callable[..., Tensor],
    delta: float,
) -> tuple[Tensor, float]:
    """A loss whose gradient for the policy's statistics, each [T, P], is that of eq. 12.

    Also returns the summed KL. A statistic that is fixed, such as a variance, takes no part.
    """
    learned = [x for x in statistics if x.requires_grad]
    if delta == math.inf or not learned:
        return loss(*statistics), 0.0
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in statistics]
    variables, divergence = [x for x in inputs if x.requires_grad], kl(*inputs)
    g, k = (torch.cat(torch.autograd.grad(y, variables), 1) for y in (loss(*inputs), -divergence))
    return (torch.cat(learned, 1) * trust_region_step(g, k, delta)).sum(), divergence.item()


def _total(
    policy_loss: Tensor,
    entropies: Tensor,
    errors: list[Tensor],
    values: Tensor,
    kl: float,
    settings: AcerSettings,
) -> tuple[Tensor, LossStatistics]:
    """`errors` are those of Q and, if it has a target of its own, of V."""
    actor = settings.policy_weight * (policy_loss - settings.beta * entropies.sum())
    q_loss, *more = (0.5 * x.square().sum() for x in errors)
    return actor + settings.q_weight * sum(more, q_loss), {
        "mean_value": values.mean().item(),
        "entropy": entropies.mean().item(),
        "kl": kl / len(values),
        "loss": q_loss.item() / len(values),
    }
