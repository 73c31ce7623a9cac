"""The one process of a study that imports Ray, which changes a process for good, and may end it."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.checks import require_extra
from asyncrl.config import RunConfig
from asyncrl.errors import explain
from asyncrl.experiments.cluster.connection import connected
from asyncrl.experiments.shared.signals import (
    exit_with_parent,
    held_for_child,
    leave_signals_to_supervisor,
)
from asyncrl.study.cluster import RayPool
from asyncrl.study.one_run import Event, Task
from asyncrl.utils import available_cores

_SECONDS_TO_CLOSE = 20


class Gateway:
    """A `Pool` that passes each call on to a `RayPool` in that process."""

    def __init__(self, address: str, cores: int | None) -> None:
        require_extra("ray", "ray")
        context: Any = multiprocessing.get_context(RunConfig.start_method)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, address, cores, _own_sources())
        )
        with theirs, held_for_child():
            self._process.start()

    def has_room(self, cores: int) -> bool:
        return bool(self._call("has_room", cores))

    def start(self, task: Task) -> None:
        self._call("start", task)

    def poll(self, seconds: float) -> Iterator[tuple[Path, Event]]:
        return iter(self._call("poll", seconds))

    def send_signal(self, folder: Path, number: int) -> None:
        self._call("send_signal", folder, number)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._process.join(_SECONDS_TO_CLOSE)
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _call(self, *call: Any) -> Any:
        with contextlib.suppress(OSError):  # Its last words are still to be read.
            self._connection.send(call)
        try:
            result, problem = self._connection.recv()
        except (EOFError, OSError):
            problem = "The study has lost Ray. Once that is back, the same command goes on."
        if problem:
            raise ValueError(problem)
        return result


def _serve(study: Connection, address: str, cores: int | None, sources: dict[str, bytes]) -> None:
    def give_up(reason: str) -> None:
        study.send((None, reason))
        os._exit(1)

    exit_with_parent()
    leave_signals_to_supervisor()
    try:
        with (
            connected(address, cores or available_cores(), give_up) as ray,
            contextlib.closing(RayPool(ray, cores, sources)) as pool,
        ):
            leave_signals_to_supervisor()  # Ray has taken SIGTERM.
            while call := study.recv():
                result = getattr(pool, call[0])(*call[1:])
                study.send((list(result) if call[0] == "poll" else result, None))
    except Exception as error:
        with contextlib.suppress(OSError):
            study.send((None, explain(error, "The same command goes on.")))


def _own_sources() -> dict[str, bytes]:
    """The modules that were imported from within the current folder, for nodes that lack them."""
    here = Path.cwd()
    pythons = [Path(x) for x in (sys.prefix, sys.base_prefix) if here in Path(x).parents]
    libraries = [Path(asyncrl.__file__).parent, *pythons]
    files = (getattr(x, "__dict__", {}).get("__file__") for x in list(sys.modules.values()))
    paths = (Path(x) for x in files if isinstance(x, str) and x.endswith(".py"))
    return {
        path.relative_to(here).as_posix(): path.read_bytes()
        for path in paths
        if path.is_relative_to(here) and not any(map(path.is_relative_to, libraries))
        if "site-packages" not in path.parts and path.is_file()
    }
