"""Advantages and the advantage actor-critic loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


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
    log_probs: Tensor, entropies: Tensor, values: Tensor, advantages: Tensor, weights: LossWeights
) -> Tensor:
    """The loss of one rollout, summed over its steps (Mnih et al. 2016, section 4).

    All tensors are [T]. `advantages` carries no gradient, and the value target is A + V.
    """
    shapes = [tuple(x.shape) for x in (log_probs, entropies, values, advantages)]
    if advantages.ndim != 1 or len(set(shapes)) != 1:
        raise ValueError(f"Expected four tensors of shape [T]; got {shapes}.")
    returns = advantages + values.detach()
    return (
        -weights.policy * (advantages * log_probs).sum()
        - weights.entropy * entropies.sum()
        + weights.value * 0.5 * (returns - values).square().sum()
    )
