"""The forms in which a loss gets a model's outputs: torch's objects, or plain arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Categorical

from asyncrl.kernels.jit import Floats
from asyncrl.kernels.policy import Doubles, score_rows

SOFTMAX, OTHER_POLICY, PLAIN = "softmax", "other policy", "plain"
_Result = TypeVar("_Result")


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
        heads: What each output means: SOFTMAX, OTHER_POLICY, or PLAIN values. Empty if the model
            has a head that only torch can apply.
        widths: Of each output, before padding.
        parts: Of the policy, as in `kernels.policy`, if the first output is one.
        values, grads: [rows or more, padded width] each.
        rows: In the record, during an update.
        apply_heads: Makes what `forward` returns of a tensor for each table.
    """

    heads: tuple[str, ...]
    widths: list[int]
    parts: Doubles | None = None
    values: list[Floats] = dataclasses.field(default_factory=list)
    grads: list[Floats] = dataclasses.field(default_factory=list)
    rows: int = 0
    apply_heads: Callable[[list[Tensor]], Any] = tuple

    @property
    def is_actor_critic(self) -> bool:
        """Whether the kernels know the first two outputs, as a policy and values."""
        return self.parts is not None and self.heads[1:2] == (PLAIN,) and self.widths[1] == 1

    def as_floats(self, actions: NDArray[Any]) -> Floats:
        """[T, parts], for the first T rows. The kernels check no bounds."""
        assert self.parts is not None
        if len(actions) > len(self.values[0]):
            raise ValueError(f"There are {len(actions)} actions, and fewer rows in the record.")
        return np.array(actions, np.float32, order="C").reshape(len(actions), len(self.parts))

    def scores(self, actions: NDArray[Any]) -> Floats:
        """[2, T]: the log-probabilities of the first T rows' actions, and the entropies."""
        assert self.parts is not None
        scores = np.empty((2, len(actions)), np.float32)
        score_rows(self.values[0], self.parts, self.as_floats(actions), scores)
        return scores

    def clear_grads(self, first: int = 0) -> None:
        """Those of the outputs from `first` on."""
        for grads in self.grads[first:]:
            grads[: self.rows] = 0

    def add_autograd(self, loss: Callable[[Any], tuple[Tensor, _Result]]) -> _Result:
        """Add the gradient of a function of the model's output. Returns its second result."""
        pairs = zip(self.values, self.widths, strict=True)
        leaves = [torch.from_numpy(x[: self.rows, :n].copy()).requires_grad_() for x, n in pairs]
        with torch.enable_grad():
            total, result = loss(self.apply_heads(leaves))
        if total.requires_grad:
            total.backward()
        for grads, leaf in zip(self.grads, leaves, strict=True):
            if leaf.grad is not None:
                grads[: self.rows, : leaf.shape[1]] += leaf.grad.numpy()
        return result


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
