"""The gradient of `losses.td.td_losses` for a plain table of Q values, in closed form."""

import numpy as np

from asyncrl.kernels.jit import Floats, Ints, kernel


@kernel
def td_gradient(
    tables: tuple[Floats, Floats, Floats],
    n_actions: int,
    batch: tuple[Ints, Floats, Floats, Floats],
    clip_delta: bool,
    grads: Floats,
) -> tuple[Floats, float, float, float]:
    """Fill `grads`, and return the TD errors, the loss, the mean Q and the mean |error|.

    `tables` are the values of the model, the target and the chooser, each [B, padded actions].
    """
    (values, targets, choosers), (actions, returns, discounts, weights) = tables, batch
    errors, loss, q_sum, error_sum = np.empty(len(actions), np.float32), 0.0, 0.0, 0.0
    for b in range(len(actions)):
        if not 0 <= actions[b] < n_actions:
            raise ValueError("Replay holds an action that the model has no value for.")
        best = 0
        for action in range(n_actions):
            if choosers[b, action] > choosers[b, best] or np.isnan(choosers[b, action]):
                best = action
        q = values[b, actions[b]]
        errors[b] = error = q - (returns[b] + discounts[b] * targets[b, best])
        is_clipped = clip_delta and abs(error) > 1
        grads[b] = 0
        grads[b, actions[b]] = weights[b] * (np.sign(error) if is_clipped else error)
        loss += weights[b] * (abs(error) - 0.5 if is_clipped else 0.5 * error * error)
        q_sum, error_sum = q_sum + q, error_sum + abs(error)
    return errors, loss, q_sum / len(actions), error_sum / len(actions)
