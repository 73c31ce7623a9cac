"""Build a rollout's graph as one batch, without computing its costly layers a second time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl import policies
from asyncrl.network.watch import find_customisation
from asyncrl.nn import Branched
from asyncrl.nn.input_normalization import NORMALIZATIONS
from asyncrl.q_functions import DiscreteActionValueHead

_PURE_MODULES = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.LayerNorm, nn.GroupNorm),
    *(Branched, DiscreteActionValueHead, *NORMALIZATIONS),
    *(getattr(policies, head) for head in policies.__all__),
}


def is_pure(model: nn.Module) -> bool:
    """Whether it gives the same result for an observation at any time, and in any batch."""
    known = all(type(module) in _PURE_MODULES for module in model.modules())
    return known and find_customisation(model) is None


class Tape:
    """For a model that `is_pure`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._steps: list[list[Tensor]] = []

    def clear(self) -> None:
        self._steps = []

    def record(self, batch: Tensor) -> Any:
        """Run the model on a batch, and keep the output of each costly layer."""
        outputs: list[Tensor] = []

        def compute(layer: Any, x: Tensor) -> Tensor:
            y = layer.forward(x)
            outputs.append(y.clone())  # An in-place activation may follow.
            return y

        self._steps.append(outputs)
        return _run(self._model, batch, compute)

    def replay(self, batch: Tensor, calls: int) -> Any:
        """The model's output, with a graph, for the first recorded batches as one."""
        outputs = deque(zip(*self._steps[:calls], strict=True))

        def recall(layer: Any, x: Tensor) -> Tensor:
            return _Recalled.apply(x, layer.weight, layer.bias, layer, outputs.popleft())

        return _run(self._model, batch, recall)


def _run(module: nn.Module, x: Any, costly: Callable[[Any, Tensor], Tensor]) -> Any:
    if isinstance(module, nn.Sequential):
        for child in module:
            x = _run(child, x, costly)
        return x
    if isinstance(module, Branched):
        return tuple(_run(child, x, costly) for child in module.child_modules)
    if isinstance(module, nn.Conv2d) and x.ndim == 4:
        if module.padding_mode == "zeros" and not isinstance(module.padding, str):
            return costly(module, x)
    elif isinstance(module, nn.Linear) and x.ndim == 2:
        return costly(module, x)
    return module.forward(x)


class _Recalled(torch.autograd.Function):
    """A Conv2d or Linear whose output is already known."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, known: Any
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, weight)
        return torch.cat(known)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer, wanted = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad[:3]
        if isinstance(layer, nn.Linear):
            grads = (
                grad @ weight if wanted[0] else None,
                grad.T @ x if wanted[1] else None,
                grad.sum(0) if wanted[2] else None,
            )
        else:
            geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
            grads = torch.ops.aten.convolution_backward(
                grad, x, weight, [len(weight)], *geometry, wanted
            )
        return *(g if needed else None for g, needed in zip(grads, wanted, strict=True)), None, None
