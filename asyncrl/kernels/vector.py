"""Layers that move a vector's numbers, normalise them, or look them up in a table."""

import numpy as np

from asyncrl.kernels.lanewise import lanewise
from asyncrl.kernels.layer import Layer
from asyncrl.kernels.linalg import clear_rows, dot_rows, fill_rows
from asyncrl.kernels.simd import LANES, add_to, first_lanes, load, store, sum_lanes

_standardized = lanewise(lambda x, mean, scale: (x - mean) * scale)
_norm_gradient = lanewise(lambda g, y, mean, overlap, scale: (g - mean - y * overlap) * scale)


def mix_forward(layer: Layer, start: int, stop: int) -> None:
    """For each (target, source) in `index`, add `number` times that source to that target.

    This slices, repeats and sums. With `mode` 1 it adds to a copy of `second`, and so joins.
    """
    nodes, inputs, index, factor = layer.nodes, layer.parent.nodes, layer.index, layer.number
    clear_rows(nodes, start, stop)
    for row in range(start, stop):
        if layer.mode:
            fill_rows(nodes, row, row + 1, layer.second.nodes, row)
        out, values = nodes[row], inputs[layer.parent.node_at[row, 0]]
        for i in range(len(index)):
            out[np.uint32(index[i, 0])] += np.float32(factor) * values[np.uint32(index[i, 1])]


def mix_backward(layer: Layer, start: int, stop: int) -> None:
    grads, parent, index, factor = layer.node_grads, layer.parent, layer.index, layer.number
    if layer.mode and len(layer.second.node_grads):
        for j in range(0, stop * grads.shape[1], LANES):
            add_to(layer.second.node_grads, 0, j, load(grads, 0, j))
    for row in range(stop if len(parent.node_grads) else 0):
        out, values = parent.node_grads[parent.node_at[row, 0]], grads[row]
        for i in range(len(index)):
            out[np.uint32(index[i, 1])] += np.float32(factor) * values[np.uint32(index[i, 0])]


def layer_norm_forward(layer: Layer, start: int, stop: int) -> None:
    """Without a weight or a bias. `number` is epsilon, and each row's scale is `kept`."""
    inputs, nodes, size = layer.parent.nodes, layer.nodes, layer.channels
    for row in range(start, stop):
        total = 0.0
        for j in range(0, size, LANES):
            total += sum_lanes(load(inputs, row, j))
        for j in range(0, size, LANES):
            centred = _standardized(load(inputs, row, j), total / size, 1)
            store(nodes, row, j, first_lanes(centred, size - j))
        scale = 1 / np.sqrt(dot_rows(nodes, row, nodes, row) / size + layer.number)
        layer.kept[row, 0] = scale
        for j in range(0, size, LANES):
            store(nodes, row, j, _standardized(load(nodes, row, j), 0, scale))


def layer_norm_backward(layer: Layer, start: int, stop: int) -> None:
    nodes, grads, out, size = layer.nodes, layer.node_grads, layer.parent.node_grads, layer.channels
    for row in range(stop):
        total, overlap, scale = 0.0, dot_rows(grads, row, nodes, row) / size, layer.kept[row, 0]
        for j in range(0, size, LANES):
            total += sum_lanes(load(grads, row, j))
        for j in range(0, size, LANES):
            g, y = load(grads, row, j), load(nodes, row, j)
            grad = _norm_gradient(g, y, total / size, overlap, scale)
            add_to(out, row, j, first_lanes(grad, size - j))


def embedding_forward(layer: Layer, start: int, stop: int) -> None:
    """`second` is the table, whose shape is `window`. An index outside it sets `listed[0]`."""
    indices, nodes, table, (count, size) = (
        layer.parent.nodes,
        layer.nodes,
        layer.second.nodes,
        layer.window,
    )
    for row in range(start, stop):
        for i in range(layer.parent.channels):
            if 0 <= indices[row, i] < count:
                first = np.int64(indices[row, i]) * size
                for j in range(size):
                    nodes[row, i * size + j] = table[0, first + j]
            else:
                layer.listed[0] = 1


def embedding_backward(layer: Layer, start: int, stop: int) -> None:
    """The entry whose index is `mode` is padding, and stays as it is."""
    indices, grads, (count, size) = layer.parent.nodes, layer.node_grads, layer.window
    table = layer.second.node_grads
    for row in range(stop):
        for i in range(layer.parent.channels):
            if 0 <= indices[row, i] < count and indices[row, i] != layer.mode:
                first = np.int64(indices[row, i]) * size
                for j in range(size):
                    table[0, first + j] += grads[row, i * size + j]
