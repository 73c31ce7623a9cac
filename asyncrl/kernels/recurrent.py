"""The cells of an LSTM and of a GRU. They take one row at a time.

A cell's `parent` is the dense layer that weighs its input, and `second` is the one that weighs its
hidden state. That state is the cell's own `nodes`, one row late. Gates are in torch's order.
"""

from typing import Any

from asyncrl.kernels.jit import Floats, helper
from asyncrl.kernels.lanewise import Lanes, lanewise, sigmoid, tanh
from asyncrl.kernels.layer import Layer
from asyncrl.kernels.linalg import add_row, dot_rows
from asyncrl.kernels.simd import LANES, add_to, first_lanes, load, multiply_add, splat, store


def _lstm(i: Lanes, f: Lanes, g: Lanes, o: Lanes, cell: Lanes) -> tuple[Lanes, Lanes]:
    cell = sigmoid(f) * cell + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(cell), cell


def _lstm_gradients(
    i: Lanes, f: Lanes, g: Lanes, o: Lanes, before: Lanes, hidden_grad: Lanes, cell_grad: Lanes
) -> tuple[Lanes, ...]:
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    squashed = tanh(f * before + i * g)
    grad = cell_grad + hidden_grad * o * (1 - squashed * squashed)
    gates = grad * g * i * (1 - i), grad * before * f * (1 - f), grad * i * (1 - g * g)
    return *gates, hidden_grad * squashed * o * (1 - o), grad * f


def _gru(r: Lanes, z: Lanes, from_input: Lanes, from_state: Lanes, before: Lanes) -> Lanes:
    new = tanh(from_input + sigmoid(r) * from_state)
    return new + sigmoid(z) * (before - new)


def _gru_gradients(
    r: Lanes, z: Lanes, from_input: Lanes, from_state: Lanes, before: Lanes, grad: Lanes
) -> tuple[Lanes, ...]:
    r, z = sigmoid(r), sigmoid(z)
    new = tanh(from_input + r * from_state)
    inner = grad * (1 - z) * (1 - new * new)
    gates = inner * from_state * r * (1 - r), grad * (before - new) * z * (1 - z)
    return *gates, inner, inner * r, grad * z


_lstm_step, _lstm_step_back = lanewise(_lstm, results=2), lanewise(_lstm_gradients, results=5)
_gru_step, _gru_step_back = lanewise(_gru), lanewise(_gru_gradients, results=5)


def lstm_forward(layer: Layer, t: int, stop: int) -> None:
    """`kept` [T + 1, C] is the cell state before each row."""
    size, cells = layer.channels, layer.kept
    for j in range(0, size, LANES):
        i, f = _sum(layer, t, j), _sum(layer, t, size + j)
        g, o = _sum(layer, t, 2 * size + j), _sum(layer, t, 3 * size + j)
        hidden, cell = _lstm_step(i, f, g, o, load(cells, t, j))
        store(layer.nodes, t, j, first_lanes(hidden, size - j))
        store(cells, t + 1, j, first_lanes(cell, size - j))


def lstm_backward(layer: Layer, start: int, stop: int) -> None:
    size, cell_grads, grads = layer.channels, layer.scratch, layer.second.node_grads
    for t in range(stop - 1, -1, -1):
        for j in range(0, size, LANES):
            i, f = _sum(layer, t, j), _sum(layer, t, size + j)
            g, o = _sum(layer, t, 2 * size + j), _sum(layer, t, 3 * size + j)
            later = load(cell_grads, 0, j) if t + 1 < stop else splat(0)
            own = load(layer.node_grads, t, j)
            results = _lstm_step_back(i, f, g, o, load(layer.kept, t, j), own, later)
            for gate in range(4):
                add_to(grads, t, gate * size + j, first_lanes(results[gate], size - j))
            store(cell_grads, 0, j, results[4])
        add_row(layer.parent.node_grads, t, grads, t)
        _pass_back(layer, t, grads)


def gru_forward(layer: Layer, t: int, stop: int) -> None:
    size, inputs, states = layer.channels, layer.parent.nodes, layer.second.nodes
    for j in range(0, size, LANES):
        r, z, n = _sum(layer, t, j), _sum(layer, t, size + j), 2 * size + j
        before = load(layer.second.parent.nodes, t, j)
        hidden = _gru_step(r, z, load(inputs, t, n), load(states, t, n), before)
        store(layer.nodes, t, j, first_lanes(hidden, size - j))


def gru_backward(layer: Layer, start: int, stop: int) -> None:
    size, inputs, states = layer.channels, layer.parent.nodes, layer.second.nodes
    input_grads, state_grads = layer.parent.node_grads, layer.second.node_grads
    for t in range(stop - 1, -1, -1):
        for j in range(0, size, LANES):
            r, z, n = _sum(layer, t, j), _sum(layer, t, size + j), 2 * size + j
            before, own = load(layer.second.parent.nodes, t, j), load(layer.node_grads, t, j)
            results = _gru_step_back(r, z, load(inputs, t, n), load(states, t, n), before, own)
            for gate in range(3):
                column, other = gate * size + j, results[3 if gate == 2 else gate]
                add_to(input_grads, t, column, first_lanes(results[gate], size - j))
                add_to(state_grads, t, column, first_lanes(other, size - j))
            if t:
                add_to(layer.node_grads, t - 1, j, first_lanes(results[4], size - j))
        _pass_back(layer, t, state_grads)


@helper
def _sum(layer: Layer, t: int, column: int) -> Any:
    first, second = load(layer.parent.nodes, t, column), load(layer.second.nodes, t, column)
    return multiply_add(splat(1), first, second)


@helper
def _pass_back(layer: Layer, t: int, grads: Floats) -> None:
    """Through the recurrent weights, to the hidden state of the row before."""
    weights, out = layer.second.weights, layer.node_grads
    for j in range(layer.channels if t else 0):
        out[t - 1, j] += dot_rows(weights, j, grads, t)
