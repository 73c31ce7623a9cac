import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from asyncrl.memory.limit import cgroup_folders


def available_cores() -> int:
    """How many cores this process may use, given its CPU affinity and any cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([cores or 1, *map(math.ceil, quotas)])


def cgroup_quotas(memberships: Path, mount: Path) -> Iterator[float]:
    """The quotas, in cores, of this process's cgroups and their ancestors, for v1 and v2."""
    for folder, is_v1 in cgroup_folders("cpu", memberships, mount):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
            if quota > 0:
                yield quota / period
