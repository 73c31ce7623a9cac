"""What a layer remembers about a rollout.

Weights are fixed during a rollout and most of a screen stands still, so most outputs
repeat from step to step. A *node* is the output of one position, over all channels. A
layer computes a new node only where its input changed; elsewhere the position keeps its
node. Backward, a node collects the gradient of every step it served and is visited once.
"""

import math
from typing import Any

import numpy as np
from numba.core import types
from numba.experimental import structref

from asyncrl.kernels.jit import Bytes, Floats, Ints, kernel
from asyncrl.kernels.linalg import new_matrix
from asyncrl.kernels.simd import LANES

INPUT, CONV, DENSE, LSTM = range(4)
IDENTITY, RELU, TANH = range(3)


class Layer:
    """A compiled record. With T steps, P positions, N nodes, K inputs and C padded channels:"""

    kind: int
    activation: int
    parent: int  # index of the layer it reads
    is_output: bool
    channels: int  # before padding to C
    height: int
    width: int
    window: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    offset: int  # where `weights` starts in the flat buffers
    weights: Floats  # [K + 1, C], this worker's copy; the last row is the bias
    bias_input: float  # the last input: 1, or 0 for a layer without bias
    inputs: Floats  # [N, K + 1], what each node was computed from
    nodes: Floats  # [N, C], after the activation
    node_grads: Floats  # [N, C]
    sum_grads: Floats  # for the sums that `weights` make: node_grads, or an LSTM's parent's
    origin: Ints  # [N, 2], the step and position at which a node was made
    first_node: Ints  # [T + 1], step t made the nodes first_node[t] to first_node[t + 1]
    node_at: Ints  # [T, P]
    current: Floats  # [P, C], the latest step's output
    changed: Bytes  # [P], whether it differs from the step before
    weight_grads: Floats  # conv: [K + 1, C]
    sums: Floats  # dense: [1, C], the latest output before the activation
    gates: Floats  # LSTM: [T, 4 channels], after their activations
    cells: Floats  # LSTM: [T + 1, channels], the cell state before each step


@structref.register
class RecordType(types.StructRef):
    """Records cross from Python to a kernel as one pointer, so a call stays cheap."""


structref.define_boxing(RecordType, structref.StructRefProxy)
new_record: Any = structref.new

MATRIX = types.float32[:, ::1]
_INTEGERS = ("kind", "activation", "parent", "channels", "height", "width", "offset")
_MATRICES = (
    *("weights", "inputs", "nodes", "node_grads", "sum_grads", "current"),
    *("weight_grads", "sums", "gates", "cells"),
)
LAYER = RecordType(
    [(name, types.int64) for name in _INTEGERS]
    + [(name, types.UniTuple(types.int64, 2)) for name in ("window", "stride", "padding")]
    + [(name, MATRIX) for name in _MATRICES]
    + [(name, types.int64[:, ::1]) for name in ("origin", "node_at")]
    + [("first_node", types.int64[::1]), ("changed", types.uint8[::1])]
    + [("bias_input", types.float32), ("is_output", types.boolean)]
)


@kernel
def new_layer(kind: int, shape: tuple[int, int, int], padded_channels: int) -> Layer:
    """A layer whose output has `shape` (channels, height, width), without weights yet."""
    layer = new_record(LAYER)
    layer.kind = kind
    layer.channels, layer.height, layer.width = shape
    layer.is_output = True
    layer.current = new_matrix(layer.height * layer.width, padded_channels)
    # Spare bytes at the end let a vector load run past the last row.
    layer.changed = np.ones(layer.height * layer.width + LANES, np.uint8)[:-LANES]
    return layer


@kernel
def allocate_rollout(layer: Layer, steps: int) -> None:
    """Make room for `steps` steps in which everything changes."""
    positions = layer.height * layer.width
    rows, columns = layer.weights.shape
    layer.inputs = new_matrix(steps * positions, rows)
    layer.nodes = new_matrix(steps * positions, layer.current.shape[1])
    layer.node_grads = layer.sum_grads = new_matrix(steps * positions, layer.current.shape[1])
    layer.origin = np.empty((steps * positions, 2), np.int64)
    layer.first_node = np.zeros(steps + 1, np.int64)
    layer.node_at = np.empty((steps, positions), np.int64)
    layer.weight_grads = new_matrix(rows if layer.kind == CONV else 0, columns)
    layer.sums = new_matrix(1, columns)
    layer.gates = new_matrix(steps if layer.kind == LSTM else 0, columns)
    layer.cells = new_matrix(steps + 1 if layer.kind == LSTM else 0, layer.channels)


@kernel
def activate(layer: Layer, t: int) -> None:
    """Apply the activation to the nodes of step t, and show them in `current`."""
    nodes, current, origin = layer.nodes, layer.current, layer.origin
    activation = layer.activation
    for node in range(layer.first_node[t], layer.first_node[t + 1]):
        values, shown = nodes[node], current[origin[node, 1]]
        if activation == RELU:
            for c in range(len(values)):
                values[c] = np.float32(0) if values[c] < 0 else values[c]  # keeps NaN
        elif activation == TANH:
            for c in range(len(values)):
                values[c] = math.tanh(values[c])
        for c in range(len(values)):
            shown[c] = values[c]


@kernel
def activate_backward(layer: Layer, steps: int) -> None:
    """Turn `node_grads` into gradients with respect to the sums before the activation."""
    count = layer.first_node[steps] * layer.nodes.shape[1]
    values, grads = layer.nodes.reshape(-1), layer.node_grads.reshape(-1)
    if layer.activation == RELU:
        for i in range(count):
            grads[i] = np.float32(0) if values[i] <= 0 else grads[i]
    elif layer.activation == TANH:
        for i in range(count):
            grads[i] *= np.float32(1) - values[i] * values[i]
