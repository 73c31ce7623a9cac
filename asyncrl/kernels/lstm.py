"""An LSTM, whose parent is the dense layer that weighs its input.

This layer holds the recurrent weights. Both layers add to the same sums, in torch's gate
order (input, forget, candidate, output), and so they share one table of gradients.
"""

import math

import numpy as np

from asyncrl.kernels.jit import inlined_kernel, kernel
from asyncrl.kernels.layer import Layer, activate
from asyncrl.kernels.linalg import add_rows, add_span, clear_rows, dot_rows


@kernel
def lstm_forward(layer: Layer, parent: Layer, t: int) -> None:
    """Step t. The caller puts the first state into inputs[0] and cells[0]."""
    inputs, nodes, sums, size = layer.inputs, layer.nodes, layer.sums, layer.channels
    gates, cells = layer.gates, layer.cells
    if t > 0:
        for j in range(size):
            inputs[t, j] = nodes[t - 1, j]
    inputs[t, size] = layer.bias_input
    clear_rows(sums, 0, 1)
    add_span(sums, 0, parent.nodes, t, 0)
    add_rows(sums, layer.weights, np.arange(size + 1), inputs[t], size + 1)

    clear_rows(nodes, t, t + 1)
    for j in range(size):
        i, f, g, o = j, size + j, 2 * size + j, 3 * size + j
        gates[t, i], gates[t, f] = _sigmoid(sums[0, i]), _sigmoid(sums[0, f])
        gates[t, g], gates[t, o] = math.tanh(sums[0, g]), _sigmoid(sums[0, o])
        cells[t + 1, j] = gates[t, f] * cells[t, j] + gates[t, i] * gates[t, g]
        nodes[t, j] = gates[t, o] * math.tanh(cells[t + 1, j])
    layer.node_at[t, 0], layer.first_node[t + 1] = t, t + 1
    layer.origin[t, 0], layer.origin[t, 1] = t, 0
    activate(layer, t)


@kernel
def lstm_backward(layer: Layer, steps: int) -> None:
    """Back through time, from node_grads [T, H] to sum_grads [T, 4 H]."""
    gates, cells, grads, size = layer.gates, layer.cells, layer.sum_grads, layer.channels
    weights, node_grads = layer.weights, layer.node_grads
    cell_grads = np.zeros(size, np.float32)
    for t in range(steps - 1, -1, -1):
        for j in range(size):
            i, f, g, o = j, size + j, 2 * size + j, 3 * size + j
            hidden_grad = node_grads[t, j]
            if t + 1 < steps:
                hidden_grad += dot_rows(weights, j, grads, t + 1)
            squashed = math.tanh(cells[t + 1, j])
            cell_grad = cell_grads[j] + hidden_grad * gates[t, o] * (1 - squashed * squashed)
            grads[t, i] = cell_grad * gates[t, g] * gates[t, i] * (1 - gates[t, i])
            grads[t, f] = cell_grad * cells[t, j] * gates[t, f] * (1 - gates[t, f])
            grads[t, g] = cell_grad * gates[t, i] * (1 - gates[t, g] * gates[t, g])
            grads[t, o] = hidden_grad * squashed * gates[t, o] * (1 - gates[t, o])
            cell_grads[j] = cell_grad * gates[t, f]


@inlined_kernel
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))
