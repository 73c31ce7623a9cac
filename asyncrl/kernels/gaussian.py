"""A Gaussian policy's action, and the closed-form gradient of its actor-critic loss.

A row of `outputs` holds D numbers for the means and D for the variances. `constants` is
[4, D], as in `BoundedGaussianHead`.
"""

import math

import numpy as np

from asyncrl.kernels.jit import Floats, inlined_kernel, kernel


@kernel
def gaussian_action(outputs: Floats, t: int, noise: Floats, constants: Floats) -> Floats:
    """The mean plus `noise` [D] deviations. The env never gets a NaN."""
    size = len(noise)
    action = np.empty(size, np.float32)
    for d in range(size):
        centre, unit, bounded, floor = constants[:, d]
        mean = math.tanh(outputs[t, d]) if bounded else outputs[t, d]
        value = mean + math.sqrt(_softplus(outputs[t, size + d]) + floor) * noise[d]
        action[d] = centre + unit * value if math.isfinite(value) else 0
    return action


@kernel
def gaussian_gradient(
    outputs: Floats,
    actions: Floats,
    constants: Floats,
    advantages: Floats,
    weights: tuple[float, float, float],
    output_grads: Floats,
    value_grads: Floats,
) -> float:
    """Differentiate `actor_critic_loss`, and return the mean entropy.

    Args:
        actions: [T, D].
        weights: of the policy, entropy and value terms.
        output_grads, value_grads: [>= T, C], filled, with zeros in the padding.
    """
    policy_weight, entropy_weight, value_weight = weights
    (steps, size), total_entropy = actions.shape, 0.0
    for t in range(steps):
        output_grads[t], value_grads[t] = 0, 0
        value_grads[t, 0] = -value_weight * advantages[t]
        for d in range(size):
            centre, unit, bounded, floor = constants[:, d]
            variance, push = _softplus(outputs[t, size + d]) + floor, policy_weight * advantages[t]
            mean = math.tanh(outputs[t, d]) if bounded else outputs[t, d]
            noise = ((actions[t, d] - centre) / unit - mean) / math.sqrt(variance)
            slope = 1 - mean**2 if bounded else 1.0
            output_grads[t, d] = -push * slope * noise / math.sqrt(variance)
            variance_grad = -(push * (noise**2 - 1) + entropy_weight) / (2 * variance)
            output_grads[t, size + d] = variance_grad / (1 + math.exp(-outputs[t, size + d]))
            total_entropy += 0.5 * math.log(2 * math.pi * math.e * variance) + math.log(unit)
    return total_entropy / steps


@inlined_kernel
def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(float(x))))
