"""The fully connected layer. It has one position, so step t makes node t.

It holds most of the weights, so its cost is memory traffic. Weights are stored one row
per input, and a row is read only if its input matters. The weight gradient, inputs.T @
node_grads, is never stored: the optimizer builds each row as it needs it.
"""

import numpy as np

from asyncrl.kernels.jit import Floats, Ints, inlined_kernel, kernel
from asyncrl.kernels.layer import DENSE, INPUT, RELU, Layer, activate
from asyncrl.kernels.linalg import (
    add_product,
    add_rows,
    add_span,
    clear_rows,
    dot_rows,
    new_matrix,
)

_BLOCK_FLOATS = 8192  # Of weights at a time, which then stay in the first-level cache.


@kernel
def dense_forward(layer: Layer, parent: Layer, t: int) -> None:
    """Sum the rows of non-zero inputs or, if few inputs changed, correct the last sum."""
    flatten_parent(layer, parent, t)
    now, before = layer.inputs[t], layer.inputs[max(t - 1, 0)]
    non_zero, changed = 0, 0
    for i in range(len(now)):
        non_zero += now[i] != 0
        changed += now[i] != before[i]
    afresh = t == 0 or changed >= non_zero
    if afresh:
        clear_rows(layer.sums, 0, 1)
    rows, factors, count = np.empty(len(now), np.int64), np.empty(len(now), np.float32), 0
    for i in range(len(now)):
        factor = now[i] if afresh else now[i] - before[i]
        rows[count], factors[count] = i, factor
        count += factor != 0
    add_rows(layer.sums, layer.weights, rows, factors, count)

    clear_rows(layer.nodes, t, t + 1)
    add_span(layer.nodes, t, layer.sums, 0, 0)
    _finish_step(layer, t)


@kernel
def dense_forward_batch(layer: Layer, parent: Layer, steps: int) -> None:
    """All steps as one product. Unless the parent is dense, `inputs` is filled already."""
    inputs, weights = layer.inputs, layer.weights
    if parent.kind == DENSE:
        for t in range(steps):
            row, values = inputs[t], parent.nodes[t]
            for i in range(parent.channels):
                row[i] = values[i]
            row[-1] = layer.bias_input
    clear_rows(layer.nodes, 0, steps)
    block = max(_BLOCK_FLOATS // weights.shape[1], 16)
    for start in range(0, len(weights), block):
        stop = start + block
        add_product(layer.nodes[:steps], inputs[:steps, start:stop], weights[start:stop])
    for t in range(steps):
        _finish_step(layer, t)


@kernel
def dense_backward(layer: Layer, parent: Layer, steps: int) -> None:
    """Add to the parent's `node_grads`, once per node, for all the steps that it served."""
    if parent.kind == INPUT:
        return
    weights, grads = layer.weights, layer.node_grads
    node_at, nodes, parent_grads = parent.node_at, parent.nodes, parent.node_grads
    positions, gated = node_at.shape[1], parent.activation == RELU
    served = new_matrix(1, weights.shape[1])
    clear_rows(served, 0, 1)
    active = np.empty(parent.channels, np.int64)
    for position in range(positions):
        for t in range(steps):
            add_span(served, 0, grads, t, 0)
            node = node_at[t, position]
            if t + 1 < steps and node_at[t + 1, position] == node:
                continue
            count = 0
            for c in range(len(active)):
                active[count] = c
                count += (not gated) | (nodes[node, c] != 0)
            for i in range(count):
                row = active[i] * positions + position
                parent_grads[node, active[i]] += dot_rows(weights, row, served, 0)
            clear_rows(served, 0, 1)


@kernel
def dense_squared_norm(layer: Layer, steps: int) -> float:
    """|X.T @ G|^2 for inputs X [T, K] and sum_grads G [T, C].

    It equals the sum of (X @ X.T) * (G @ G.T), which is far cheaper while T < C.
    """
    inputs, grads, total = layer.inputs, layer.sum_grads, 0.0
    if steps < grads.shape[1]:
        for t in range(steps):
            for s in range(t + 1):
                overlap = np.float32(0)
                for i in range(inputs.shape[1]):
                    overlap += inputs[t, i] * inputs[s, i]
                total += (1 if s == t else 2) * float(overlap) * dot_rows(grads, t, grads, s)
        return 0.0 if -np.inf < total < 0 else total  # Rounding can dip below zero.
    row = new_matrix(1, grads.shape[1])
    used, factors = np.empty(steps, np.int64), np.empty(steps, np.float32)
    for i in range(inputs.shape[1]):
        build_gradient_row(row, inputs, grads, i, used, factors)
        total += dot_rows(row, 0, row, 0)
    return total


@inlined_kernel
def build_gradient_row(
    row: Floats, inputs: Floats, grads: Floats, i: int, used: Ints, factors: Floats
) -> bool:
    """row [1, C] = inputs[:T, i] @ grads[:T], with scratch `used` and `factors` of length T.

    Returns whether input i was ever non-zero.
    """
    count = 0
    for t in range(len(used)):
        used[count], factors[count] = t, inputs[t, i]
        count += inputs[t, i] != 0
    clear_rows(row, 0, 1)
    add_rows(row, grads, used, factors, count)
    return count > 0


@kernel
def flatten_parent(layer: Layer, parent: Layer, t: int) -> None:
    """Write the parent's output to inputs[t], channel by channel as torch flattens it."""
    inputs, current, changed = layer.inputs, parent.current, parent.changed
    positions = len(current)
    if t > 0:
        now, before = inputs[t], inputs[t - 1]
        for i in range(len(now)):
            now[i] = before[i]
    for position in range(positions):
        if t == 0 or changed[position]:
            for c in range(parent.channels):
                inputs[t, c * positions + position] = current[position, c]
    inputs[t, -1] = layer.bias_input


@kernel
def _finish_step(layer: Layer, t: int) -> None:
    layer.node_at[t, 0], layer.first_node[t + 1] = t, t + 1
    layer.origin[t, 0], layer.origin[t, 1] = t, 0
    activate(layer, t)
