"""Give a plan's operations their memory, and list the kernels' passes over them."""

import collections
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asyncrl.kernels import conv, dense, elementwise, observation, recurrent, vector
from asyncrl.kernels.elementwise import ACTIVATIONS, ARITHMETIC
from asyncrl.kernels.jit import Floats, Ints
from asyncrl.kernels.layer import Layer, Pass, padded, pass_address, zeros
from asyncrl.kernels.network import clear_gradients
from asyncrl.network import graph as kinds
from asyncrl.network.graph import Op
from asyncrl.network.plan import Field, Plan
from asyncrl.network.watch import NotCompilableError

# For each kind of operation, its passes forward and backward.
PASSES: dict[str, tuple[list[Pass], list[Pass]]] = {
    kinds.PIXELS: ([observation.read_bytes], []),
    kinds.DENSE: ([dense.dense_forward], [dense.dense_backward]),
    kinds.FLATTEN: ([dense.flatten_forward], [dense.flatten_backward]),
    kinds.CONV: (
        [conv.find_changed_windows, conv.conv_forward],
        [conv.conv_backward_to_weights, conv.conv_backward_to_parent],
    ),
    kinds.POOL: ([conv.find_changed_windows, conv.pool_forward], [conv.pool_backward]),
    kinds.ACTIVATION: ([elementwise.activation_forward], [elementwise.activation_backward]),
    kinds.ARITHMETIC: ([elementwise.arithmetic_forward], [elementwise.arithmetic_backward]),
    kinds.MIX: ([vector.mix_forward], [vector.mix_backward]),
    kinds.LAYER_NORM: ([vector.layer_norm_forward], [vector.layer_norm_backward]),
    kinds.EMBEDDING: ([vector.embedding_forward], [vector.embedding_backward]),
    kinds.LSTM: ([recurrent.lstm_forward], [recurrent.lstm_backward]),
    kinds.GRU: ([recurrent.gru_forward], [recurrent.gru_backward]),
}
LARGE = 2**15  # Weights, from which a dense layer's gradient may be too costly to store.
_Step = tuple[Pass, Layer]


class Program:
    """For `capacity` rows, on the flat `weights`.

    Attributes:
        forward, backward: Passes in order. The first `image_passes` forward are for images.
        readers: For each field that is read, the table [capacity, *shape] to copy it to.
        outputs: The layer of each of the plan's.
        constants: The layers whose values `refresh` sets.
        states: For each recurrent module, tables [layers, capacity + 1, width] of its state.
        trained: The parameters that the backward passes reach.
        large: The dense layers whose gradient need not be stored, with their weights.
        look_ups: The embeddings.
    """

    def __init__(self, plan: Plan, capacity: int, weights: Floats) -> None:
        self._plan, self._capacity, self._weights = plan, capacity, weights
        self.gradient, self.before = zeros(plan.size), zeros(capacity, dtype=np.int64)
        self._rows, self._none = np.arange(capacity + 1), zeros(capacity, dtype=np.int64)
        self._own_row = self._rows[:-1, None].astype(np.int32)
        self.readers: list[tuple[Field, NDArray[Any]]] = []
        self.states = [
            [
                zeros(x.num_layers, capacity + 1, padded(x.hidden_size))
                for _ in range(1 + (x.mode == "LSTM"))
            ]
            for x in plan.memories
        ]
        self._users = collections.Counter(x for op in plan.ops for x in op.inputs)
        ends = [self._without_copy(output.op) for output in plan.outputs]
        ops = [op for op in plan.ops if op in ends or self._users[op]]
        self._reached = {op for op in ends if op.needs_grad}
        for op in reversed(ops):
            if op in self._reached:
                self._reached.update(x for x in _gradient_inputs(op) if x.needs_grad)
        self._layers: dict[Op, Layer] = {}
        self._ends, self._cleared = ends, list[_Step]()
        for op in ops:
            self._layers[op] = self._layer(op)
        self.outputs = [self._layers[op] for op in ends]
        self.constants = [(op, self._layers[op]) for op in ops if op.value]
        self.look_ups = [self._layers[op] for op in ops if op.kind == kinds.EMBEDDING]
        ops.sort(key=lambda op: not op.is_image)
        passes = {op: self._forward_passes(op) for op in ops}
        self.forward = [(f, self._layers[op]) for op in ops for f in passes[op]]
        self.image_passes = sum(len(passes[op]) for op in ops if op.is_image)
        self.backward = self._cleared + [
            (f, self._layers[op]) for op in reversed(ops) for f in self._backward_passes(op)
        ]
        uses = collections.Counter(p for op in self._reached for p in op.parameters)
        self.trained = [p for p in plan.layout.trained if uses[p]]
        self.large: list[tuple[Layer, Any]] = [
            (self._layers[op], op.weight)
            for op in ops
            if op.kind == kinds.DENSE and op in self._reached and uses[op.weight] == 1  # type: ignore[index]
            if self._layers[op].weights.size >= LARGE and op.parameters[0].requires_grad
        ]

    def refresh(self, changed: set[Tensor] | None) -> None:
        """Compute the constants that depend on these buffers, or all."""
        for op, layer in self.constants:
            assert op.value
            if changed is not None and changed.isdisjoint(op.reads):
                continue
            if op.kind == kinds.PIXELS:
                layer.weights, layer.listed[0] = op.value(), 1
            else:
                layer.nodes[0, : op.size] = op.value()

    def _without_copy(self, op: Op) -> Op:
        """An output needs no copy of a dense layer that nothing else reads."""
        parent, index = op.inputs[0], op.fields["index"]
        is_copy = (
            len(op.inputs) == 1 and op.size == parent.size and (index[:, 0] == index[:, 1]).all()
        )
        is_spare = parent.kind == kinds.DENSE and self._can_overwrite(parent)
        return parent if is_copy and is_spare else op

    def _can_overwrite(self, op: Op) -> bool:
        """Whether its one user is all that reads its nodes, forward or backward."""
        is_plain = op.kind in (kinds.DENSE, kinds.CONV, kinds.ARITHMETIC, kinds.MIX)
        return is_plain and self._users[op] == 1 and not _image_under(op)

    def _layer(self, op: Op) -> Layer:
        channels, height, width = op.shape if op.is_image else (op.size, 1, 1)
        layer = Layer(
            channels=channels, height=height, width=width, before=self.before, **op.fields
        )
        for name, parent in zip(["parent", "second"], op.inputs, strict=False):
            setattr(layer, name, self._layers[parent])
        if op.kind == kinds.PIXELS:
            self._read_pixels(op, layer)
        elif op.kind in kinds.SHARED:
            self._share(op, layer)
        else:
            self._add_nodes(op, layer)
            self._add_details(op, layer)
        return layer

    def _read_pixels(self, op: Op, layer: Layer) -> None:
        field, dtype = op.source, np.uint8 if op.source.is_bytes else np.float32
        table, seen = (zeros(rows, len(layer.index), dtype=dtype) for rows in (self._capacity, 1))
        if field.is_bytes:
            layer.raw, layer.seen = table, seen
        else:
            layer.kept, layer.scratch = table, seen
        self.readers.append((field, table.reshape(-1, *field.shape)))
        layer.nodes = zeros(layer.height * layer.width + 1, layer.channels)
        layer.changed = zeros(layer.height, layer.width, dtype=np.uint8)
        layer.listed = np.ones(1, np.int64)

    def _share(self, op: Op, layer: Layer) -> None:
        """One node serves every row, and every position of the largest image."""
        most = max((x.size // x.shape[0] for x in self._plan.ops), default=1)
        layer.node_at = zeros(self._capacity, most, dtype=np.int32)
        layer.changed = zeros(1, most, dtype=np.uint8)
        if op.weight is None:
            layer.nodes = zeros(1, padded(op.size))
        else:
            layer.nodes = self._plan.layout.matrix(self._weights, op.weight).reshape(1, -1)
            if op in self._reached:
                layer.node_grads = self._gradient_of(op, op.weight).reshape(1, -1)

    def _add_nodes(self, op: Op, layer: Layer) -> None:
        capacity, positions = self._capacity, layer.height * layer.width
        if (count := capacity * positions) >= 2**31:
            raise NotCompilableError(f"{capacity} rows of such images are too many")
        if not op.is_image:
            layer.first_node, layer.position, layer.node_at = self._rows, self._none, self._own_row
        elif op.kind == kinds.ACTIVATION:
            for name in ("first_node", "position", "node_at", "changed"):
                setattr(layer, name, getattr(layer.parent, name))
        else:
            layer.first_node = zeros(capacity + 1, dtype=np.int64)
            layer.position = zeros(count + 1, dtype=np.int64)
            layer.node_at = zeros(capacity, positions, dtype=np.int32)
            layer.changed = zeros(layer.height, layer.width, dtype=np.uint8)
        is_forgetful = op.kind == kinds.ACTIVATION and not ACTIVATIONS[op.name].needs_input
        if is_forgetful and self._can_overwrite(op.inputs[0]):
            layer.nodes = layer.parent.nodes
            if op.inputs[0] in self._reached:
                layer.node_grads = layer.parent.node_grads
            return
        layer.nodes = zeros(count, padded(layer.channels))
        if op in self._reached or op in self._ends:
            layer.node_grads = zeros(*layer.nodes.shape)
            self._cleared += [(clear_gradients, layer)] * (op not in self._ends)

    def _add_details(self, op: Op, layer: Layer) -> None:
        capacity, columns = self._capacity, layer.nodes.shape[1]
        if op.kind == kinds.INPUT:
            table = layer.nodes[:, : op.size].reshape(capacity, *op.source.shape)
            self.readers.append((op.source, table))
        elif op.kind in (kinds.ACTIVATION, kinds.ARITHMETIC):
            formulas = ACTIVATIONS if op.kind == kinds.ACTIVATION else ARITHMETIC
            layer.mode = list(formulas).index(op.name)
        elif op.kind in (kinds.LAYER_NORM, kinds.EMBEDDING):
            layer.kept, layer.listed = zeros(capacity, 1), np.zeros(1, np.int64)
        elif op.kind in (kinds.STATE, kinds.LSTM, kinds.GRU):
            hidden, *cells = (table[op.source[1]] for table in self.states[op.source[0]])
            layer.nodes = hidden[:-1] if op.kind == kinds.STATE else hidden[1:]
            layer.kept, layer.scratch = [hidden, *cells][-1], zeros(1, columns)
        if op.kind in (kinds.DENSE, kinds.CONV):
            self._add_weights(op, layer)
        if op.kind == kinds.DENSE:
            room = padded(max(layer.weights.shape))
            layer.scratch, layer.listed = zeros(3, room), zeros(room, dtype=np.int64)
            if image := _image_under(op):
                layer.mode = dense.ON_RECTIFIED_IMAGE if image.name == "relu" else dense.ON_IMAGE
                layer.kept = zeros(capacity, columns)
        if op.kind in (kinds.CONV, kinds.POOL):
            corners = np.indices(op.shape[1:]).reshape(2, -1).T * layer.stride - layer.padding
            layer.index = np.ascontiguousarray(corners, np.int32)
            width = layer.parent.width
            layer.scratch, layer.listed = zeros(1, padded(width)), zeros(width + 1, dtype=np.int64)
        if op.kind == kinds.CONV:
            keeps, inputs = op.inputs[0].kind == kinds.PIXELS, padded(len(layer.weights))
            layer.mode = conv.ON_OBSERVATION if keeps else conv.ON_NODES
            layer.kept = zeros(len(layer.nodes) if keeps else conv.BLOCK, inputs)
            layer.turned = zeros(columns, inputs)

    def _add_weights(self, op: Op, layer: Layer) -> None:
        columns, layout = layer.nodes.shape[1], self._plan.layout
        if op.weight is None:
            layer.weights = np.eye(layer.channels, columns, dtype=np.float32)
        else:
            layer.weights = layout.matrix(self._weights, op.weight)
            layer.weight_grads = self._gradient_of(op, op.weight)
        if op.bias is None:
            layer.bias = zeros(1, columns)
        else:
            layer.bias = layout.matrix(self._weights, op.bias)
            layer.bias_grads = self._gradient_of(op, op.bias)

    def _gradient_of(self, op: Op, parameter: Tensor) -> Floats:
        is_trained = op in self._reached and parameter.requires_grad
        return self._plan.layout.matrix(self.gradient, parameter) if is_trained else zeros(0, 0)

    def _forward_passes(self, op: Op) -> list[Pass]:
        if op.kind == kinds.PIXELS and not op.source.is_bytes:
            return [observation.read_floats]
        finds = [elementwise.find_changed_pairs] * (op.kind == kinds.ARITHMETIC and op.is_image)
        return [*finds, *PASSES.get(op.kind, [[]])[0]]

    def _backward_passes(self, op: Op) -> list[Pass]:
        if op not in self._reached or op.kind not in PASSES:
            return []
        passes = PASSES[op.kind][1]
        if op.kind == kinds.CONV and op.inputs[0] not in self._reached:
            return passes[:1]
        return passes + [dense.dense_backward_to_image] * (_image_under(op) in self._reached)


def addresses(steps: list[_Step]) -> Ints:
    """As the kernels take a program. This compiles or loads its passes."""
    return np.array([(pass_address(f), x.address) for f, x in steps], np.int64).reshape(-1, 2)


def _image_under(op: Op) -> Op | None:
    """The image that a dense layer reads, flattened."""
    is_on_image = op.kind == kinds.DENSE and op.inputs[0].kind == kinds.FLATTEN
    return op.inputs[0].inputs[0] if is_on_image else None


def _gradient_inputs(op: Op) -> tuple[Op, ...]:
    return (image,) if (image := _image_under(op)) else op.inputs
