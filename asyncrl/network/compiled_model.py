"""Run a plain network's forward pass on the kernels."""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import nn

from asyncrl.kernels import network as kernels
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.layer import LSTM
from asyncrl.kernels.linalg import new_matrix
from asyncrl.kernels.optimizer import Rule, follow
from asyncrl.memory.flat import CannotMoveError, Moves, place
from asyncrl.network.heads import empty_tables
from asyncrl.network.plan import LayerPlan, NotCompilableError, Plan

BEGAN_OTHERWISE = "the run began with other parts, or on torch"
_Shape = tuple[int, int, int]
Memory = list[tuple[Floats, Floats]] | None  # Each LSTM's hidden and cell state; None is zeros.


class CompiledModel:
    """One worker's copy of a model, and its record of the rollout so far.

    Creating it moves the parameters into a flat shared buffer, in the kernels' order.
    They stay ordinary tensors, as strided views. With `in_place` it works on that buffer
    itself, which suits the only process that writes to it.

    Attributes:
        steps: How many observations `forward` has recorded.
        tables: The outputs of those steps, and gradients for the caller to fill before an update.
        layers: The kernels' own record.
        shared, local: The flat weights, and the copy that the kernels read.
    """

    _backward: Any = None
    _step: Any = None

    def __init__(
        self, plan: Plan, capacity: int, moves: Moves = Moves.TO_SHARED, in_place: bool = False
    ) -> None:
        self.plan, self.capacity, self.steps = plan, capacity, 0
        widths = [plan.layer(output).channels for output in plan.outputs]
        self.tables = empty_tables([x.head for x in plan.outputs], widths, plan.has_torch_heads)
        buffers = list(plan.normalization.buffers()) if plan.normalization else []
        self._tensors, self._buffers = [*plan.slots, *buffers], buffers
        self.shared = self.place(list(plan.slots), moves)
        self.local = self.shared if in_place else new_matrix(1, plan.size)[0]
        self._local_is_fresh, self._edits_at_start = False, 0
        self._constants: list[bytes] | None = None
        self._shape: tuple[int, ...] | None = None
        self._lstms: list[tuple[int, Floats, Floats, Floats]] = []
        self._first_memory: Memory = None

    def begin(self, memory: Memory = None) -> None:
        """Drop the record, so that the next step starts a rollout."""
        self.steps, self._first_memory = 0, memory

    def memory(self) -> Memory:
        """The recurrent state after the last recorded step."""
        t = self.steps
        if t == 0 or not self._lstms:
            return self._first_memory
        return [(h[t - 1, :size].copy(), c[t].copy()) for size, h, _, c in self._lstms]

    def forward(self, features: Any) -> None:
        """Record one observation."""
        array, t = features, self.steps
        if t == self.capacity:
            raise RuntimeError(f"The rollout is full at {t} steps; call observe after each act.")
        is_array = type(array) is np.ndarray and array.flags.carray
        if not (is_array and array.shape == self._shape and array.dtype == self._seen.dtype):
            array = _as_input(features)
            if array.shape != self._shape or array.dtype != self._seen.dtype:
                self._build(array.shape, array.dtype)
        if t == 0:
            self._start_rollout(array.shape)
        self._forward(self.layers, array.reshape(self._seen.shape), self._seen, t)
        self.steps = t + 1

    def append(self, features: Any) -> None:
        """Record a batch, such as one observation of each env. Not for recurrent models."""
        for row in _as_input(features):
            self.forward(row)

    def forward_batch(self, features: Any) -> None:
        """Record a batch in place of the last rows. Not for recurrent models."""
        batch, self.steps = _as_input(features), 0
        if len(batch) > self.capacity:
            raise RuntimeError(f"The record has room for {self.capacity} rows, not {len(batch)}.")
        if batch.shape[1:] != self._shape or batch.dtype != self._seen.dtype:
            self._build(batch.shape[1:], batch.dtype)
        self._start_rollout(batch.shape[1:])
        batch = batch.reshape(len(batch), *self._seen.shape)
        kernels.forward_batch(self.layers, batch, self._seen)
        self.steps = len(batch)

    def backward(self, rows: int) -> float:
        """Propagate `tables.grads`, and return the norm of the weights' gradient."""
        if self._backward is None:
            self._backward = entry_point(kernels.backward, self.layers, rows)
        return self._backward(self.layers, rows)

    def descend(self, rows: int, rule: Rule, squares: Floats, means: Floats) -> None:
        """Step the shared weights by the gradient from `backward`."""
        arguments = self.layers, rows, rule, self.shared, squares, means
        if self._step is None:
            self._step = entry_point(kernels.step, *arguments)
        self._step(*arguments)
        self._local_is_fresh = True

    def add_gradient(self, rows: int, flat: Floats) -> None:
        """Add the gradient from `backward` to a buffer that is laid out like the weights."""
        kernels.add_gradient(self.layers, rows, flat)

    def inputs_are_finite(self) -> bool:
        return kernels.observations_are_finite(self.layers, self.steps)

    def follow(self, leader: "CompiledModel", keep: float) -> None:
        """Shared weights = keep * themselves + (1 - keep) * the leader's."""
        if keep:
            weights = leader.local if leader._local_is_fresh else leader.shared
            follow(self.shared, self.local, weights, float(keep))
        else:
            self.shared[:] = leader.shared
        self._local_is_fresh = bool(keep)

    def place(self, tensors: Any, moves: Moves) -> Floats:
        """Move tensors that are shaped like the parameters into a buffer like `shared`."""
        try:
            return place(tensors, list(self.plan.slots.values()), self.plan.size, moves).numpy()
        except CannotMoveError:
            raise NotCompilableError(BEGAN_OTHERWISE) from None

    def edits(self) -> int:
        """Counts this process's in-place changes to the model, such as a load."""
        return sum([tensor._version for tensor in self._tensors])

    def _start_rollout(self, shape: tuple[int, ...]) -> None:
        edits = self.edits()
        is_stale = not self._local_is_fresh or edits != self._edits_at_start
        if is_stale and self.local is not self.shared:
            self.local[:] = self.shared
        self._local_is_fresh, self._edits_at_start = False, edits
        constants = [buffer.numpy().tobytes() for buffer in self._buffers]
        if constants != self._constants:
            self._constants = constants
            mean, scale, limit = self._normalization()
            mean, scale = (_as_matrix(x, shape, self._seen.shape) for x in (mean, scale))
            kernels.set_normalization(self.layers, mean, scale, limit)
        for i, (size, _, inputs, cells) in enumerate(self._lstms):
            inputs[0, :size], cells[0] = self._first_memory[i] if self._first_memory else (0, 0)

    def _build(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if self.steps:
            raise ValueError(
                f"Observations changed to {dtype} {shape} in the middle of a rollout. "
                "The env's step must give the dtype and shape that its reset does."
            )
        reads_vector = any(x.parent == 0 and x.weight.ndim == 2 for x in self.plan.layers)
        if reads_vector and len(shape) != 1 and not self.plan.flattens_observation:
            raise ValueError(f"Linear got an observation of shape {shape}; add nn.Flatten().")
        shapes = [(shape[0], shape[1], shape[2]) if len(shape) == 3 else (math.prod(shape), 1, 1)]
        self._shape, self._constants, self._lstms = None, None, []
        self._seen = np.zeros((shapes[0][0], shapes[0][1] * shapes[0][2]), dtype)
        self.layers = kernels.new_network(shapes[0])
        tables = []
        for layer in self.plan.layers:
            shapes.append(_output_shape(layer, shapes[layer.parent]))
            nodes, node_grads, inputs, cells = self._add_layer(layer, shapes[-1])
            tables.append((nodes, node_grads))
            if layer.kind == LSTM:
                self._lstms.append((layer.channels, nodes, inputs, cells))
        self.tables.values = [tables[output.layer - 1][0] for output in self.plan.outputs]
        self.tables.grads = [tables[output.layer - 1][1] for output in self.plan.outputs]
        self._forward = entry_point(kernels.forward, self.layers, self._seen, self._seen, 0)
        self._shape = shape

    def _normalization(self) -> tuple[Floats, Floats, float]:
        layer = self.plan.normalization
        if layer is None:
            return np.zeros((), np.float32), np.ones((), np.float32), math.inf
        return layer.mean.numpy().copy(), layer.scale.numpy().copy(), float(layer.limit)

    def _add_layer(self, layer: LayerPlan, shape: _Shape) -> tuple[Floats, Floats, Floats, Floats]:
        module = layer.module
        geometry: Any = ((1, 1), (1, 1), (0, 0))
        if isinstance(module, nn.Conv2d):
            pairs: Any = (module.kernel_size, module.stride, module.padding)
            geometry = tuple((int(y), int(x)) for y, x in pairs)
        return kernels.add_layer(
            self.layers,
            layer.kind,
            layer.activation,
            layer.parent,
            shape,
            geometry,
            self.local[layer.offset : layer.end].reshape(layer.rows, layer.columns),
            layer.offset,
            layer.bias is not None,
            self.capacity,
        )


def entry_point(kernel: Any, *example: Any) -> Any:
    """The kernel for arguments of exactly these types, which it does not check.

    Numba's own look-up of a record's type takes as long as a small network's whole pass.
    """
    return kernel.compile(tuple(map(numba.typeof, example)))


def _as_input(features: Any) -> NDArray[Any]:
    array = np.asarray(features)
    array = np.asarray(array, None if array.dtype == np.uint8 else np.float32, order="C")
    return array if array.flags.carray else array.copy()  # The kernels take no other kind.


def _as_matrix(constants: Floats, shape: tuple[int, ...], matrix_shape: tuple[int, ...]) -> Floats:
    """Repeats are left as strides of 0, which keeps them out of the cache."""
    matrix = np.broadcast_to(constants, shape).reshape(matrix_shape)
    matrix.flags.writeable = False
    return matrix


def _output_shape(layer: LayerPlan, shape: _Shape) -> _Shape:
    """The kernels check no bounds, so every size is checked here."""
    module = layer.module
    if isinstance(module, nn.Conv2d):
        axes: Any = zip(shape[1:], module.kernel_size, module.stride, module.padding, strict=True)
        size = [int((n + 2 * pad - window) // stride + 1) for n, window, stride, pad in axes]
        fits = module.in_channels == shape[0] and min(size) > 0
    else:
        inputs = len(layer.weight) if layer.kind == LSTM else layer.depth
        fits, size = inputs == math.prod(shape), [1, 1]
    if not fits:
        raise ValueError(f"{module} cannot take an input of shape {shape}; resize the model.")
    return layer.channels, size[0], size[1]
