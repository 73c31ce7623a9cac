"""Convolution as a matrix product over the patches that changed.

A patch is ordered (row, column, channel), so each of its rows is one run of memory.
"""

import numpy as np

from asyncrl.kernels.jit import Floats, kernel
from asyncrl.kernels.layer import INPUT, Layer, activate
from asyncrl.kernels.linalg import (
    add_product,
    add_span,
    clear_rows,
    copy_span,
    dot_rows,
    new_matrix,
)
from asyncrl.kernels.simd import LANES, load, multiply_add, splat, store

_BLOCK = 24  # Nodes per block, whose patches fit the first-level cache.


@kernel
def conv_forward(layer: Layer, parent: Layer, t: int) -> None:
    if t == 0:
        layer.changed[:] = 1
    else:
        _spread_changes(layer, parent)
    _assign_nodes(layer, t)
    start, stop = layer.first_node[t], layer.first_node[t + 1]
    clear_rows(layer.nodes, start, stop)
    for low in range(start, stop, _BLOCK):
        high = min(low + _BLOCK, stop)
        _gather_patches(layer, parent, low, high)
        add_product(layer.nodes[low:high], layer.inputs[low:high], layer.weights)
    activate(layer, t)


@kernel
def conv_backward(layer: Layer, parent: Layer, steps: int) -> None:
    """Fill `weight_grads`, and add to the parent's `node_grads`."""
    count = layer.first_node[steps]
    clear_rows(layer.weight_grads, 0, len(layer.weight_grads))
    for start in range(0, count, _BLOCK):
        stop = min(start + _BLOCK, count)
        add_product(layer.weight_grads, layer.inputs[start:stop].T, layer.node_grads[start:stop])
    if parent.kind == INPUT:
        return
    transposed = _transpose(layer.weights[:-1])
    patch_grads = new_matrix(_BLOCK, transposed.shape[1])
    for start in range(0, count, _BLOCK):
        stop = min(start + _BLOCK, count)
        clear_rows(patch_grads, 0, _BLOCK)
        add_product(patch_grads, layer.node_grads[start:stop], transposed)
        _scatter_patches(layer, parent, patch_grads, start, stop)


@kernel
def conv_squared_norm(layer: Layer) -> float:
    grads, total = layer.weight_grads, 0.0
    for row in range(len(grads)):
        total += dot_rows(grads, row, grads, row)
    return total


@kernel
def _spread_changes(layer: Layer, parent: Layer) -> None:
    """Mark the outputs whose window holds a changed input: down the rows, then along them."""
    below = parent.changed.reshape((parent.height, parent.width))
    changed = layer.changed.reshape((layer.height, layer.width))
    width = parent.width
    columns, running = new_matrix(1, width + LANES), np.zeros(width + 1, np.int64)
    for out_y in range(layer.height):
        top = out_y * layer.stride[0] - layer.padding[0]
        rows = range(max(top, 0), min(top + layer.window[0], parent.height))
        for start in range(0, width, LANES):
            counts = splat(0)
            for y in rows:
                counts = multiply_add(splat(1), load(below, y, start), counts)
            store(columns, 0, start, counts)
        for x in range(width):
            running[x + 1] = running[x] + (columns[0, x] > 0)
        for out_x in range(layer.width):
            left = out_x * layer.stride[1] - layer.padding[1]
            low, high = min(max(left, 0), width), min(max(left + layer.window[1], 0), width)
            changed[out_y, out_x] = running[high] > running[low]


@kernel
def _assign_nodes(layer: Layer, t: int) -> None:
    changed, node_at, origin = layer.changed, layer.node_at, layer.origin
    node = layer.first_node[t]
    for position in range(len(changed)):
        if changed[position]:
            node_at[t, position] = node
            origin[node, 0], origin[node, 1] = t, position
            node += 1
        else:
            node_at[t, position] = node_at[t - 1, position]
    layer.first_node[t + 1] = node


@kernel
def _gather_patches(layer: Layer, parent: Layer, start: int, stop: int) -> None:
    """Copy the window of each node from start to stop into `inputs`."""
    patches, origin, image = layer.inputs, layer.origin, parent.current.reshape((1, -1))
    height, width, depth = parent.height, parent.width, parent.current.shape[1]
    (rows, columns), stride, padding = layer.window, layer.stride, layer.padding
    for node in range(start, stop):
        out_y, out_x = divmod(origin[node, 1], layer.width)
        top, left = out_y * stride[0] - padding[0], out_x * stride[1] - padding[1]
        if top < 0 or left < 0 or top + rows > height or left + columns > width:
            patches[node] = 0
        x = max(left, 0)
        count = max(min(left + columns, width) - x, 0) * depth
        for y in range(max(top, 0), min(top + rows, height)):
            column = ((y - top) * columns + x - left) * depth
            copy_span(patches, node, column, image, (y * width + x) * depth, count)
        patches[node, -1] = layer.bias_input


@kernel
def _scatter_patches(
    layer: Layer, parent: Layer, patch_grads: Floats, start: int, stop: int
) -> None:
    """Add patch_grads [stop - start, K] to the parent nodes that the patches were cut from."""
    origin, node_at, grads = layer.origin, parent.node_at, parent.node_grads
    height, width, depth = parent.height, parent.width, grads.shape[1]
    (rows, columns), stride, padding = layer.window, layer.stride, layer.padding
    for node in range(start, stop):
        t = origin[node, 0]
        out_y, out_x = divmod(origin[node, 1], layer.width)
        top, left = out_y * stride[0] - padding[0], out_x * stride[1] - padding[1]
        for y in range(max(top, 0), min(top + rows, height)):
            for x in range(max(left, 0), min(left + columns, width)):
                column = ((y - top) * columns + x - left) * depth
                add_span(grads, node_at[t, y * width + x], patch_grads, node - start, column)


@kernel
def _transpose(matrix: Floats) -> Floats:
    transposed = new_matrix(matrix.shape[1], matrix.shape[0])
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            transposed[j, i] = matrix[i, j]
    return transposed
