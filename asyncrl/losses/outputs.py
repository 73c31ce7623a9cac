"""The forms in which a loss gets a model's outputs: torch's objects, or plain arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Categorical

from asyncrl.kernels.jit import Floats

SOFTMAX, GAUSSIAN, PLAIN = "softmax", "gaussian", "plain"


class Outputs(NamedTuple):
    """Those of a pass that is not differentiated, such as a target network's."""

    tensors: Callable[[], Any]  # Gives what the model's `forward` returns.
    arrays: Sequence[Floats] = ()  # If at hand: [rows, width] each, before the heads of `Tables`.

    def q_values(self) -> Floats:
        """[rows, actions]."""
        return self.arrays[0] if self.arrays else self.tensors().q_values.float().numpy()


@dataclasses.dataclass(slots=True)
class Tables:
    """The outputs of a model's last layers, with room for their gradients.

    Attributes:
        heads: What each output means: SOFTMAX, GAUSSIAN, or PLAIN values. Empty if the model
            has a head that only torch can apply.
        widths: Of each output, before padding.
        constants: A Gaussian head's, as in `BoundedGaussianHead`.
        values, grads: [rows, padded width] each.
    """

    heads: tuple[str, ...]
    widths: list[int]
    constants: Floats
    values: list[Floats] = dataclasses.field(default_factory=list)
    grads: list[Floats] = dataclasses.field(default_factory=list)

    @np.errstate(all="ignore")  # What is not finite shows in the gradient's norm.
    def log_probs(self, actions: NDArray[Any]) -> Floats:
        """[T], of the first T rows' actions."""
        if self.heads[0] == GAUSSIAN:
            noise, deviation = self.standardized(actions)
            scale = deviation * self.constants[1]
            return -0.5 * (noise**2 + np.log(2 * np.pi * scale**2)).sum(1)
        logits = self.values[0][: len(actions), : self.widths[0]]
        return logits[np.arange(len(actions)), actions] - np.logaddexp.reduce(logits, axis=1)

    def standardized(self, actions: Floats) -> tuple[Floats, Floats]:
        """[T, D] each: the noise that gave these actions, and the deviation in the head's units."""
        (centre, unit, bounded, floor), (steps, size) = self.constants, actions.shape
        mean, raw = self.values[0][:steps, :size], self.values[0][:steps, size : 2 * size]
        offset = (actions - centre) / unit - np.where(bounded, np.tanh(mean), mean)
        deviation = np.sqrt(np.logaddexp(0, raw) + floor)
        return offset / deviation, deviation


def log_probs_of(policy: Any, actions: NDArray[Any], rows: int, device: torch.device) -> Tensor:
    """[T], of the first T of a policy's `rows`."""
    steps = len(actions)
    padded = actions[np.minimum(np.arange(rows), steps - 1)]
    # Scalar actions were Python floats on their way to the env.
    dtype = torch.get_default_dtype() if padded.ndim == 1 and padded.dtype.kind == "f" else None
    return policy.log_prob(torch.as_tensor(padded, dtype=dtype, device=device))[:steps]


def parameters_of(policy: Any) -> Tensor:
    """Log-probabilities [B, A], or means and standard deviations [B, 2, D]."""
    if isinstance(policy, Categorical):
        return policy.logits.clamp(min=-1e9)  # A mask of -inf would make 0 * inf.
    return torch.stack([policy.base_dist.loc, policy.base_dist.scale], 1)
