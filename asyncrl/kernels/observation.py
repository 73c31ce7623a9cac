"""An image on its way in: find what changed, normalise it, and put its channels last.

`nodes` [P + 1, channels] is the latest image, without padding. For each number of an observation,
`index` has its position and channel, and `weights` its mean, scale, lowest and highest value.
`weights` may have one row for all. `listed[0]` is 1 if it changed, so all must be read again.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import helper
from asyncrl.kernels.layer import Layer
from asyncrl.kernels.simd import LINE, first_bits, lowest_bit, unequal


def read_bytes(layer: Layer, row: int, stop: int) -> None:
    _read(layer, row, layer.raw, layer.seen)


def read_floats(layer: Layer, row: int, stop: int) -> None:
    _read(layer, row, layer.kept, layer.scratch)


@helper
def _read(layer: Layer, row: int, observations: NDArray[Any], seen: NDArray[Any]) -> None:
    """`observations` has the record's rows, and `seen` the one that `nodes` was made from."""
    image, changed, index, constants = layer.nodes, layer.changed, layer.index, layer.weights
    before, size, is_stale = layer.before[row], len(index), layer.listed[0]
    layer.listed[0] = 0
    for p in range(changed.size):
        changed[0, p] = before < 0
    count = LINE // seen.itemsize
    for start in range(0, size, count):
        valid = first_bits(min(size - start, count))
        pending = valid if is_stale else valid & unequal(observations, row, start, seen, 0)
        while pending:
            i = np.uint64(start + lowest_bit(pending))
            pending &= pending - 1
            seen[0, i], k = observations[row, i], min(i, np.uint64(len(constants) - 1))
            value = (np.float32(seen[0, i]) - constants[k, 0]) * constants[k, 1]
            low, high, position = constants[k, 2], constants[k, 3], np.uint64(index[i, 0])
            value = low if value < low else value
            image[position, np.uint64(index[i, 1])] = high if value > high else value
            changed[0, position] |= before == row - 1
        if 0 <= before < row - 1:
            pending = valid & unequal(observations, row, start, observations, before)
            while pending:
                changed[0, index[start + lowest_bit(pending), 0]] = 1
                pending &= pending - 1
