"""The gradient of a loss on an actor-critic's log-probabilities, entropies and values."""

import numpy as np

from asyncrl.kernels.jit import Floats, Ints, kernel
from asyncrl.kernels.policy import Doubles, chain, score


@kernel
def actor_critic_gradient(
    table: Floats,
    values: Floats,
    parts: Doubles,
    actions: Floats,
    step_rows: Ints,
    factors: Doubles,
    weights: tuple[float, float, float],
    table_grads: Floats,
    value_grads: Floats,
) -> tuple[float, float, float]:
    """Fill a row of the gradients for each action. Returns `actor_critic_loss` and two sums.

    Those are of the entropies and the values.

    Args:
        step_rows: [T]. Other rows get zeros. If it is empty, every row is a step.
        factors: [2, T], the advantages and the values' errors. A third row scales the entropies.
        weights: Of the policy, entropy and value terms.
    """
    policy_weight, entropy_weight, value_weight = weights
    slopes, loss, entropies, total_value = np.zeros((2, table.shape[1])), 0.0, 0.0, 0.0
    for t in range(len(actions)):
        for j in range(table_grads.shape[1]):
            table_grads[t, j] = 0
        for j in range(value_grads.shape[1]):
            value_grads[t, j] = 0
    for i in range(factors.shape[1]):
        t = step_rows[i] if len(step_rows) else i
        if not 0 <= t < len(actions):
            raise IndexError("A step's row has no action.")
        log_prob, entropy = score(table, t, parts, actions, t, slopes)
        push, error = policy_weight * factors[0, i], factors[1, i]
        bonus = entropy_weight * (factors[2, i] if len(factors) > 2 else 1.0)
        chain(slopes, -push, -bonus, table_grads, t)
        value_grads[t, 0] = -value_weight * error
        loss += 0.5 * value_weight * error * error - push * log_prob - bonus * entropy
        entropies, total_value = entropies + entropy, total_value + values[t, 0]
    return loss, entropies, total_value
