"""Atari screens to small grey frames, working only on the rows that changed."""

import numpy as np

from asyncrl.kernels.jit import Bytes, Floats, Ints, exact_kernel, kernel
from asyncrl.kernels.simd import LINE, lowest_bit, unequal

_COLUMN_TAPS = 3  # From 160 pixels to 84. As a constant, it lets the loop be unrolled.


@kernel
def update_grey(colours: Bytes, known: Bytes, palette: Ints, grey: Bytes, dirty: Bytes) -> bool:
    """Bring `grey` up to date with a screen of palette indices.

    Args:
        colours: [H, W], the new screen. W is at least LINE: always 160.
        known: [H, W], the screen that `grey` shows. Updated.
        palette: [256], each colour's grey, or -1 if it has not been seen.
        dirty: [H], set for the rows that changed.

    Returns:
        False if a colour was not in the palette, so that `grey` is wrong.
    """
    lowest, width = 0, colours.shape[1]
    for y in range(len(colours)):
        for column in range(0, width, LINE):
            start = min(column, width - LINE)  # The last piece overlaps, to stay inside the row.
            pending = unequal(colours, y, start, known, y)
            while pending:
                x = np.uint64(start + lowest_bit(pending))
                pending &= pending - 1
                known[y, x] = colours[y, x]
                grey[y, x] = shade = palette[colours[y, x]]
                lowest, dirty[y] = min(lowest, shade), 1
    return lowest == 0


@exact_kernel
def pool_and_shrink(
    greys: Bytes,
    dirty: Bytes,
    row_taps: Ints,
    row_weights: Floats,
    column_taps: Ints,
    column_weights: Floats,
    narrow: Floats,
    frame: Bytes,
) -> None:
    """Area-average the maximum of two screens, rounding as OpenCV's INTER_AREA does.

    Args:
        greys: [2, H, W].
        dirty: [H], the rows that changed since the last call. Cleared.
        row_taps, row_weights: [h, taps], the source rows of each output row.
        column_taps, column_weights: [w, 3].
        narrow: [H, w], each source row shrunk sideways. Updated.
        frame: [h, w]. Updated.
    """
    pooled = np.empty(greys.shape[2], np.float32)
    for y in range(len(dirty)):
        if dirty[y]:
            for x in range(len(pooled)):
                pooled[x] = max(greys[0, y, x], greys[1, y, x])
            for x in range(len(column_taps)):
                total = np.float32(0)
                for k in range(_COLUMN_TAPS):
                    total += pooled[np.uint64(column_taps[x, k])] * column_weights[x, k]
                narrow[y, x] = total
    totals = np.empty(frame.shape[1], np.float32)
    for y in range(len(frame)):
        stale = 0
        for k in range(row_taps.shape[1]):
            stale |= dirty[row_taps[y, k]]
        if stale:
            totals[:] = 0
            for k in range(row_taps.shape[1]):
                source, weight = row_taps[y, k], row_weights[y, k]
                for x in range(len(totals)):
                    totals[x] += narrow[source, x] * weight
            for x in range(len(totals)):
                frame[y, x] = np.int32(np.rint(totals[x]))
    dirty[:] = 0
