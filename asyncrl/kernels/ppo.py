"""The closed-form gradient of PPO's loss."""

import math

import numpy as np

from asyncrl.kernels.jit import Floats, kernel
from asyncrl.kernels.policy import Doubles, chain, score


@kernel
def ppo_gradient(
    table: Floats,
    values: Floats,
    parts: Doubles,
    actions: Floats,
    targets: Floats,
    settings: tuple[float, float, float, float, float],
    table_grads: Floats,
    value_grads: Floats,
) -> tuple[float, float, float, float, float]:
    """Differentiate `ppo_losses`. Returns the means of its five results.

    Args:
        settings: The fields of `PpoSettings`, and then the weight of each step's loss.
    """
    clip_eps, clip_eps_vf, value_coef, entropy_coef, weight = settings
    slopes, steps = np.zeros((2, table.shape[1])), len(actions)
    loss = entropies = total_value = kl = clipped = 0.0
    for t in range(steps):
        log_prob, entropy = score(table, t, parts, actions, t, slopes)
        log_ratio, advantage, value = log_prob - targets[t, 0], targets[t, 1], 1.0 * values[t, 0]
        ratio = math.exp(log_ratio)
        objective = ratio * advantage
        limited = min(max(ratio, 1 - clip_eps), 1 + clip_eps) * advantage
        is_limited = abs(ratio - 1) > clip_eps and limited < objective
        chain(
            slopes,
            0.0 if is_limited else -weight * objective,
            -weight * entropy_coef,
            table_grads,
            t,
        )

        error, change = value - targets[t, 3], value - targets[t, 2]
        held = targets[t, 2] + math.copysign(clip_eps_vf, change) - targets[t, 3]
        is_held = abs(change) > clip_eps_vf and abs(held) > abs(error)
        for j in range(value_grads.shape[1]):
            value_grads[t, j] = 0
        value_grads[t, 0] = 0.0 if is_held else 2 * weight * value_coef * error

        loss += value_coef * (held if is_held else error) ** 2 - entropy_coef * entropy
        loss -= limited if is_limited else objective
        entropies, total_value = entropies + entropy, total_value + value
        kl, clipped = kl + ratio - 1 - log_ratio, clipped + (abs(ratio - 1) > clip_eps)
    return loss / steps, entropies / steps, total_value / steps, kl / steps, clipped / steps
