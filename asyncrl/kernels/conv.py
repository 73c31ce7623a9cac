"""Layers that slide a window over an image, and compute only the windows that changed.

A convolution is a matrix product over patches, which are ordered (row, column, channel). Those of
an observation are `kept`. Others are cut again from the parent's nodes, into `kept` [BLOCK, K].
"""

from asyncrl.kernels.jit import Floats, helper
from asyncrl.kernels.lanewise import Lanes, lanewise, where
from asyncrl.kernels.layer import Layer, assign_nodes
from asyncrl.kernels.linalg import (
    add_column_sums,
    add_product,
    clear_rows,
    fill_rows,
    transpose_strip,
)
from asyncrl.kernels.simd import LANES, add_to, first_lanes, load, multiply_add, splat, store

BLOCK = 24  # Nodes at a time, whose patches fit the first-level cache.
ON_NODES, ON_OBSERVATION = range(2)
MAXIMUM, AVERAGE = range(2)


def find_changed_windows(layer: Layer, row: int, stop: int) -> None:
    """Give new nodes to the windows that hold a changed input: down the rows, then along them."""
    parent, changed, columns, running = layer.parent, layer.changed, layer.scratch, layer.listed
    below, height, width = parent.changed, parent.height, parent.width
    (rows, across), stride, padding = layer.window, layer.stride, layer.padding
    is_first = layer.before[row] < 0  # Then even a window of nothing but padding is new.
    for out_y in range(layer.height):
        top = out_y * stride[0] - padding[0]
        for start in range(0, width, LANES):
            counts = splat(0)
            for y in range(max(top, 0), min(top + rows, height)):
                counts = multiply_add(splat(1), load(below, y, start), counts)
            store(columns, 0, start, counts)
        total = 0
        for x in range(width):
            total += columns[0, x] > 0
            running[x + 1] = total
        for out_x in range(changed.shape[1]):
            left = out_x * stride[1] - padding[1]
            low, high = min(max(left, 0), width), min(max(left + across, 0), width)
            changed[out_y, out_x] = is_first | (running[high] > running[low])
    assign_nodes(layer, row)


def conv_forward(layer: Layer, row: int, stop: int) -> None:
    nodes, weights, end = layer.nodes, layer.weights, layer.first_node[row + 1]
    is_kept = layer.mode == ON_OBSERVATION
    for low in range(layer.first_node[row], end, BLOCK):
        high, patches = min(low + BLOCK, end), layer.kept
        if is_kept:
            patches = patches[low:]
            _cut_pixels(layer, patches, low, high)
        else:
            _cut_nodes(layer, row, low, high)
        fill_rows(nodes, low, high, layer.bias, 0)
        add_product(nodes[low:high], patches, weights, len(weights), False, False, is_kept)


def conv_backward_to_weights(layer: Layer, start: int, stop: int) -> None:
    grads, first_node, is_kept = layer.node_grads, layer.first_node, layer.mode == ON_OBSERVATION
    for row in range(stop):
        for low in range(first_node[row], first_node[row + 1], BLOCK):
            high, patches = min(low + BLOCK, first_node[row + 1]), layer.kept
            if is_kept:
                patches = patches[low:]
            else:
                _cut_nodes(layer, row, low, high)
            add_product(layer.weight_grads, patches, grads[low:], high - low, True, False, is_kept)
            add_column_sums(layer.bias_grads, grads, low, high)


def conv_backward_to_parent(layer: Layer, start: int, stop: int) -> None:
    """Add each patch's gradient to the nodes that it was cut from."""
    parent, patches, turned, first_node = layer.parent, layer.kept, layer.turned, layer.first_node
    node_at, grads, depth, width = parent.node_at, parent.node_grads, parent.channels, parent.width
    for j in range(0, turned.shape[1], LANES):
        transpose_strip(turned, j, layer.weights, j, 0, layer.channels)
    for row in range(stop):
        for low in range(first_node[row], first_node[row + 1], BLOCK):
            count = min(BLOCK, first_node[row + 1] - low)
            clear_rows(patches, 0, count)
            add_product(
                patches[:count], layer.node_grads[low:], turned, layer.channels, False, False
            )
            for i in range(count):
                top, left, ys, xs = _window(layer, low + i)
                for y in range(*ys):
                    for x in range(*xs):
                        source = node_at[row, y * width + x]
                        column = ((y - top) * layer.window[1] + x - left) * depth
                        for j in range(0, depth, LANES):
                            values = first_lanes(load(patches, i, column + j), depth - j)
                            add_to(grads, source, j, values)


def pool_forward(layer: Layer, row: int, stop: int) -> None:
    node_at, below, width = layer.parent.node_at, layer.parent.nodes, layer.parent.width
    nodes, is_mean, share = layer.nodes, layer.mode == AVERAGE, splat(layer.number)
    for node in range(layer.first_node[row], layer.first_node[row + 1]):
        _, _, ys, xs = _window(layer, node)
        for j in range(0, nodes.shape[1], LANES):
            result = splat(0) if is_mean else load(below, node_at[row, ys[0] * width + xs[0]], j)
            for y in range(*ys):
                for x in range(*xs):
                    values = load(below, node_at[row, y * width + x], j)
                    result = (
                        multiply_add(share, values, result) if is_mean else _max(values, result)
                    )
            store(nodes, node, j, result)


def pool_backward(layer: Layer, start: int, stop: int) -> None:
    parent, nodes, is_mean, share = layer.parent, layer.nodes, layer.mode == AVERAGE, layer.number
    node_at, below, grads, width = parent.node_at, parent.nodes, parent.node_grads, parent.width
    for row in range(stop):
        for node in range(layer.first_node[row], layer.first_node[row + 1]):
            _, _, ys, xs = _window(layer, node)
            for j in range(0, nodes.shape[1], LANES):
                best, rest = load(nodes, node, j), load(layer.node_grads, node, j)
                given = multiply_add(splat(share), rest, splat(0))
                for y in range(*ys):
                    for x in range(*xs):
                        source = node_at[row, y * width + x]
                        if not is_mean:
                            given, rest = _give_to_first(load(below, source, j), best, rest)
                        add_to(grads, source, j, given)


@helper
def _window(layer: Layer, node: int) -> tuple[int, int, tuple[int, int], tuple[int, int]]:
    """A node's top and left in its parent, and the ranges of y and x that are no padding."""
    position = layer.position[node]
    top, left = layer.index[position, 0], layer.index[position, 1]
    ys = max(top, 0), min(top + layer.window[0], layer.parent.height)
    return top, left, ys, (max(left, 0), min(left + layer.window[1], layer.parent.width))


@helper
def _cut_pixels(layer: Layer, patches: Floats, start: int, stop: int) -> None:
    """Each row of a window is one run of the observation's memory."""
    image, width, depth = layer.parent.nodes, layer.parent.width, layer.parent.channels
    rows, columns = layer.window
    for i in range(stop - start):
        top, left, ys, (low, high) = _window(layer, start + i)
        if ys[1] - ys[0] < rows or high - low < columns:
            clear_rows(patches, i, i + 1)
        count = (high - low) * depth
        for y in range(*ys):
            column = ((y - top) * columns + low - left) * depth
            for j in range(0, count, LANES):  # Zeros run over into what is written next.
                values = first_lanes(load(image, y * width + low, j), count - j)
                store(patches, i, column + j, values)


@helper
def _cut_nodes(layer: Layer, row: int, start: int, stop: int) -> None:
    parent, patches, (rows, columns) = layer.parent, layer.kept, layer.window
    node_at, below, depth, width = parent.node_at[row], parent.nodes, parent.channels, parent.width
    for i in range(stop - start):
        top, left, ys, xs = _window(layer, start + i)
        if ys[1] - ys[0] < rows or xs[1] - xs[0] < columns:
            clear_rows(patches, i, i + 1)
        for j in range(below.shape[1] - LANES, -1, -LANES):  # A node's padding is overwritten.
            for y in range(*ys):
                column = ((y - top) * columns + xs[0] - left) * depth + j
                for p in range(y * width + xs[0], y * width + xs[1]):
                    store(patches, i, column, load(below, node_at[p], j))
                    column += depth


@lanewise
def _max(values: Lanes, best: Lanes) -> Lanes:
    return where(values.equals(values), where(values > best, values, best), values)  # Keeps NaN.


def _split(values: Lanes, best: Lanes, rest: Lanes) -> tuple[Lanes, Lanes]:
    """As in torch, the first of equal maxima gets all of the gradient."""
    return where(values.equals(best), rest, 0), where(values.equals(best), 0, rest)


_give_to_first = lanewise(_split, results=2)
