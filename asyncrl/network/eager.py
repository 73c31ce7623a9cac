"""Run any torch module, with its own forward and autograd."""

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl import policies
from asyncrl.kernels.atomic import increment
from asyncrl.kernels.optimizer import step_matrix
from asyncrl.network import rules
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.plan import find_customisation
from asyncrl.nn import Branched, InputNormalization, RunningNormalization
from asyncrl.q_functions import DiscreteActionValueHead
from asyncrl.storage.saved_agent import all_finite

# These give the same result for an observation whenever, and in whatever batch, they see it.
_PURE_MODULES = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.LayerNorm, nn.GroupNorm),
    *(Branched, InputNormalization, RunningNormalization, DiscreteActionValueHead),
    *(getattr(policies, head) for head in policies.__all__),
}


class EagerNetwork:
    """One worker's copy of the weights, which it swaps into the user's own model object.

    So hooks, attributes and buffers all behave as they do outside asyncrl.

    Attributes:
        is_pure: Whether a rollout may be differentiated as one batch, which is faster than
            its steps one by one.
        gradient_sum: If set, `update` adds to it instead of stepping.
        gradient_norm: Of the last `update`, before clipping.
    """

    gradient_sum: GradientSum | None = None
    gradient_norm = math.nan

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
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
        self._read_only = normalization_buffers(model)
        known = all(type(module) in _PURE_MODULES for module in model.modules())
        self.is_pure = known and find_customisation(model) is None
        self._fusable = all(p.dtype == torch.float32 and p.is_contiguous() for p in self._local)
        if not self._can_fuse():
            # Torch's own `step` needs this. Imported before the fork, it is paid for only once.
            importlib.import_module("torch._dynamo")
        self._local_is_fresh, self._version = False, 0

    @contextlib.contextmanager
    def local_weights(self) -> Iterator[None]:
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

    def start_rollout(self) -> None:
        """Copy the shared weights, unless the last update did and nobody here has edited them."""
        version = sum(shared._version for shared in self._local)
        if not self._local_is_fresh or version != self._version:
            for shared, local in self._local.items():
                local.detach().copy_(shared.detach())
        self._local_is_fresh, self._version = False, version
        self._buffers = {shared: shared.clone() for shared in self._buffers}

    def update(
        self, loss: Tensor, max_grad_norm: float | None, batches: list[Any], l2: float = 0
    ) -> str | None:
        """Descend on `loss`, which came from `batches`. If something is not finite, name it.

        `l2` times the weights joins the gradient, after clipping.
        """
        loss.backward()
        grads = {}
        for shared, local in self._local.items():
            if local.grad is not None:
                grads[shared], local.grad = local.grad.to_dense().contiguous(), None
        norm = self.gradient_norm = _norm(grads)
        if not math.isfinite(norm) or not all_finite(self._buffers):
            return rules.blame(all_finite(batches))
        if not rules.rates_are_finite(self._optimizer):
            return "learning rate"
        buffers = {} if self.is_pure else self._buffers
        writes = [
            functools.partial(shared.copy_, local.detach())
            for shared, local in buffers.items()
            if shared not in self._read_only
        ]
        if gradient_sum := self.gradient_sum:
            for shared, grad in grads.items():
                gradient_sum.part(gradient_sum.own, shared).add_(grad)
            gradient_sum.deferred += writes
            return None
        scale = rules.clip_scale(norm, max_grad_norm)
        if l2:
            grads = {p: scale * grad + l2 * self._local[p].detach() for p, grad in grads.items()}
        self._descend(grads, 1.0 if l2 else scale)
        for write in writes:
            write()
        return None

    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        """Step by the workers' total."""
        trained = [shared for shared in self._local if shared.requires_grad]
        grads = {p: gradient.part(gradient.total, p).to(p.dtype).contiguous() for p in trained}
        if math.isfinite(norm := _norm(grads)) and rules.rates_are_finite(self._optimizer):
            self._descend(grads, rules.clip_scale(norm, max_grad_norm))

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
                count = increment(optimizer.state[shared]["step"].numpy().reshape(1))
                averages = rules.moving_averages(optimizer, shared)
                tensors = grads[shared], shared, *averages, self._local[shared]
                rows = [tensor.detach().view(1, -1).numpy() for tensor in tensors]
                step_matrix(rules.make_rule(optimizer, group, count, scale), *rows)
                stepped += 1
        self._local_is_fresh = stepped == len(self._local)


def normalization_buffers(model: nn.Module) -> set[Tensor]:
    """The agent updates these itself, in shared memory, so no copy may be written over them."""
    running = [x for x in model.modules() if isinstance(x, RunningNormalization)]
    return {buffer for module in running for buffer in module.buffers()}


@torch.no_grad()
def follow(copy: nn.Module, model: nn.Module, keep: float) -> None:
    """The copy's weights = keep * themselves + (1 - keep) * the model's. Buffers are copied."""
    torch._foreach_lerp_(list(copy.parameters()), list(model.parameters()), 1.0 - keep)
    for own, newest in zip(copy.buffers(), model.buffers(), strict=True):
        if own is not newest:
            own.copy_(newest)


def _norm(grads: dict[Tensor, Tensor]) -> float:
    return math.sqrt(sum(float(g.view(-1) @ g.view(-1)) for g in grads.values()))
