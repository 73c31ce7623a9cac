"""Rings of frames and of transitions, which many processes fill without a lock.

An entry has a serial number, from 1, and lies in the slot serial % period. The slot's stamp
is 0 while it is written, and then that serial. A reader copies first and checks the stamp
after, so it never takes an entry that is half written or overwritten.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.atomic import fence, fetch_add
from asyncrl.kernels.jit import Bytes, Ints, inlined_kernel, kernel

COUNT, PERIOD = range(2)  # The cells of a ring's `cursor`.


@kernel
def put(rows: Bytes, stamps: Ints, cursor: Ints, row: Bytes) -> int:
    """Add an entry, and return its serial."""
    serial = fetch_add(cursor, COUNT, 1) + 1
    slot = serial % cursor[PERIOD]
    stamps[slot] = 0
    fence()
    _copy(rows[slot], row)
    fence()
    stamps[slot] = serial
    return serial


@kernel
def put_stack(
    rows: Bytes, stamps: Ints, cursor: Ints, stack: Bytes, before: Ints, shift: int, serials: Ints
) -> bool:
    """Fill `serials` for the frames of `stack`, and return whether any had to be added.

    It is likely to be the stack `before`, moved along by `shift`, or else copies of one frame.
    """
    is_new = False
    for i in range(len(stack)):
        serial = before[i + shift] if i + shift < len(stack) else 0
        if not _holds(rows, stamps, cursor, serial, stack[i]):
            serial = serials[i - 1] if i > 0 and shift == 0 else 0
            if not _holds(rows, stamps, cursor, serial, stack[i]):
                serial, is_new = put(rows, stamps, cursor, stack[i]), True
        serials[i] = serial
    return is_new


@kernel
def get(
    rows: Bytes, stamps: Ints, cursor: Ints, serials: Ints, out: Bytes, is_whole: NDArray[Any]
) -> None:
    """Copy the entries `serials` [B, D] to `out` [B, D, bytes]. Clear is_whole [B] for a loss."""
    for b in range(len(serials)):
        for d in range(serials.shape[1]):
            serial = serials[b, d]
            slot = serial % cursor[PERIOD]
            was_there = serial > 0 and stamps[slot] == serial
            fence()
            if was_there:
                _copy(out[b, d], rows[slot])
            fence()
            is_whole[b] &= was_there and stamps[slot] == serial


@inlined_kernel
def _holds(rows: Bytes, stamps: Ints, cursor: Ints, serial: int, frame: Bytes) -> bool:
    slot = serial % cursor[PERIOD]
    if serial == 0 or stamps[slot] != serial:
        return False
    row, difference = rows[slot], np.uint8(0)
    for i in range(len(frame)):
        difference |= row[i] ^ frame[i]
    return bool(difference == 0)


@inlined_kernel
def _copy(target: Bytes, source: Bytes) -> None:
    for i in range(len(source)):
        target[i] = source[i]
