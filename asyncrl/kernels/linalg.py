"""The few matrix operations that every layer is made of.

Rows that are read as vectors must be a multiple of LANES wide.
"""

from asyncrl.kernels.jit import Floats, Ints, helper
from asyncrl.kernels.simd import (
    LANES,
    PANEL,
    add_to,
    load,
    load_one,
    multiply_add,
    new_panel,
    prefetch,
    splat,
    store,
    sum_lanes,
    transpose_square,
)

_ROWS = 192  # Of `out` at a time, whose factors then stay in the second-level cache.


@helper
def add_product(
    out: Floats, a: Floats, b: Floats, depth: int, turn_a: bool, turn_b: bool, streams: bool = False
) -> None:
    """out [M, N] += a [M, depth] @ b [depth, N]. A factor to `turn` is stored transposed.

    If it `streams`, the next call's `a` follows this one in memory, and is fetched meanwhile.
    """
    panel = new_panel()
    row_step, step = (1, a.shape[1]) if turn_a else (a.shape[1], 1)
    for first in range(0, depth, PANEL):
        count = min(depth - first, PANEL)
        for top in range(0, len(out), _ROWS):
            for j in range(0, out.shape[1], LANES):
                strip, column = panel, 0
                if turn_b:
                    transpose_strip(panel, 0, b, j, first, count)
                elif b.shape[1] <= 2 * LANES:
                    strip, column = b[first:], j
                else:  # Wide rows would evict each other from the cache.
                    for k in range(count):
                        store(panel, k, 0, load(b, first + k, j))
                # Six rows of sums fill AVX2's registers. The last tile repeats its final row,
                # which stores the same result twice and needs no remainder loop.
                last = min(top + _ROWS, len(out)) - 1
                for r0 in range(top, last + 1, 6):
                    r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                    r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
                    s0, s1, s2 = load(out, r0, j), load(out, r1, j), load(out, r2, j)
                    s3, s4, s5 = load(out, r3, j), load(out, r4, j), load(out, r5, j)
                    for k in range(count):
                        weights, i = load(strip, k, column), (first + k) * step
                        if streams:
                            prefetch(a, 0, (len(out) + r0) * depth + 6 * k)
                        s0 = multiply_add(load_one(a, 0, r0 * row_step + i), weights, s0)
                        s1 = multiply_add(load_one(a, 0, r1 * row_step + i), weights, s1)
                        s2 = multiply_add(load_one(a, 0, r2 * row_step + i), weights, s2)
                        s3 = multiply_add(load_one(a, 0, r3 * row_step + i), weights, s3)
                        s4 = multiply_add(load_one(a, 0, r4 * row_step + i), weights, s4)
                        s5 = multiply_add(load_one(a, 0, r5 * row_step + i), weights, s5)
                    store(out, r0, j, s0)
                    store(out, r1, j, s1)
                    store(out, r2, j, s2)
                    store(out, r3, j, s3)
                    store(out, r4, j, s4)
                    store(out, r5, j, s5)


@helper
def transpose_strip(out: Floats, column: int, b: Floats, row: int, first: int, count: int) -> None:
    """out[:count, column : column + LANES] = b[row : row + LANES, first : first + count].T."""
    for k in range(0, count, LANES):
        for i in range(LANES):
            store(out, k + i, column, load(b, row + i, first + k) if row + i < len(b) else splat(0))
        transpose_square(out, k, column)


@helper
def add_rows(
    out: Floats, row: int, matrix: Floats, rows: Ints, factors: Floats, count: int
) -> None:
    """out[row] += sum of factors[0, i] * matrix[rows[i]] for i < count, four rows a pass."""
    whole = count & ~3
    for i in range(0, whole, 4):
        r0, r1, r2, r3 = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        f0, f1 = load_one(factors, 0, i), load_one(factors, 0, i + 1)
        f2, f3 = load_one(factors, 0, i + 2), load_one(factors, 0, i + 3)
        for j in range(0, out.shape[1], LANES):
            total = multiply_add(f0, load(matrix, r0, j), load(out, row, j))
            total = multiply_add(f1, load(matrix, r1, j), total)
            total = multiply_add(f2, load(matrix, r2, j), total)
            store(out, row, j, multiply_add(f3, load(matrix, r3, j), total))
    for i in range(whole, count):
        r0, f0 = rows[i], load_one(factors, 0, i)
        for j in range(0, out.shape[1], LANES):
            store(out, row, j, multiply_add(f0, load(matrix, r0, j), load(out, row, j)))


@helper
def add_row(out: Floats, row: int, source: Floats, source_row: int) -> None:
    for j in range(0, out.shape[1], LANES):
        add_to(out, row, j, load(source, source_row, j))


@helper
def add_column_sums(out: Floats, source: Floats, start: int, stop: int) -> None:
    """out [1, N] += the sum of the rows start to stop, unless `out` is empty."""
    for j in range(0, out.shape[1], LANES):
        total = splat(0)
        for row in range(start, stop):
            total = multiply_add(splat(1), load(source, row, j), total)
        add_to(out, 0, j, total)


@helper
def fill_rows(out: Floats, start: int, stop: int, source: Floats, source_row: int) -> None:
    for row in range(start, stop):
        for j in range(0, out.shape[1], LANES):
            store(out, row, j, load(source, source_row, j))


@helper
def dot_rows(a: Floats, a_row: int, b: Floats, b_row: int) -> float:
    """a[a_row] . b[b_row]."""
    total = splat(0)
    for j in range(0, a.shape[1], LANES):
        total = multiply_add(load(a, a_row, j), load(b, b_row, j), total)
    return sum_lanes(total)


@helper
def prefetch_row(matrix: Floats, row: int) -> None:
    for j in range(0, matrix.shape[1], LANES):
        prefetch(matrix, row, j)


@helper
def clear_rows(matrix: Floats, start: int, stop: int) -> None:
    for j in range(0, (stop - start) * matrix.shape[1], LANES):
        store(matrix, start, j, splat(0))
