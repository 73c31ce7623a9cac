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
        steps, width = len(actions), self.widths[0]
        outputs = self.values[0][:steps, :width]
        if self.heads[0] == SOFTMAX:
            return outputs[np.arange(steps), actions] - np.logaddexp.reduce(outputs, axis=1)
        centre, unit, bounded, floor = self.constants
        mean, raw = outputs[:, : width // 2], outputs[:, width // 2 :]
        mean = centre + unit * np.where(bounded, np.tanh(mean), mean)
        variance = (np.logaddexp(0, raw) + floor) * unit**2
        return -0.5 * ((actions - mean) ** 2 / variance + np.log(2 * np.pi * variance)).sum(1)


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
