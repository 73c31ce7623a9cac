"""The kernels that Python calls, once a step or once an update.

A *program* [N, 2] lists passes, and the layer for each, by their addresses. So a model compiles
only the passes that it has. *Spans* [N, 2] are starts and stops in the flat buffers.
"""

import numpy as np

from asyncrl.kernels.jit import Floats, Ints, kernel
from asyncrl.kernels.layer import Layer, run_pass
from asyncrl.kernels.linalg import clear_rows, dot_rows
from asyncrl.kernels.optimizer import Rule, step_row
from asyncrl.kernels.simd import LANES, PANEL, matrix_at, new_panel

_PIECE = PANEL * LANES


@kernel
def forward(program: Ints, images: int, before: Ints, start: int, stop: int) -> None:
    """The first passes, for `images`, take a row at a time.

    Each is compared with the one a batch earlier, which is likely its env's, or else the last.
    """
    stride = stop - start
    for row in range(start, stop if images else start):
        before[row] = row - stride if row >= stride else row - 1
        for i in range(images):
            run_pass(program[i, 0], program[i, 1], row, row + 1)
    for i in range(images, len(program)):
        run_pass(program[i, 0], program[i, 1], start, stop)


@kernel
def backward(program: Ints, rows: int, spans: Ints, gradient: Floats) -> float:
    """Fill these spans of the flat gradient, and return their squared norm."""
    for i in range(len(spans)):
        clear_rows(matrix_at(gradient, spans[i, 0], 1, spans[i, 1] - spans[i, 0]), 0, 1)
    for i in range(len(program)):
        run_pass(program[i, 0], program[i, 1], 0, rows)
    total = 0.0
    for i in range(len(spans)):
        for start in range(spans[i, 0], spans[i, 1], _PIECE):
            piece = matrix_at(gradient, start, 1, min(_PIECE, spans[i, 1] - start))
            total += np.float64(dot_rows(piece, 0, piece, 0))
    return total


def clear_gradients(layer: Layer, start: int, stop: int) -> None:
    clear_rows(layer.node_grads, 0, layer.first_node[stop])


@kernel
def step(
    rule: Rule,
    spans: Ints,
    gradient: Floats,
    shared: Floats,
    squares: Floats,
    means: Floats,
    local: Floats,
) -> None:
    """Step these spans of the shared weights, and copy them back."""
    # The same address twice would stop the vectoriser.
    spare, is_in_place = new_panel(), local.ctypes.data == shared.ctypes.data
    for i in range(len(spans)):
        for start in range(spans[i, 0], spans[i, 1], _PIECE):
            size = min(_PIECE, spans[i, 1] - start)
            copy = matrix_at(spare, 0, 1, size) if is_in_place else matrix_at(local, start, 1, size)
            grads, weights = matrix_at(gradient, start, 1, size), matrix_at(shared, start, 1, size)
            averages = matrix_at(squares, start, 1, size), matrix_at(means, start, 1, size)
            step_row(rule, grads, 0, weights, averages[0], averages[1], copy, 0, 0)
