"""Real processes for tests of signals and crashes."""

import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.01)


def live_members(group):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, process_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(process_group) == group and state != "Z":
                members.append(int(path.parent.name))
    return members


@contextlib.contextmanager
def job(function):
    """Run `function` in a process group of its own, as a shell runs a command."""

    def main():
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            function()
        except KeyboardInterrupt:
            os._exit(130)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    os.setpgid(process.pid, process.pid)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_code(process, seconds=60):
    wait_until(lambda: process.exitcode is not None, seconds)
    return process.exitcode
