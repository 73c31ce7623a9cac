"""How much memory this job may use."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from asyncrl.errors import MisfitError

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit(memberships: Path = _MEMBERSHIPS, mount: Path = _MOUNT) -> float:
    """The machine's bytes, or a cgroup's limit. Infinite where neither is known."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder, is_v1 in cgroup_folders("memory", memberships, mount):
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            name = "memory.limit_in_bytes" if is_v1 else "memory.max"
            limits.append(int((folder / name).read_text()))
    return min(limits)


def cgroup_folders(controller: str, memberships: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """This process's cgroups and their ancestors, and whether each is of version 1."""
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in [group, *group.parents]:
                yield mount / controllers / level, bool(controllers)


def require_room(needed: int, steps: str) -> None:
    """Refuse a replay of `needed` bytes that cannot fit."""
    if needed > (limit := memory_limit()):
        raise MisfitError(
            f"Replay needs {needed / 1e9:,.1f} GB for {steps} steps, but this job has "
            f"{limit / 1e9:,.1f} GB of memory. Lower the buffer's capacity."
        )


def release_freed_memory() -> None:
    """Hand back to the system what glibc keeps for later use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
