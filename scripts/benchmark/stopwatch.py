"""Measures a trainer from inside, over a window that leaves out its start-up."""

import contextlib
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WARM_UP_SECONDS = 2
REPLAY_START = 20


class Stopwatch:
    """Workers `note` their steps. The report ends the whole process group."""

    def __init__(self, seconds: float, workers: int) -> None:
        self._seconds = seconds
        self._steps = multiprocessing.RawArray("q", workers)

    def note(self, worker: int, steps: int = 1) -> None:
        self._steps[worker] += steps

    def hook(self, env: Any, agent: Any, step: int) -> None:
        """A step hook. An agent with replay counts only once it replays."""
        buffer = getattr(agent, "replay_buffer", None)
        if buffer is None or len(buffer) >= REPLAY_START:
            self._steps[agent.process_idx] += 1

    def start(self) -> None:
        """Watch from a process of its own, so that the trainer has no extra thread."""
        multiprocessing.get_context("fork").Process(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        _wait_until(lambda: any(self._steps))
        first_step_at = time.time()
        _wait_until(lambda: all(self._steps))
        time.sleep(WARM_UP_SECONDS)
        before, start, spent = list(self._steps), time.monotonic(), cpu_seconds()
        time.sleep(self._seconds)
        taken = [now - then for now, then in zip(self._steps, before, strict=True)]
        report = {
            "rate": sum(taken) / (time.monotonic() - start),
            "cpu_rate": sum(taken) / (cpu_seconds() - spent),
            "all_stepped": all(taken),
            "first_step_at": first_step_at,
            "pss_mb": pss_mb(),
        }
        print(json.dumps(report), flush=True)
        if os.getpgrp() == os.getppid():  # main.py gives each trial a group of its own.
            os.killpg(0, signal.SIGKILL)


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.02)


def group_members() -> list[Path]:
    """The /proc folders of this process's group."""
    members = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(int(process.name)) == os.getpgrp():
                members.append(process)
    return members


def cpu_seconds() -> float:
    """Of all processes of the group."""
    fields = [(path / "stat").read_text().rpartition(")")[2].split() for path in group_members()]
    return sum(int(x[11]) + int(x[12]) for x in fields) / os.sysconf("SC_CLK_TCK")


def pss_mb() -> float:
    lines = [
        x for path in group_members() for x in (path / "smaps_rollup").read_text().splitlines()
    ]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6
