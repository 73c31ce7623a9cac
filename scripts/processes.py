"""Real processes, for the tests and the soak test."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def happens(condition: Callable[[], Any], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> None:
    if not happens(condition, seconds):
        raise TimeoutError(f"still waiting after {seconds} s")


def live_members(group: int) -> list[int]:
    members = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, process_group = (path / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                members.append(int(path.name))
    return members


@contextlib.contextmanager
def job(function: Callable[[], Any]) -> Iterator[Any]:
    """Run `function` in a process group of its own, as a shell runs a command."""

    def main() -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            function()
        except KeyboardInterrupt:
            os._exit(130)

    process: Any = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    os.setpgid(process.pid, process.pid)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_code(process: Any, seconds: float = 60) -> int:
    wait_until(lambda: process.exitcode is not None, seconds)
    return process.exitcode
