"""V-trace (Espeholt et al. 2018, section 4), for one rollout of T steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_LARGEST_LOG_RATIO = 50.0  # Far past any limit, and safe to exponentiate.


class VTraceSettings(NamedTuple):
    gamma: float
    rho_bar: float
    c_bar: float
    trace_lambda: float


def vtrace(
    log_ratios: Sequence[float],
    rewards: Sequence[float],
    values: Sequence[float],
    settings: VTraceSettings,
) -> tuple[list[float], list[float]]:
    """Each step's v_s - V(x_s), and the advantage for its policy gradient.

        v_s - V(x_s) = rho_s delta_s + gamma c_s (v_{s+1} - V(x_{s+1}))     (eq. 1, remark 1)
        advantage_s  = rho_s (r_s + gamma v_{s+1} - V(x_s))                 (section 4.2)

    where delta_s = r_s + gamma V(x_{s+1}) - V(x_s), rho = min(rho_bar, pi / mu), and
    c = lambda min(c_bar, pi / mu). A lambda below 1 also takes v_{s+1} only that far from
    V(x_{s+1}) in the advantage, which on-policy makes it that of GAE.

    Args:
        log_ratios: [T], log pi(a|x) - log mu(a|x), where mu is the policy that acted.
        values: [T + 1]. The last is the bootstrap: 0 if the episode terminated.
    """
    gamma, rho_bar, c_bar, trace_lambda = settings
    errors, advantages, ahead = [0.0] * len(rewards), [0.0] * len(rewards), 0.0
    for s in reversed(range(len(rewards))):
        ratio = math.exp(min(log_ratios[s], _LARGEST_LOG_RATIO))
        rho, c = min(ratio, rho_bar), trace_lambda * min(ratio, c_bar)
        delta = rewards[s] + gamma * values[s + 1] - values[s]
        advantages[s] = rho * (delta + gamma * trace_lambda * ahead)
        errors[s] = ahead = rho * delta + gamma * c * ahead
    return errors, advantages
