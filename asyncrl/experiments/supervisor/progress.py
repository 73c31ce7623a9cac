"""Show how a run is going: a bar in a terminal, a plain line now and then elsewhere."""

import collections
import logging
import statistics
import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_SECONDS_BETWEEN_DRAWS = 0.25
_SECONDS_BETWEEN_LINES = 30
_RECENT_GAMES = 20


class ProgressReport:
    """Silent unless the logger shows INFO. A `prelude` is shown in place of the usual line."""

    prelude = ""

    def __init__(self, total: int, logger: logging.Logger) -> None:
        self._total, self._logger = total, logger
        self._scores: collections.deque[float] = collections.deque(maxlen=_RECENT_GAMES)
        self._samples: collections.deque[tuple[float, int]] = collections.deque(maxlen=120)
        self._bar: Progress | None = None
        self._next_line = 0.0

    def start(self, step: int) -> None:
        self._samples.append((time.monotonic(), step))
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES / 6
        console = Console(stderr=True)
        if (
            sys.stderr.isatty()
            and console.is_interactive
            and self._logger.isEnabledFor(logging.INFO)
        ):
            self._bar = Progress(
                BarColumn(None, table_column=Column(ratio=1)),
                TextColumn("{task.description}", markup=False),
                console=console,
                expand=True,
                auto_refresh=False,  # Its thread could hold a lock when a worker is forked.
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=self._total, completed=step)
            self._bar.start()
            self._logger.addFilter(self._make_room)

    def add_games(self, scores: Iterable[float]) -> None:
        self._scores.extend(scores)

    def update(self, step: int, best: float | None) -> None:
        now = time.monotonic()
        if not self._samples or now < self._samples[-1][0] + _SECONDS_BETWEEN_DRAWS:
            return
        self._samples.append((now, step))
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=step, description=self._line(best))
            self._bar.refresh()
        elif now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            self._logger.info("%s", self._line(best))

    def close(self) -> None:
        if self._bar is not None:
            self._logger.removeFilter(self._make_room)
            self._bar.stop()
            self._bar = None

    def _make_room(self, _: logging.LogRecord) -> bool:
        """Wipe the bar before a log line. The next update draws it again below."""
        sys.stderr.write("\r\x1b[2K")
        return True

    def _line(self, best: float | None) -> str:
        (then, earlier), (now, step) = self._samples[0], self._samples[-1]
        if self.prelude:
            return self.prelude
        rate = (step - earlier) / (now - then)
        left = _duration((self._total - step) / rate) if rate else "?"
        recent = f"{statistics.fmean(self._scores):.1f}" if self._scores else "-"
        return (
            f"{step:,}/{_short(self._total)} steps | {rate:,.0f}/s | {left} left | "
            f"train {recent} | best eval {'-' if best is None else f'{best:.1f}'}"
        )


def _short(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:.4g}M"
    return f"{count / 1000:.4g}k" if count >= 10**4 else str(count)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
