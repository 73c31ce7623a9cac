"""Where each process posts its latest bytes, for the others to read without a lock."""

import os
import struct
import time
from typing import Any

from asyncrl.memory.arena import Arena, is_starting_a_process

_SLOT_BYTES = 1 << 36  # Of a sparse file, in which only what is written takes memory.
_NUMBER = struct.Struct("q")
_NO_STAMP = _NUMBER.pack(0)


class Board:
    """A slot holds a stamp, a length and the payload. The stamp is written last.

    A reader checks the stamp again after its copy, so a busy or killed writer blocks nobody.
    """

    def __init__(self, arena: Arena | None = None) -> None:
        self._arena = arena or Arena()

    def post(self, slot: int, payload: bytes) -> None:
        """One process at a time may post in a slot."""
        start = slot * _SLOT_BYTES
        self._write(_NO_STAMP + _NUMBER.pack(len(payload)), start)
        self._write(payload, start + 2 * _NUMBER.size)
        self._write(_NUMBER.pack(time.monotonic_ns()), start)

    def read(self, slot: int) -> bytes | None:
        """None if nothing is there, or a new payload is being written."""
        start, size = slot * _SLOT_BYTES, _NUMBER.size
        if (stamp := self._read(size, start)) in (b"", _NO_STAMP):
            return None
        (length,) = _NUMBER.unpack(self._read(size, start + size))
        payload = self._read(length, start + 2 * size)
        return payload if self._read(size, start) == stamp else None

    def _write(self, data: bytes, start: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._arena.descriptor, rest, start + len(data) - len(rest)) :]

    def _read(self, size: int, start: int) -> bytes:
        data = b""
        while more := os.pread(self._arena.descriptor, size - len(data), start + len(data)):
            data += more
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        """A new process shares it. Any other copy starts empty."""
        return Board, (self._arena if is_starting_a_process() else None,)
