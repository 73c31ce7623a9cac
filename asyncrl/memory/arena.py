"""Shared memory whose size may be settled after the processes that use it have started."""

import mmap
import os
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Arena:
    """A file without a name, which starts as zeros. Only the pages that are used take memory.

    On Linux it lies outside /dev/shm, so that mount's size is no limit.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _nameless_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)

    def map(self, size: int, start: int = 0) -> NDArray[np.uint8]:
        """The bytes from `start` up to `size`. One process at a time may ask for new ones."""
        if os.fstat(self.descriptor).st_size < size:
            os.ftruncate(self.descriptor, size)
        return np.frombuffer(mmap.mmap(self.descriptor, size - start, offset=start), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self.descriptor),)


def is_starting_a_process() -> bool:
    """Whether what is being pickled goes to a new process, which can inherit an Arena."""
    return context.get_spawning_popen() is not None


def _attach(duplicate: Any) -> Arena:
    return Arena(duplicate.detach())


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("asyncrl-replay")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
