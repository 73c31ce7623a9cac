"""Runs on a Ray cluster. Each trains in a folder on its node, which is copied back as it grows."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.experiments.cluster.connection import restore_home
from asyncrl.storage.folders import remove_folder, replace_files, replace_folder
from asyncrl.storage.saved_agent import MANIFEST
from asyncrl.study.one_run import SLOW_IMPORT, Ended, Event, Task, Warned
from asyncrl.study.pool import LocalPool

_MOST_LOSSES = 3  # Of nodes, by one run: it may be the run that kills them.
_SECONDS_BETWEEN_COPIES = 30  # Of the logs alone. A new save is copied at once.
_SECONDS_TO_WAIT_QUIETLY = 60


class Changes(NamedTuple):
    """Attributes:
    written: For each folder within the run's, its new files. A save comes whole.
    present: All of the run's folders and files.
    """

    written: dict[str, dict[str, bytes]]
    present: set[str]


class Copy:
    """One end of a run's folder that is on two machines."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stamps: dict[str, tuple[int, int]] = {}

    def read(self) -> Changes:
        """Raises FileNotFoundError if the run removes something meanwhile."""
        stamps, written = self._list(), dict[str, dict[str, bytes]]()
        changed = {x for x, stamp in stamps.items() if self._stamps.get(x) != stamp}
        saves = {os.path.dirname(x) for x in changed if os.path.basename(x) == MANIFEST}
        for path in stamps:
            parent, name = os.path.split(path)
            if (path in changed or parent in saves) and (self.folder / path).is_file():
                written.setdefault(parent, {})[name] = (self.folder / path).read_bytes()
        self._stamps = stamps
        return Changes(written, set(stamps))

    def write(self, changes: Changes) -> None:
        """Old saves go last, so that a kill leaves a run that can go on."""
        for parent, files in sorted(changes.written.items()):
            write = replace_folder if parent and MANIFEST in files else replace_files
            write(self.folder / parent, files)
        for name in sorted(self._list().keys() - changes.present, reverse=True):
            remove_folder(path) if (path := self.folder / name).is_dir() else path.unlink()
        self._stamps = self._list()

    def _list(self) -> dict[str, tuple[int, int]]:
        paths = (path.relative_to(self.folder) for path in self.folder.rglob("*"))
        shown = (x for x in paths if not any(part.startswith(".") for part in x.parts))
        stats = {path.as_posix(): (self.folder / path).stat() for path in shown}
        return {name: (x.st_size, x.st_mtime_ns) for name, x in stats.items()}


class Host:
    """A Ray actor, for one run at a time. A process of Ray's must not fork, so a server does."""

    def __init__(self, sources: dict[str, bytes]) -> None:
        restore_home()
        self._home = tempfile.TemporaryDirectory(prefix="asyncrl-study-")
        os.chdir(self._home.name)
        for name, code in sources.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(code)
        multiprocessing.set_forkserver_preload(["ray", SLOW_IMPORT, __name__])
        self._pool = LocalPool(1, "forkserver")

    def start(self, task: Task, files: Changes) -> tuple[list[Event], None]:
        self._copy, self._copied = Copy(Path(self._home.name, ".runs", task.folder.name)), 0.0
        self._names: set[str] = set()
        self._copy.folder.mkdir(parents=True)
        self._copy.write(files)
        self._pool.start(task._replace(folder=self._copy.folder))
        return [], None

    def poll(self, signals: list[int]) -> tuple[list[Event], Changes | None]:
        folder, changes = self._copy.folder, None
        for number in signals:
            self._pool.send_signal(folder, number)
        events = [event for _, event in self._pool.poll(1)]
        if any(isinstance(event, Ended) for event in events):
            changes = self._copy.read()
            remove_folder(folder)
        elif (names := set(os.listdir(folder))) != self._names or (
            time.monotonic() > self._copied + _SECONDS_BETWEEN_COPIES
        ):
            with contextlib.suppress(FileNotFoundError):
                changes, self._names, self._copied = self._copy.read(), names, time.monotonic()
        return events, changes

    def close(self) -> None:
        self._pool.close()
        self._home.cleanup()
        sys.modules["ray"].actor.exit_actor()


@dataclasses.dataclass
class _Placed:
    task: Task
    losses: int = 0
    host: Any = None
    reply: Any = None
    waits_since: float | None = None  # Until its host has answered.
    is_stopping: bool = False
    signals: list[int] = dataclasses.field(default_factory=list)


class RayPool:
    def __init__(self, ray: Any, cores: int | None, sources: dict[str, bytes]) -> None:
        self._ray, self._cores, self._sources = ray, cores or sys.maxsize, sources
        self._running: dict[Path, _Placed] = {}
        self._idle: list[tuple[int, Any]] = []

    def has_room(self, cores: int) -> bool:
        used = sum(x.task.cores for x in self._running.values())
        return not used or used + cores <= min(self._cores, sum(self._cpus()))

    def start(self, task: Task) -> None:
        if "'__main__:" in repr(task.config):
            raise ValueError("Other nodes cannot import __main__; move its code to a module.")
        self._running[task.folder] = self._place(_Placed(task))

    def poll(self, seconds: float) -> Iterator[tuple[Path, Event]]:
        self._release_idle_hosts()  # The study has had its chance to use them again.
        replies = {x.reply: x for x in self._running.values()}
        self._ray.wait(list(replies), timeout=seconds)
        ready = self._ray.wait(list(replies), num_returns=len(replies), timeout=0)[0]
        for reply, run in replies.items():
            for event in self._take(run) if reply in ready else self._wait(run):
                if isinstance(event, Ended):
                    del self._running[run.task.folder]
                yield run.task.folder, event

    def send_signal(self, folder: Path, number: int) -> None:
        self._running[folder].signals.append(number)
        self._running[folder].is_stopping |= number == signal.SIGTERM

    def close(self) -> None:
        self._release_idle_hosts()
        for run in self._running.values():
            self._ray.kill(run.host)

    def _cpus(self) -> list[int]:
        return [int(x["Resources"].get("CPU", 0)) for x in self._ray.nodes() if x["Alive"]]

    def _place(self, run: _Placed) -> _Placed:
        task = run.task
        if idle := next((x for x in self._idle if x[0] == task.cores), None):
            self._idle.remove(idle)
            run.host = idle[1]
        else:
            cpus = min(task.cores, max([1, *self._cpus()]))
            run.host = self._ray.remote(num_cpus=cpus)(Host).remote(self._sources)
        run.reply = run.host.start.remote(_with_absolute_paths(task), Copy(task.folder).read())
        run.waits_since = time.monotonic()
        return run

    def _take(self, run: _Placed) -> list[Event]:
        try:
            events, changes = self._ray.get(run.reply)
        except self._ray.exceptions.RayError as error:
            self._ray.kill(run.host)
            run.losses += 1
            if run.losses > _MOST_LOSSES or run.is_stopping:
                return [Ended(error=f"It lost its node {run.losses} times. The last was: {error}")]
            self._place(run)
            return [Warned(f"It lost its node, and goes on elsewhere ({run.task.folder}).")]
        if changes:
            Copy(run.task.folder).write(changes)
        if any(isinstance(event, Ended) for event in events):
            self._idle.append((run.task.cores, run.host))
        else:
            run.reply, run.waits_since = run.host.poll.remote(run.signals), None
            run.signals = []
        return events

    def _wait(self, run: _Placed) -> list[Event]:
        if run.waits_since is None:
            return []
        if run.is_stopping:
            self._ray.kill(run.host)
            return [Ended()]
        is_long = time.monotonic() > run.waits_since + _SECONDS_TO_WAIT_QUIETLY
        return [Warned("It is waiting for a node with free CPUs.")] if is_long else []

    def _release_idle_hosts(self) -> None:
        if self._idle:
            closing = [host.close.remote() for _, host in self._idle]
            self._ray.wait(closing, num_returns=len(closing), timeout=5)
            self._idle.clear()


def _with_absolute_paths(task: Task) -> Task:
    def absolute(table: dict[str, Any], name: str) -> dict[str, Any]:
        is_path = isinstance(path := table.get(name), str) and "://" not in path
        return table | ({name: os.path.abspath(os.path.expanduser(table[name]))} if is_path else {})

    config = absolute(absolute(task.config, "load"), "mirror")
    return task._replace(config=config | {"agent": absolute(config["agent"], "demonstrations")})
