"""A run's output folder. A write that fails, as on a full disk, is kept and tried again."""

import contextlib
import functools
import io
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import filelock

from asyncrl.experiments.shared.messages import Files
from asyncrl.experiments.shared.signals import Signals
from asyncrl.experiments.store.checkpoints import SCORES, read_save
from asyncrl.experiments.store.mirror import Mirror
from asyncrl.experiments.store.replay_files import SECONDS_BETWEEN_TRIES, ReplayFolder
from asyncrl.storage import folders
from asyncrl.storage.saved_agent import MANIFEST, NewerFormatError, numbered_saves, read_manifest

EPISODES, PROGRESS = "episodes.csv", "progress.csv"
TRACKED_RUN = "mlflow-run.txt"


class RunFolder:
    def __init__(self, path: Path, mirror: Mirror | None, logger: logging.Logger) -> None:
        folders.check_writable(path)
        self.path, self._mirror, self._logger = path, mirror, logger
        self._lock = filelock.FileLock(path / ".lock", thread_local=False)
        self.replay = ReplayFolder(path / "replay", logger)
        self._unwritten: dict[str, Callable[[], None]] = {}
        self._columns: dict[str, Sequence[str]] = {}
        self._new_rows: dict[str, bytearray] = {}
        self.new_checkpoints: list[Path] = []  # Written, and not yet announced.
        self._retry_at = 0.0
        self.write_error: OSError | None = None

    def lock(self) -> None:
        """Create the folder if need be, and keep other trainers out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_locked:
            try:
                self._lock.acquire(timeout=1)
            except filelock.Timeout:
                raise ValueError(
                    f"Another trainer is using {self.path}. Stop it, or choose another outdir."
                ) from None

    def claim(self) -> None:
        """Lock a folder that did not exist at the start, unless another run has taken it since."""
        if not self._lock.is_locked:
            self.lock()
            self.require_no_run()

    def require_no_run(self) -> None:
        if holds_run(self.path):
            raise ValueError(
                f"{self.path} already holds a run. Pass resume=True to go on with it, "
                "or choose another outdir."
            )

    def unlock(self) -> None:
        self._lock.release(force=True)

    def read_scores(self) -> str:
        path = self.path / SCORES
        return path.read_text(encoding="utf-8-sig") if path.exists() else ""

    def saved_score(self, name: str) -> float | None:
        """The score that `best` or `successful` earned. None if that save is absent or damaged."""
        folder = folders.locate_folder(self.path / name)
        try:
            if folder.exists():
                read_save(folder)
            return read_manifest(folder).get("score")
        except NewerFormatError:
            raise
        except ValueError as problem:
            self._logger.warning("Skipping %s/: %s", name, problem)
            return None

    def begin(self, step: int, scores: str, progress_columns: Sequence[str]) -> None:
        """Drop what an earlier call logged past `step`, and the remains of its unfinished saves."""
        folders.tidy(self.path)
        self.replay.tidy()
        self.write_file(SCORES, scores.encode())
        self._begin_table(EPISODES, ("step", "elapsed", "worker", "score", "length"), step)
        self._begin_table(PROGRESS, progress_columns, step)
        if self._mirror:
            self._mirror.notify()

    def finish_uploads(self, signals: Signals) -> None:
        if self._mirror:
            self._mirror.close(signals)

    def add_episodes(self, elapsed: float, worker: int, games: Iterable[Sequence[float]]) -> None:
        """Each game is its step, its score and its length."""
        same = f"{elapsed},{worker}"
        rows = [f"{step},{same},{score},{length}\n" for step, score, length in games]
        self._add_rows(EPISODES, "".join(rows).encode())

    def add_progress(self, row: Mapping[str, float]) -> None:
        self._add_rows(PROGRESS, _line([row.get(x, math.nan) for x in self._columns[PROGRESS]]))

    def write_file(self, name: str, content: bytes) -> None:
        self._unwritten[name] = functools.partial(folders.replace_files, self.path, {name: content})

    def write_folder(self, name: str, files: Files) -> None:
        self._unwritten[name] = functools.partial(self._write_folder, name, files)

    def write_checkpoint(self, step: int, files: Files, keep: int) -> None:
        def write() -> None:
            self._write_folder(f"{step}_checkpoint", files)
            self.new_checkpoints.append(self.path / f"{step}_checkpoint")
            saves = numbered_saves(self.path)
            older = [path for at, path in saves if at < step and path.name.endswith("_checkpoint")]
            for path in older[keep - 1 :]:
                folders.remove_folder(path)

        self.flush()
        self._unwritten["checkpoint"] = write  # Supersedes one that could not be written.

    def flush(self, *, now: bool = False) -> None:
        """Carry out the writes, in order. Sets `write_error` while any is left."""
        if not now and time.monotonic() < self._retry_at:
            return
        failure = None
        for name, write in list(self._unwritten.items()):
            try:
                write()
                del self._unwritten[name]
            except OSError as error:
                failure = failure or error
        if failure:
            self._retry_at = time.monotonic() + SECONDS_BETWEEN_TRIES
            if not self.write_error and not now:
                self._logger.warning(
                    "Cannot write to %s: %s. Training goes on, and saving is tried again.",
                    self.path,
                    failure.strerror or failure,
                )
        self.write_error = failure
        self.replay.flush(now=now)  # Last, so that the weights get what room there is.

    def is_written(self, name: str) -> bool:
        return name not in self._unwritten

    def _write_folder(self, name: str, files: Files) -> None:
        folders.replace_folder(self.path / name, files)
        if self._mirror:
            self._mirror.notify()

    def _begin_table(self, name: str, columns: Sequence[str], step: int) -> None:
        path = self.path / name
        rows = bytearray()
        with path.open("rb") if path.exists() else io.BytesIO() as file:
            header = file.readline()
            file.seek(0)
            for line in file:
                rows += line if _is_row_up_to(line, step) else b""
        if rows and header.startswith(b"step,"):  # Those rows fit their own header.
            columns = header.decode(errors="replace").strip().split(",")
        self._columns[name], self._new_rows[name] = columns, bytearray()
        self.write_file(name, _line(columns) + rows)

    def _add_rows(self, name: str, rows: bytes) -> None:
        self._new_rows[name] += rows
        self._unwritten.setdefault(f"rows of {name}", functools.partial(self._append_rows, name))

    def _append_rows(self, name: str) -> None:
        if not self.is_written(name):
            raise self.write_error or OSError(f"{name} could not be started")
        rows = self._new_rows[name]
        with (self.path / name).open("ab", buffering=0) as file:
            while rows:  # A full disk may take only a part.
                del rows[: file.write(rows)]


def holds_run(path: Path) -> bool:
    return holds_results(path) or any(path.glob("replay/*.npz"))


def holds_results(path: Path) -> bool:
    """Whether the folder has a save or a score. Logs that end at their headers are neither."""
    has_save = any((path / name).exists() for name in (MANIFEST, "best", "successful"))
    has_rows = _has_rows(path / SCORES) or _has_rows(path / EPISODES)
    return has_save or has_rows or bool(numbered_saves(path))


def _has_rows(table: Path) -> bool:
    if not table.is_file():
        return False
    with table.open("rb") as file:
        return not file.readline().startswith(b"step") or bool(file.read(1))


def _line(cells: Sequence[object]) -> bytes:
    return f"{','.join(map(str, cells))}\n".encode()


def _is_row_up_to(row: bytes, step: int) -> bool:
    with contextlib.suppress(ValueError):
        return row.endswith(b"\n") and int(row.split(b",")[0]) <= step
    return False
