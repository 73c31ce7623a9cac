"""The few matrix operations that every layer is made of.

Rows that are read as vectors must be a multiple of LANES wide.
"""

import numpy as np

from asyncrl.kernels.jit import Floats, Ints, inlined_kernel, kernel
from asyncrl.kernels.simd import LANES, load, multiply_add, splat, store, sum_lanes


@kernel
def add_product(out: Floats, a: Floats, b: Floats) -> None:
    """out [M, N] += a [M, K] @ b [K, N].

    Six rows of sums fill AVX2's registers. The last tile repeats its final row,
    which stores the same result twice and needs no remainder loop.
    """
    last = len(a) - 1
    for r0 in range(0, len(a), 6):
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
        for j in range(0, b.shape[1], LANES):
            s0, s1, s2 = load(out, r0, j), load(out, r1, j), load(out, r2, j)
            s3, s4, s5 = load(out, r3, j), load(out, r4, j), load(out, r5, j)
            for k in range(a.shape[1]):
                weights = load(b, k, j)
                s0 = multiply_add(splat(a[r0, k]), weights, s0)
                s1 = multiply_add(splat(a[r1, k]), weights, s1)
                s2 = multiply_add(splat(a[r2, k]), weights, s2)
                s3 = multiply_add(splat(a[r3, k]), weights, s3)
                s4 = multiply_add(splat(a[r4, k]), weights, s4)
                s5 = multiply_add(splat(a[r5, k]), weights, s5)
            store(out, r0, j, s0)
            store(out, r1, j, s1)
            store(out, r2, j, s2)
            store(out, r3, j, s3)
            store(out, r4, j, s4)
            store(out, r5, j, s5)


@inlined_kernel
def add_rows(out: Floats, matrix: Floats, rows: Ints, factors: Floats, count: int) -> None:
    """out [1, N] += sum of factors[i] * matrix[rows[i]] for i < count, four rows a pass."""
    whole = count - count % 4
    for i in range(0, whole, 4):
        r0, r1, r2, r3 = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        f0, f1 = splat(factors[i]), splat(factors[i + 1])
        f2, f3 = splat(factors[i + 2]), splat(factors[i + 3])
        for j in range(0, out.shape[1], LANES):
            total = multiply_add(f0, load(matrix, r0, j), load(out, 0, j))
            total = multiply_add(f1, load(matrix, r1, j), total)
            total = multiply_add(f2, load(matrix, r2, j), total)
            store(out, 0, j, multiply_add(f3, load(matrix, r3, j), total))
    for i in range(whole, count):
        row, factor = rows[i], splat(factors[i])
        for j in range(0, out.shape[1], LANES):
            store(out, 0, j, multiply_add(factor, load(matrix, row, j), load(out, 0, j)))


@inlined_kernel
def add_span(
    out: Floats, out_row: int, source: Floats, source_row: int, source_column: int
) -> None:
    """out[out_row] += as many values of source[source_row], from source_column on."""
    for j in range(0, out.shape[1], LANES):
        values = load(source, source_row, source_column + j)
        store(out, out_row, j, multiply_add(splat(1), values, load(out, out_row, j)))


@inlined_kernel
def copy_span(
    out: Floats, out_row: int, out_column: int, source: Floats, source_column: int, count: int
) -> None:
    """Copy `count` values from source [1, N], of any length, into a row of `out`."""
    whole = count - count % LANES
    for j in range(0, whole, LANES):
        store(out, out_row, out_column + j, load(source, 0, source_column + j))
    for j in range(whole, count):
        out[out_row, out_column + j] = source[0, source_column + j]


@inlined_kernel
def dot_rows(a: Floats, a_row: int, b: Floats, b_row: int) -> float:
    """a[a_row] . b[b_row]."""
    total = splat(0)
    for j in range(0, a.shape[1], LANES):
        total = multiply_add(load(a, a_row, j), load(b, b_row, j), total)
    return sum_lanes(total)


@inlined_kernel
def clear_rows(matrix: Floats, start: int, stop: int) -> None:
    for row in range(start, stop):
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, row, j, splat(0))


@kernel
def new_matrix(rows: int, columns: int) -> Floats:
    """An unfilled matrix that starts on a cache line. Rows never written cost no memory."""
    spare = np.empty(rows * columns + LANES, np.float32)
    start = np.int64(-np.int64(spare.ctypes.data) // 4 % LANES)
    return spare[start : start + rows * columns].reshape((rows, columns))
