"""Run a plain network on the kernels."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from asyncrl._backends import rules
from asyncrl._backends.plan import LayerPlan, NotCompilableError, Plan
from asyncrl._kernels import network as kernels
from asyncrl._kernels.atomic import increment
from asyncrl._kernels.jit import Floats
from asyncrl._kernels.linalg import new_matrix
from asyncrl._memory.flat import CannotMoveError, Moves, pack, place

MAX_STEPS = 1024
_Shape = tuple[int, int, int]


class CompiledNetwork:
    """One worker's copy of a model, and its record of the rollout so far.

    Creating it moves the parameters and the optimizer's state into flat shared
    buffers, in the kernels' order. They stay ordinary tensors, as strided views.

    Attributes:
        steps: How many observations `forward` has recorded.
        outputs: For each of the model's outputs, [steps, padded width].
        output_grads: The same shapes, for the caller to fill before `update`.
    """

    def __init__(
        self,
        plan: Plan,
        optimizer: torch.optim.Optimizer,
        capacity: int,
        moves: Moves = Moves.TO_SHARED,
    ) -> None:
        parameters, slots = list(plan.slots), list(plan.slots.values())
        if capacity > MAX_STEPS + 1:
            raise NotCompilableError(f"the kernels take rollouts of up to {MAX_STEPS} steps")
        if reason := rules.why_not_fused(optimizer):
            raise NotCompilableError(reason)
        if [set(group["params"]) for group in optimizer.param_groups] != [set(parameters)]:
            raise NotCompilableError("the optimizer does not hold all parameters in one group")
        self.plan, self.capacity, self.steps = plan, capacity, 0
        self.outputs: list[Floats] = []
        self.output_grads: list[Floats] = []
        self._optimizer = optimizer
        self._buffers = list(plan.normalization.buffers()) if plan.normalization else []
        self._tensors = parameters + self._buffers
        averages = zip(*(rules.moving_averages(optimizer, p) for p in parameters), strict=True)
        try:
            self._shared, self._squares, self._means = (
                place(tensors, slots, plan.size, moves).numpy()
                for tensors in [parameters, *averages]
            )
            self._counts = pack([optimizer.state[p]["step"] for p in parameters], moves).numpy()
        except CannotMoveError:
            raise NotCompilableError("the run began with other parts, or on torch") from None
        self._local = new_matrix(1, plan.size)[0]
        self._local_is_fresh = False
        self._count_at_start = self._edits_at_start = 0
        self._constants: list[bytes] = []
        self._shape: tuple[int, ...] | None = None

    def forward(self, features: Any) -> int:
        """Record one observation, and return its row in `outputs`."""
        array = np.asarray(features)
        array = np.asarray(array, None if array.dtype == np.uint8 else np.float32, order="C")
        t = self.steps
        if t == self.capacity:
            raise RuntimeError(f"The rollout is full at {t} steps; call observe after each act.")
        if t == 0:
            self._start_rollout()
        if array.shape != self._shape or array.dtype != self._seen.dtype:
            self._build(array.shape, array.dtype)
        if not array.flags.writeable:  # Numba would compile the kernels again for it.
            array = array.copy()
        kernels.forward(self._network, array.reshape(self._seen.shape), self._seen, t)
        self.steps = t + 1
        return t

    def update(self, steps: int, max_grad_norm: float | None) -> str | None:
        """Learn from output_grads[:steps]. If something is not finite, name it instead."""
        norm, group = kernels.backward(self._network, steps), self._optimizer.param_groups[0]
        recorded, self.steps = self.steps, 0
        if not math.isfinite(norm):
            return rules.blame(kernels.observations_are_finite(self._network, recorded))
        if not math.isfinite(group["lr"]):
            return "learning rate"
        scale = rules.clip_scale(norm, max_grad_norm)
        rule = rules.make_rule(self._optimizer, group, increment(self._counts), scale)
        kernels.step(self._network, steps, rule, self._shared, self._squares, self._means)
        self._local_is_fresh = True
        return None

    def weights_changed(self) -> bool:
        """Whether an update, or an edit through torch, came after the rollout began."""
        return (self._counts[0], self._edits()) != (self._count_at_start, self._edits_at_start)

    def _edits(self) -> int:
        """Counts this process's in-place changes to the model, such as a load."""
        return sum([tensor._version for tensor in self._tensors])

    def _start_rollout(self) -> None:
        edits = self._edits()
        if not self._local_is_fresh or edits != self._edits_at_start:
            self._local[:] = self._shared
        self._local_is_fresh = False
        self._count_at_start, self._edits_at_start = self._counts[0], edits
        constants = [buffer.numpy().tobytes() for buffer in self._buffers]
        if constants != self._constants:
            self._constants, self._shape = constants, None

    def _build(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if self.steps:
            raise ValueError(f"Observations changed to {dtype} {shape} in the middle of a rollout.")
        reads_vector = any(x.parent == 0 and type(x.module) is nn.Linear for x in self.plan.layers)
        if reads_vector and len(shape) != 1 and not self.plan.flattens_observation:
            raise ValueError(f"Linear got an observation of shape {shape}; add nn.Flatten().")
        shapes = [(shape[0], shape[1], shape[2]) if len(shape) == 3 else (math.prod(shape), 1, 1)]
        mean, scale, limit = self._normalization()
        self._seen = np.zeros((shapes[0][0], shapes[0][1] * shapes[0][2]), dtype)
        mean, scale = (_as_matrix(x, shape, self._seen.shape) for x in (mean, scale))
        self._network = kernels.new_network(shapes[0], mean, scale, limit)
        tables = []
        for layer in self.plan.layers:
            shapes.append(_output_shape(layer, shapes[layer.parent]))
            tables.append(self._add_layer(layer, shapes[-1]))
        self.outputs = [tables[output.layer - 1][0] for output in self.plan.outputs]
        self.output_grads = [tables[output.layer - 1][1] for output in self.plan.outputs]
        self._shape = shape

    def _normalization(self) -> tuple[Floats, Floats, float]:
        layer = self.plan.normalization
        if layer is None:
            return np.zeros((), np.float32), np.ones((), np.float32), math.inf
        return layer.mean.numpy().copy(), layer.scale.numpy().copy(), float(layer.limit)

    def _add_layer(self, layer: LayerPlan, shape: _Shape) -> tuple[Floats, Floats]:
        module = layer.module
        geometry: Any = ((1, 1), (1, 1), (0, 0))
        if isinstance(module, nn.Conv2d):
            pairs: Any = (module.kernel_size, module.stride, module.padding)
            geometry = tuple((int(y), int(x)) for y, x in pairs)
        return kernels.add_layer(
            self._network,
            layer.kind,
            layer.activation,
            layer.parent,
            shape,
            geometry,
            self._local[layer.offset : layer.end].reshape(layer.rows, layer.columns),
            layer.offset,
            module.bias is not None,
            self.capacity,
        )


def _as_matrix(constants: Floats, shape: tuple[int, ...], matrix_shape: tuple[int, ...]) -> Floats:
    """Repeats are left as strides of 0, which keeps them out of the cache."""
    matrix = np.broadcast_to(constants, shape).reshape(matrix_shape)
    matrix.flags.writeable = False
    return matrix


def _output_shape(layer: LayerPlan, shape: _Shape) -> _Shape:
    """The kernels check no bounds, so every size is checked here."""
    module = layer.module
    if isinstance(module, nn.Linear):
        fits, size = module.in_features == math.prod(shape), [1, 1]
    else:
        axes: Any = zip(shape[1:], module.kernel_size, module.stride, module.padding, strict=True)
        size = [int((n + 2 * pad - window) // stride + 1) for n, window, stride, pad in axes]
        fits = module.in_channels == shape[0] and min(size) > 0
    if not fits:
        raise ValueError(f"{module} cannot take an input of shape {shape}; resize the model.")
    return layer.channels, size[0], size[1]
