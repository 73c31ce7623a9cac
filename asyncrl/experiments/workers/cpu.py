"""Set a worker up to make the most of one core."""

import ctypes
import os
import platform
import struct
import sys

import threadpoolctl
import torch

from asyncrl.utils import available_cores

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SLICE_NANOSECONDS = 20_000_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def use_one_core(workers: int) -> None:
    torch.set_flush_denormal(True)  # The optimizer's averages decay into them, and they are slow.
    threadpoolctl.threadpool_limits(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    if sys.platform == "linux":
        _keep_freed_memory()
        if workers > available_cores():
            _ask_for_long_slices()


def _keep_freed_memory() -> None:
    """Otherwise glibc hands torch's gradients back after each update, and they fault in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc would choose by itself.
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _ask_for_long_slices() -> None:
    """Workers that share a core evict each other's weights from its cache at every switch.

    Linux 6.12 and later let a process choose its time slice. Older kernels ignore the request.
    """
    call = _SCHED_SETATTR.get(platform.machine())
    if call and struct.calcsize("P") == 8 and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        # struct sched_attr: size, policy, flags, nice, priority, runtime, deadline, period
        fields = 48, os.SCHED_OTHER, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0
        ctypes.CDLL(None).syscall(call, 0, struct.pack("IIQiIQQQ", *fields), 0)
