"""Keep a pool busy with runs, show how they go, and stop them in good order at a signal."""

import collections
import contextlib
import logging
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from asyncrl.experiments.shared.signals import SAVE_SIGNAL, Signals, pass_on
from asyncrl.learner.training import OFF
from asyncrl.storage.folders import replace_files
from asyncrl.study.folder import ERROR_FILE
from asyncrl.study.gateway import Gateway
from asyncrl.study.one_run import Ended, Event, Progressed, Task, Warned
from asyncrl.study.pool import LocalPool, Pool
from asyncrl.utils import available_cores

_logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_LINES = 60


class Runner:
    """Attributes: total: How many runs there will be, for the display."""

    def __init__(self, pool: Pool, signals: Signals, bar: Progress, hint: str) -> None:
        self._pool, self._signals, self._bar, self._hint = pool, signals, bar, hint
        self._waiting: collections.deque[Task] = collections.deque()
        self._names: dict[Path, str] = {}
        self._shares: dict[Path, float] = {}  # Of each run that is under way.
        self._warnings: set[str] = set()
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self.total = self._ended = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._names)

    @property
    def has_room(self) -> bool:
        return not self._waiting and self._pool.has_room(1)

    def add(self, task: Task, name: str) -> None:
        self._waiting.append(task)
        self._names[task.folder] = name
        self._start_what_fits()

    def drop(self, folder: Path) -> None:
        """A run that is under way saves and ends."""
        if folder in self._shares:
            self._pool.send_signal(folder, signal.SIGTERM)
        elif self._names.pop(folder, None):
            self._waiting = collections.deque(x for x in self._waiting if x.folder != folder)
            self._ended += 1

    def poll(self) -> list[tuple[Path, Event]]:
        self._start_what_fits()
        events = list(self._pool.poll(_POLL_SECONDS))
        for folder, event in events:
            self._note(folder, event)
        if self._signals.stop:
            self._stop(self._signals.stop)
        if self._signals.save and SAVE_SIGNAL:
            self._signals.save = False
            for folder in self._shares:
                self._pool.send_signal(folder, SAVE_SIGNAL)
        self._draw()
        return events

    def say(self, level: int, text: str) -> None:
        if not self._bar.disable:
            sys.stderr.write("\r\x1b[2K")  # The next poll draws the bar again below.
        _logger.log(level, "%s", text)

    def _start_what_fits(self) -> None:
        while self._waiting and not self._signals.stop:
            if not self._pool.has_room(self._waiting[0].cores):
                return
            task = self._waiting.popleft()
            (task.folder / ERROR_FILE).unlink(missing_ok=True)
            self._pool.start(task)
            self._shares[task.folder] = 0.0

    def _note(self, folder: Path, event: Event) -> None:
        name = self._names[folder]
        match event:
            case Progressed(share):
                self._shares[folder] = share
            case Warned(text) if text not in self._warnings and not text.startswith("Saved "):
                self._warnings.add(text)
                self.say(logging.WARNING, f"{name}: {text}")
            case Ended(score, error):
                del self._shares[folder], self._names[folder]
                self._ended += 1
                place = f"[{self._ended}/{self.total}] {name}"
                if score is not None:
                    self.say(logging.INFO, f"{place}: {score:.5g}")
                elif not self._signals.stop and not error:
                    self.say(logging.INFO, f"{place}: stopped early")
                elif error and not self._signals.stop:
                    self.say(logging.ERROR, f"{place} failed: {error}")
                    with contextlib.suppress(OSError):  # A full disk may be why it failed.
                        replace_files(folder, {ERROR_FILE: error.encode(errors="replace") + b"\n"})

    def _stop(self, number: int) -> None:
        for folder in self._shares:
            self._pool.send_signal(folder, signal.SIGTERM)
        while self._shares:
            for folder, event in self._pool.poll(_POLL_SECONDS):
                self._note(folder, event)
        self.say(logging.WARNING, f"The runs that had begun are saved. To go on: {self._hint}")
        raise _Stopped(number)

    def _draw(self) -> None:
        done = (self._ended + sum(self._shares.values())) / max(self.total, 1)
        text = f"{done:.0%} | {self._ended} of {self.total} runs ended, {len(self._shares)} going"
        self._bar.update(self._bar.task_ids[0], completed=done, description=text, refresh=True)
        if self._bar.disable and time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            _logger.info("%s", text)


class _Stopped(BaseException):
    pass


@contextlib.contextmanager
def running(cores: int | None, ray: str | None, hint: str) -> Iterator[Runner]:
    """`hint` says how to go on after a signal."""
    console = Console(stderr=True)
    is_shown = sys.stderr.isatty() and console.is_interactive and _logger.isEnabledFor(logging.INFO)
    bar = Progress(
        *(BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()),
        console=console,
        disable=not is_shown,
        auto_refresh=False,  # Its thread could hold a lock when a run is forked.
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=1)
    shown: Any = bar if is_shown else contextlib.nullcontext()
    pool: Pool = (
        Gateway(ray, cores) if ray and ray != OFF else LocalPool(cores or available_cores())
    )
    try:
        with contextlib.closing(pool), Signals() as signals, shown:
            yield Runner(pool, signals, bar, hint)
    except _Stopped as stopped:
        pass_on(stopped.args[0])
