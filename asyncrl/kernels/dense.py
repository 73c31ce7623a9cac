"""The fully connected layer, and the one that flattens an image for it.

A large one's cost is memory traffic. Weights are stored one row per input, and for a single step
a row is read only if its input matters. For a short record, its gradient, inputs.T @ node_grads,
is never stored: the optimizer builds each row as it needs it.

`scratch` [3, max(K, C)] has rows for factors, for a gradient and for spare weights, and `listed`
has the rows that the factors weigh.
"""

import numpy as np

from asyncrl.kernels.jit import Floats, helper, kernel
from asyncrl.kernels.layer import Layer, layer_at
from asyncrl.kernels.linalg import (
    add_column_sums,
    add_product,
    add_row,
    add_rows,
    clear_rows,
    dot_rows,
    fill_rows,
    prefetch_row,
)
from asyncrl.kernels.optimizer import ADAM, Rule, rest_row, step_row
from asyncrl.kernels.simd import matrix_at

ON_VECTOR, ON_IMAGE, ON_RECTIFIED_IMAGE = range(3)
_LONGEST_CHAIN = 64  # Of sums that each correct the last, and so collect its rounding.


def dense_forward(layer: Layer, start: int, stop: int) -> None:
    """One product. For a few rows, the weights of non-zero inputs or, if fewer, changed ones."""
    inputs, nodes, weights = layer.parent.nodes, layer.nodes, layer.weights
    fill_rows(nodes, start, stop, layer.bias, 0)
    if stop - start > 3:
        add_product(nodes[start:stop], inputs[start:stop], weights, len(weights), False, False)
        return
    rows, factors = layer.listed, layer.scratch
    for t in range(start, stop):
        before, corrects = layer.before[t], False
        if layer.mode != ON_VECTOR and before // _LONGEST_CHAIN == t // _LONGEST_CHAIN:
            saved, now, earlier = 0, inputs[t], inputs[before]
            for i in range(len(weights)):
                saved += int(now[i] != 0) - int(now[i] != earlier[i])
            corrects = saved > 0
        if corrects:
            fill_rows(nodes, t, t + 1, nodes, before)
        count = np.uint64(0)
        for i in range(len(weights)):
            factor = inputs[t, i] - inputs[before, i] if corrects else inputs[t, i]
            rows[count], factors[0, count] = i, factor
            count += np.uint64(factor != 0)
        add_rows(nodes, t, weights, rows, factors, int(count))


def dense_backward(layer: Layer, start: int, stop: int) -> None:
    parent, grads = layer.parent, layer.node_grads
    add_column_sums(layer.bias_grads, grads, 0, stop)
    add_product(layer.weight_grads, parent.nodes, grads, stop, True, False)
    if layer.mode == ON_VECTOR:
        add_product(parent.node_grads[:stop], grads, layer.weights, layer.channels, False, True)


def dense_backward_to_image(layer: Layer, start: int, stop: int) -> None:
    """Add to the image's `node_grads`, once per node, for all the rows that it served."""
    image, weights, grads, served = layer.parent.parent, layer.weights, layer.node_grads, layer.kept
    node_at, nodes, image_grads = image.node_at, image.nodes, image.node_grads
    positions, active, gated = node_at.shape[1], layer.listed, layer.mode == ON_RECTIFIED_IMAGE
    for position in range(positions):
        clear_rows(served, 0, stop)
        for t in range(stop - 1, -1, -1):
            add_row(served, t, grads, t)
            node = node_at[t, position]
            if node < image.first_node[t]:
                add_row(served, layer.before[t], served, t)
                continue
            count = 0
            for c in range(image.channels):
                active[count] = c
                count += (not gated) | (nodes[node, c] != 0)
            for i in range(count):
                row = active[i] * positions + position
                image_grads[node, active[i]] += dot_rows(weights, row, served, t)


def flatten_forward(layer: Layer, start: int, stop: int) -> None:
    """Channel by channel, as torch flattens."""
    image, nodes = layer.parent, layer.nodes
    node_at, values, channels = image.node_at, image.nodes, image.channels
    positions = node_at.shape[1]
    for t in range(start, stop):
        fill_rows(nodes, t, t + 1, nodes, max(layer.before[t], 0))
        for node in range(image.first_node[t], image.first_node[t + 1]):
            position = image.position[node]
            for c in range(channels):
                nodes[t, np.uint64(c * positions + position)] = values[node, c]


def flatten_backward(layer: Layer, start: int, stop: int) -> None:
    image, grads = layer.parent, layer.node_grads
    node_at, image_grads, channels = image.node_at, image.node_grads, image.channels
    positions = node_at.shape[1]
    for t in range(stop):
        for position in range(positions):
            node = node_at[t, position]
            for c in range(channels):
                image_grads[node, c] += grads[t, np.uint64(c * positions + position)]


@kernel
def unstored_squared_norm(address: int, rows: int) -> float:
    """|X.T @ G|^2 for inputs X and gradients G is the sum of (X @ X.T) * (G @ G.T)."""
    layer, total = layer_at(address), 0.0
    inputs, grads = layer.parent.nodes, layer.node_grads
    for t in range(rows):
        for s in range(t + 1):
            overlap = np.float64(dot_rows(inputs, t, inputs, s))
            total += (1 if s == t else 2) * overlap * dot_rows(grads, t, grads, s)
    return 0.0 if -np.inf < total < 0 else total  # Rounding can dip below zero.


@kernel
def step_unstored(
    address: int, rows: int, offset: int, rule: Rule, shared: Floats, squares: Floats, means: Floats
) -> None:
    """Step the weights that start at `offset` in the flat buffers, and copy them back."""
    layer = layer_at(address)
    local, scratch, (count, width) = layer.weights, layer.scratch, layer.weights.shape
    shared, means = matrix_at(shared, offset, count, width), matrix_at(means, offset, count, width)
    squares = matrix_at(squares, offset, count, width)
    gradient = matrix_at(scratch, scratch.shape[1], 1, width)
    if local.ctypes.data == shared.ctypes.data:  # One address twice would stop the vectoriser.
        local = matrix_at(scratch, 2 * scratch.shape[1], 1, width)
    always_moves = rule.kind == ADAM or rule.weight_decay != 0
    for row in range(count):
        local_row = min(row, len(local) - 1)
        prefetch_row(shared, row + 2)  # Memory would be idle while the gradient is built.
        prefetch_row(squares, row + 2)
        prefetch_row(local, local_row + 2)
        clear_rows(gradient, 0, 1)
        if _add_gradient_row(gradient, 0, layer, row, rows) or always_moves:
            step_row(rule, gradient, 0, shared, squares, means, local, local_row, row)
        else:
            rest_row(rule, shared, squares, local, local_row, row)


@kernel
def add_unstored(address: int, rows: int, offset: int, flat: Floats) -> None:
    layer = layer_at(address)
    total = matrix_at(flat, offset, len(layer.weights), layer.weights.shape[1])
    for row in range(len(total)):
        _add_gradient_row(total, row, layer, row, rows)


@helper
def _add_gradient_row(out: Floats, row: int, layer: Layer, i: int, rows: int) -> bool:
    """out[row] += inputs[:rows, i] @ node_grads[:rows]. Returns whether that input was ever on."""
    inputs, used, factors, count = layer.parent.nodes, layer.listed, layer.scratch, 0
    for t in range(rows):
        used[count], factors[0, count] = t, inputs[t, i]
        count += inputs[t, i] != 0
    add_rows(out, row, layer.node_grads, used, factors, count)
    return count > 0
