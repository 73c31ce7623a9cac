"""A tree of layers: the kernels that Python calls, once a step or once an update."""

from typing import Any

import numpy as np
from numba.core import types
from numba.typed import List
from numpy.typing import NDArray

from asyncrl.kernels.conv import conv_backward, conv_forward, conv_squared_norm
from asyncrl.kernels.dense import (
    build_gradient_row,
    dense_backward,
    dense_forward,
    dense_forward_batch,
    dense_squared_norm,
    flatten_parent,
)
from asyncrl.kernels.jit import Floats, kernel
from asyncrl.kernels.layer import (
    CONV,
    DENSE,
    INPUT,
    LAYER,
    LSTM,
    Layer,
    RecordType,
    activate_backward,
    allocate_rollout,
    new_layer,
    new_record,
)
from asyncrl.kernels.linalg import add_span, clear_rows, new_matrix
from asyncrl.kernels.lstm import lstm_backward, lstm_forward
from asyncrl.kernels.observation import read_observation
from asyncrl.kernels.optimizer import ADAM, Rule, rest_row, step_matrix, step_row
from asyncrl.kernels.simd import LANES


class Network:
    """A compiled record. `read_observation` describes the other fields."""

    layers: list[Layer]  # the input first; parents come before their children
    is_new: bool
    mean: Floats
    scale: Floats
    limit: float


_CONSTANTS = types.Array(types.float32, 2, "A", readonly=True)
_NETWORK = RecordType(
    [
        ("layers", types.ListType(LAYER)),
        ("is_new", types.boolean),
        ("mean", _CONSTANTS),
        ("scale", _CONSTANTS),
        ("limit", types.float32),
    ]
)


@kernel
def new_network(shape: tuple[int, int, int]) -> Network:
    """A network with only its input layer, of `shape` (channels, height, width)."""
    network = new_record(_NETWORK)
    network.layers = List.empty_list(LAYER)
    network.layers.append(new_layer(INPUT, shape, shape[0]))
    return network


@kernel
def set_normalization(network: Network, mean: Floats, scale: Floats, limit: float) -> None:
    """Call this before the first `forward`, and otherwise only between rollouts."""
    network.is_new, network.mean, network.scale, network.limit = True, mean, scale, limit


@kernel
def add_layer(
    network: Network,
    kind: int,
    activation: int,
    parent: int,
    shape: tuple[int, int, int],
    geometry: tuple[tuple[int, int], tuple[int, int], tuple[int, int]],
    weights: Floats,
    offset: int,
    has_bias: bool,
    steps: int,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Append a layer, and return its `nodes`, `node_grads`, `inputs` and `cells`."""
    layer = new_layer(kind, shape, -(-shape[0] // LANES) * LANES)
    layer.activation, layer.parent = activation, parent
    layer.window, layer.stride, layer.padding = geometry
    layer.weights, layer.offset, layer.bias_input = weights, offset, 1.0 if has_bias else 0.0
    allocate_rollout(layer, steps)
    if kind == LSTM:
        layer.sum_grads = network.layers[parent].node_grads
    network.layers[parent].is_output = False
    network.layers.append(layer)
    return layer.nodes, layer.node_grads, layer.inputs, layer.cells


@kernel
def forward(network: Network, observation: NDArray[Any], seen: NDArray[Any], t: int) -> None:
    """Compute step t of a rollout. Step 0 starts afresh; later ones need the same weights."""
    layers = network.layers
    read_observation(
        layers[0], observation, seen, network.is_new, network.mean, network.scale, network.limit
    )
    network.is_new = False
    for i in range(1, len(layers)):
        layer = layers[i]
        if layer.kind == CONV:
            conv_forward(layer, layers[layer.parent], t)
        elif layer.kind == LSTM:
            lstm_forward(layer, layers[layer.parent], t)
        else:
            dense_forward(layer, layers[layer.parent], t)


@kernel
def forward_batch(network: Network, observations: NDArray[Any], seen: NDArray[Any]) -> None:
    """Like `forward` on each in turn, but a dense layer reads its weights once for them all."""
    layers, mean, scale = network.layers, network.mean, network.scale
    for t in range(len(observations)):
        read_observation(
            layers[0], observations[t], seen, network.is_new, mean, scale, network.limit
        )
        network.is_new = False
        for i in range(1, len(layers)):
            layer, parent = layers[i], layers[layers[i].parent]
            if layer.kind == CONV:
                conv_forward(layer, parent, t)
            elif parent.kind != DENSE:
                flatten_parent(layer, parent, t)
    for layer in layers:
        if layer.kind == DENSE:
            dense_forward_batch(layer, layers[layer.parent], len(observations))


@kernel
def backward(network: Network, steps: int) -> float:
    """Propagate the output layers' node_grads[:steps], and return the gradient's norm."""
    layers = network.layers
    for layer in layers:
        if not layer.is_output and layer.kind != INPUT:
            clear_rows(layer.node_grads, 0, layer.first_node[steps])
    squared_norm = 0.0
    for i in range(len(layers) - 1, 0, -1):
        layer = layers[i]
        activate_backward(layer, steps)
        if layer.kind == CONV:
            conv_backward(layer, layers[layer.parent], steps)
            squared_norm += conv_squared_norm(layer)
        elif layer.kind == LSTM:
            lstm_backward(layer, steps)
            squared_norm += dense_squared_norm(layer, steps)
        else:
            dense_backward(layer, layers[layer.parent], steps)
            squared_norm += dense_squared_norm(layer, steps)
    return np.sqrt(squared_norm)


@kernel
def step(
    network: Network, steps: int, rule: Rule, shared: Floats, squares: Floats, means: Floats
) -> None:
    """Apply the gradient from `backward` to the flat shared buffers, and copy the weights back."""
    for i in range(1, len(network.layers)):
        layer = network.layers[i]
        state = _part(shared, layer), _part(squares, layer), _part(means, layer)
        if layer.kind == CONV:
            step_matrix(rule, layer.weight_grads, *state, _copy_or_spare(layer, state[0]))
        else:
            _step_dense(layer, steps, rule, *state)


@kernel
def add_gradient(network: Network, steps: int, flat: Floats) -> None:
    """Add the gradient from `backward` to a buffer that is laid out like the weights."""
    used, factors = np.empty(steps, np.int64), np.empty(steps, np.float32)
    for i in range(1, len(network.layers)):
        layer = network.layers[i]
        total, inputs, grads = _part(flat, layer), layer.inputs, layer.sum_grads
        gradient = new_matrix(1, total.shape[1])
        for row in range(len(total)):
            if layer.kind == CONV:
                add_span(total, row, layer.weight_grads, row, 0)
            elif build_gradient_row(gradient, inputs, grads, row, used, factors):
                add_span(total, row, gradient, 0, 0)


@kernel
def observations_are_finite(network: Network, steps: int) -> bool:
    for layer in network.layers:
        if layer.kind != INPUT and layer.parent == 0:
            for value in layer.inputs[: layer.first_node[steps]].flat:
                if not np.isfinite(value):
                    return False
    return True


@kernel
def _part(flat: Floats, layer: Layer) -> Floats:
    return flat[layer.offset : layer.offset + layer.weights.size].reshape(layer.weights.shape)


@kernel
def _copy_or_spare(layer: Layer, shared: Floats) -> Floats:
    """Where a step repeats the weights. The same address twice would stop the vectoriser."""
    is_in_place = layer.weights.ctypes.data == shared.ctypes.data
    rows = len(shared) if layer.kind == CONV else 1
    return new_matrix(rows, shared.shape[1]) if is_in_place else layer.weights


@kernel
def _step_dense(
    layer: Layer, steps: int, rule: Rule, shared: Floats, squares: Floats, means: Floats
) -> None:
    inputs, grads, local = layer.inputs, layer.sum_grads, _copy_or_spare(layer, shared)
    gradient = new_matrix(1, local.shape[1])
    used, factors = np.empty(steps, np.int64), np.empty(steps, np.float32)
    always_moves = rule.kind == ADAM or rule.weight_decay != 0
    for row in range(len(shared)):
        local_row = min(row, len(local) - 1)
        if build_gradient_row(gradient, inputs, grads, row, used, factors) or always_moves:
            step_row(rule, gradient, 0, shared, squares, means, local, local_row, row)
        else:
            rest_row(rule, shared, squares, local, local_row, row)
