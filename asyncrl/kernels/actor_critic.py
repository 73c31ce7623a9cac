"""A softmax policy's action, and the closed-form gradient of the actor-critic loss."""

import math

from asyncrl.kernels.jit import Floats, kernel


@kernel
def choose_action(logits: Floats, t: int, n_actions: int, draw: float) -> int:
    """Sample from softmax(logits[t]) with `draw` in [0, 1). A negative draw takes the mode."""
    if draw < 0:
        return _largest(logits, t, n_actions)
    log_total = log_sum_exp(logits, t, n_actions)
    for action in range(n_actions - 1):
        draw -= math.exp(logits[t, action] - log_total)
        if draw < 0:
            return action
    return n_actions - 1


@kernel
def actor_critic_gradient(
    logits: Floats,
    n_actions: int,
    taken: Floats,
    weights: tuple[float, float, float],
    logit_grads: Floats,
    value_grads: Floats,
) -> float:
    """Differentiate `actor_critic_loss`, and return the mean entropy.

    Args:
        logits: [>= T, >= n_actions].
        taken: [2, T], each step's action and its advantage.
        weights: of the policy, entropy and value terms.
        logit_grads, value_grads: [>= T, C], filled, with zeros in the padding.
    """
    policy_weight, entropy_weight, value_weight = weights
    steps, total_entropy = taken.shape[1], 0.0
    for t in range(steps):
        action, advantage = taken[0, t], taken[1, t]
        log_total, entropy = log_sum_exp(logits, t, n_actions), 0.0
        for a in range(n_actions):
            log_p = logits[t, a] - log_total
            entropy -= math.exp(log_p) * log_p
        logit_grads[t] = 0
        for a in range(n_actions):
            log_p = logits[t, a] - log_total
            p = math.exp(log_p)
            reinforce = advantage * (p - (a == action))
            logit_grads[t, a] = policy_weight * reinforce + entropy_weight * p * (log_p + entropy)
        value_grads[t] = 0
        value_grads[t, 0] = -value_weight * advantage
        total_entropy += entropy
    return total_entropy / steps


@kernel
def _largest(logits: Floats, t: int, n_actions: int) -> int:
    best = 0
    for action in range(1, n_actions):
        if logits[t, action] > logits[t, best]:
            best = action
    return best


@kernel
def log_sum_exp(logits: Floats, t: int, n_actions: int) -> float:
    top, total = float(logits[t, _largest(logits, t, n_actions)]), 0.0
    for action in range(n_actions):
        total += math.exp(logits[t, action] - top)
    return top + math.log(total)
