"""Runs in processes on this machine, each forked from one that has loaded torch and the kernels."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

from asyncrl.config import RunConfig
from asyncrl.experiments.shared.signals import held_for_child
from asyncrl.experiments.supervisor.pool import describe_exit
from asyncrl.study import one_run
from asyncrl.study.one_run import Ended, Event, Task


class Pool(Protocol):
    """Where a study's runs go. A run is known by its folder, and its last event is `Ended`."""

    def has_room(self, cores: int) -> bool: ...
    def start(self, task: Task) -> None: ...
    def poll(self, seconds: float) -> Iterator[tuple[Path, Event]]: ...
    def send_signal(self, folder: Path, number: int) -> None: ...
    def close(self) -> None: ...


class LocalPool:
    def __init__(self, cores: int, start_method: str = RunConfig.start_method) -> None:
        self._cores = cores
        self._context: Any = multiprocessing.get_context(start_method)
        self._running: dict[Path, tuple[Any, Connection]] = {}
        self._used: dict[Path, int] = {}

    def has_room(self, cores: int) -> bool:
        """A run that wants more cores than there are gets them all."""
        return not self._used or sum(self._used.values()) + cores <= self._cores

    def start(self, task: Task) -> None:
        ours, theirs = self._context.Pipe(duplex=False)
        inherited = [ours] if self._context.get_start_method() == "fork" else []
        process = self._context.Process(target=_run, args=(task, theirs, inherited))
        with theirs, held_for_child():
            process.start()
            self._running[task.folder], self._used[task.folder] = (process, ours), task.cores

    def poll(self, seconds: float) -> Iterator[tuple[Path, Event]]:
        wait(
            [x for process, pipe in self._running.values() for x in (process.sentinel, pipe)],
            seconds,
        )
        for folder, (process, pipe) in list(self._running.items()):
            code, event = process.exitcode, None  # Before reading, so that no event is missed.
            with contextlib.suppress(EOFError, OSError):
                while pipe.poll() and not isinstance(event := pipe.recv(), Ended):
                    yield folder, event
            if isinstance(event, Ended):
                self._remove(folder, seconds=5)
                yield folder, event
            elif code is not None:
                self._remove(folder)
                yield folder, Ended(error=f"The run {describe_exit(code)}")

    def send_signal(self, folder: Path, number: int = signal.SIGTERM) -> None:
        if folder in self._running and (process := self._running[folder][0]).is_alive():
            os.kill(process.pid, number)

    def close(self) -> None:
        for folder in list(self._running):
            self._remove(folder)

    def _remove(self, folder: Path, seconds: float = 0) -> None:
        (process, pipe), _ = self._running.pop(folder), self._used.pop(folder)
        process.join(seconds)
        process.kill()
        process.join()
        process.close()
        pipe.close()


def _run(task: Task, connection: Connection, inherited: list[Connection]) -> None:
    for each in inherited:
        each.close()
    one_run.main(task, connection)
