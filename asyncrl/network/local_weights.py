"""A worker's copy of a torch model's weights, and the step that takes its gradient back."""

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from asyncrl.kernels.atomic import increment
from asyncrl.kernels.optimizer import step_matrix
from asyncrl.network import rules
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.layout import Layout
from asyncrl.nn import RunningNormalization
from asyncrl.storage.saved_agent import all_finite


class LocalWeights:
    """They are swapped into the user's own model object.

    So hooks, attributes and buffers all behave as they do outside asyncrl.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, is_pure: bool) -> None:
        """`is_pure` promises that running the model changes no buffer."""
        self._optimizer = optimizer
        self._local: dict[Tensor, Tensor] = {}
        for shared in model.parameters():
            local = shared.detach().clone(memory_format=torch.contiguous_format)
            self._local[shared] = nn.Parameter(local, shared.requires_grad)
            for hook in (shared._backward_hooks or {}).values():
                self._local[shared].register_hook(hook)
        self._places = [
            (module._parameters, name, shared, self._local[shared])
            for module in model.modules()
            for name, shared in module._parameters.items()
            if shared is not None
        ]
        # Buffers are private during a rollout too, so that a dropped one cannot spoil them.
        self._buffers = {shared: shared.clone() for shared in model.buffers()}
        self._buffer_places = [
            (module._buffers, name, shared)
            for module in model.modules()
            for name, shared in module._buffers.items()
            if shared is not None
        ]
        self._read_only = set(self._buffers) if is_pure else normalization_buffers(model)
        self._as_read = self._copy_writable_buffers()
        # Weights that were laid out for the kernels before a trace failed are stepped as they lie.
        slots = Layout(model).slots
        self._fusable = all(
            p.dtype == torch.float32
            and (p.is_contiguous() or p.stride() == slots[p].strides)
            and all(_lie_alike(p, x) for x in optimizer.state.get(p, {}).values())
            for p in self._local
        )
        if not self._can_fuse():
            # Torch's own `step` needs this. Imported before the fork, it is paid for only once.
            importlib.import_module("torch._dynamo")
        self._local_is_fresh, self._version = False, 0
        self._rows: dict[tuple[int, int, torch.dtype], NDArray[Any]] = {}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        for parameters, name, _, local in self._places:
            parameters[name] = local  # type: ignore[assignment]
        for buffers, name, shared in self._buffer_places:
            buffers[name] = self._buffers[shared]
        try:
            yield
        finally:
            for buffers, name, shared in self._buffer_places:
                self._buffers[shared], buffers[name] = buffers[name], shared  # type: ignore[assignment]
            for parameters, name, shared, _ in self._places:
                parameters[name] = shared

    def refresh(self) -> None:
        """Copy the shared weights, unless the last update did and nobody here has edited them."""
        version = sum(shared._version for shared in self._local)
        if not self._local_is_fresh or version != self._version:
            for shared, local in self._local.items():
                local.detach().copy_(shared.detach())
        self._local_is_fresh, self._version = False, version
        self._buffers = {shared: shared.clone() for shared in self._buffers}
        self._as_read = self._copy_writable_buffers()

    def clear_shared_grads(self) -> None:
        """Before a loss runs. If it holds a shared parameter, it leaves a gradient there."""
        for shared in self._local:
            shared.grad = None

    def take_gradient(self, earlier: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], float]:
        """By shared parameter, with `earlier` added. Its norm is NaN if a buffer is not finite."""
        grads = dict(earlier)
        for shared, local in self._local.items():
            for holder in (local, shared):
                if holder.grad is not None:
                    grad, holder.grad = holder.grad.to_dense().contiguous(), None
                    grads[shared] = grads[shared] + grad if shared in grads else grad
        return grads, _norm(grads) if all_finite(self._buffers) else math.nan

    def descend(self, grads: dict[Tensor, Tensor], scale: float, l2: float) -> None:
        """Step the shared weights by scale * grads + l2 * weights, and write the buffers back."""
        if l2:
            grads = {p: scale * grad + l2 * self._local[p].detach() for p, grad in grads.items()}
        self._descend(grads, 1.0 if l2 else scale)
        for shared, as_read in self._as_read.items():
            # If another has written since, a slow worker's copy would set running statistics back.
            if torch.equal(shared, as_read):
                shared.copy_(as_read.copy_(self._buffers[shared].detach()))

    def add_to(self, gradient_sum: GradientSum, grads: dict[Tensor, Tensor]) -> None:
        for shared, grad in grads.items():
            gradient_sum.part(gradient_sum.own, shared).add_(grad)
        gradient_sum.deferred += [
            functools.partial(shared.copy_, self._buffers[shared].detach())
            for shared in self._as_read
        ]

    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        """Step by the workers' total."""
        trained = [shared for shared in self._local if shared.requires_grad]
        grads = {p: gradient.part(gradient.total, p).to(p.dtype).contiguous() for p in trained}
        if math.isfinite(norm := _norm(grads)) and rules.rates_are_finite(self._optimizer):
            self._descend(grads, rules.clip_scale(norm, max_grad_norm))

    def _copy_writable_buffers(self) -> dict[Tensor, Tensor]:
        return {x: local.clone() for x, local in self._buffers.items() if x not in self._read_only}

    def _can_fuse(self) -> bool:
        return self._fusable and rules.why_not_fused(self._optimizer) is None

    def _descend(self, grads: dict[Tensor, Tensor], scale: float) -> None:
        if self._can_fuse():
            self._step_fused(grads, scale)
        else:
            self._step(grads, scale)

    def _step(self, grads: dict[Tensor, Tensor], scale: float) -> None:
        for shared in self._local:
            shared.grad = grads[shared].mul_(scale) if shared in grads else None
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _step_fused(self, grads: dict[Tensor, Tensor], scale: float) -> None:
        optimizer, stepped = self._optimizer, 0
        for group in optimizer.param_groups:
            for shared in group["params"]:
                if shared not in grads:
                    continue
                count = increment(self._row(optimizer.state[shared]["step"])[0])
                rule = rules.make_rule(optimizer, group, count, scale)
                weights, squares, means = map(
                    self._row, [shared, *rules.moving_averages(optimizer, shared)]
                )
                if shared.is_contiguous():
                    gradient, local = (
                        grads[shared].view(1, -1).numpy(),
                        self._row(self._local[shared]),
                    )
                    stepped += 1
                else:
                    both = torch.zeros(2, *weights.shape)
                    both.as_strided(shared.shape, shared.stride()).copy_(grads[shared])
                    gradient, local = both.numpy()
                step_matrix(rule, gradient, weights, squares, means, local)
        self._local_is_fresh = stepped == len(self._local)

    def _row(self, tensor: Tensor) -> NDArray[Any]:
        """A view [1, N] of its memory. Making one takes longer than a small layer's step."""
        place = tensor.data_ptr(), tensor.numel(), tensor.dtype
        if (row := self._rows.get(place)) is None:
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            size = 1 + sum((n - 1) * stride for n, stride in axes)
            row = self._rows[place] = tensor.detach().as_strided((1, size), (size, 1)).numpy()
        return row


def normalization_buffers(model: nn.Module) -> set[Tensor]:
    """The agent updates these itself, in shared memory, so no copy may be written over them."""
    running = [x for x in model.modules() if isinstance(x, RunningNormalization)]
    return {buffer for module in running for buffer in module.buffers()}


def _lie_alike(parameter: Tensor, state: Any) -> bool:
    if not isinstance(state, Tensor) or state.shape != parameter.shape:
        return True
    is_plain = state.is_contiguous() and parameter.is_contiguous()
    return is_plain or state.stride() == parameter.stride()


def _norm(grads: dict[Tensor, Tensor]) -> float:
    flat = (grad.view(-1) for grad in grads.values())
    return math.sqrt(sum(float(x @ x) for x in flat))
