"""The closed-form gradient of ACER's loss, for discrete actions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import Floats, kernel
from asyncrl.kernels.policy import log_sum_exp


@kernel
def acer_gradient(
    logits: Floats,
    q_values: Floats,
    average_logits: Floats,
    behaviour: Floats,
    taken: Floats,
    bootstraps: bool,
    settings: tuple[float, float, float, float, float, float, bool],
    logit_grads: Floats,
    q_grads: Floats,
) -> tuple[float, float, float]:
    """Differentiate `discrete_acer_loss`, and return the mean value, entropy and KL.

    Args:
        logits, q_values, average_logits: [>= T, >= A]. If it `bootstraps`, row T is used too.
        behaviour: [T, A], the logits that acted. [0, A] on policy.
        taken: [2, T], each step's action and its reward.
        settings: The fields of `AcerSettings`.
        logit_grads, q_grads: [>= T, C], filled, with zeros in the padding.
    """
    gamma, beta, policy_weight, q_weight, truncation, delta, use_q_opc = settings
    steps, n = taken.shape[1], behaviour.shape[1]
    q_ret = _dot(np.exp(_log_softmax(logits, steps, n)), q_values[steps]) if bootstraps else 0.0
    q_opc, total_value, total_entropy, total_kl = q_ret, 0.0, 0.0, 0.0
    for t in range(steps - 1, -1, -1):
        action, q, log_pi = int(taken[0, t]), q_values[t], _log_softmax(logits, t, n)
        pi = np.exp(log_pi)
        value, entropy = _dot(pi, q), -_dot(pi, log_pi)
        q_ret, q_opc = taken[1, t] + gamma * q_ret, taken[1, t] + gamma * q_opc

        g, rho, weight = np.zeros(n), 1.0, 1.0  # g is the gradient with respect to log_pi.
        if len(behaviour):
            log_mu = _log_softmax(behaviour, t, n)
            rho = np.exp(log_pi[action] - log_mu[action])
            weight = min(truncation, rho)
            for b in range(n if truncation < np.inf else 0):
                g[b] = -max(0.0, pi[b] - truncation * np.exp(log_mu[b])) * (q[b] - value)
        g[action] -= weight * ((q_opc if use_q_opc else q_ret) - value)
        if delta < np.inf:
            log_k = _log_softmax(average_logits, t, n)
            k = np.exp(log_k)
            total_kl += _dot(k, log_k) - _dot(k, log_pi)
            excess = max(0.0, (_dot(k, g) - delta) / _dot(k, k))
            for b in range(n):
                g[b] -= excess * k[b]

        logit_grads[t], q_grads[t], total_g = 0, 0, g.sum()
        for b in range(n):
            bonus = beta * pi[b] * (log_pi[b] + entropy)
            logit_grads[t, b] = policy_weight * (g[b] - pi[b] * total_g + bonus)
        q_grads[t, action] = q_weight * (q[action] - q_ret)
        q_ret = min(1.0, rho) * (q_ret - q[action]) + value
        q_opc = q_opc - q[action] + value
        total_value, total_entropy = total_value + value, total_entropy + entropy
    return total_value / steps, total_entropy / steps, total_kl / steps


@kernel
def _log_softmax(logits: Floats, t: int, n: int) -> NDArray[np.float64]:
    log_total, result = log_sum_exp(logits, t, 0, n), np.empty(n)
    for a in range(n):
        result[a] = logits[t, a] - log_total
    return result


@kernel
def _dot(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Over the length of `a`, which leaves out the padding of `b`."""
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
