"""A run's replay on disk: `replay/<number>-<worker>.npz`, each holding a few new episodes.

Files come as episodes finish and go as they are evicted, so no save has gigabytes to write.
"""

import contextlib
import itertools
import logging
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.config import RunConfig
from asyncrl.errors import MisfitError
from asyncrl.experiments.shared.messages import ReplayFile
from asyncrl.memory.limit import require_room
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.replay_buffers.episode import stack_axis
from asyncrl.replay_buffers.file import encode_episodes, read_episodes
from asyncrl.storage.folders import replace_files
from asyncrl.storage.saved_agent import NewerFormatError
from asyncrl.trees import leaves

_logger = logging.getLogger(__name__)
_NAME = re.compile(r"(\d+)-(\d+)\.npz")
SECONDS_BETWEEN_FILES = 10
SECONDS_BETWEEN_TRIES = 5


class ReplayFolder:
    """The supervisor's side. A write that fails is kept and tried again, until it is evicted."""

    def __init__(self, path: Path, logger: logging.Logger) -> None:
        self.path, self._logger = path, logger
        self._unwritten: dict[str, bytes | None] = {}
        self._retry_at = 0.0

    def files(self, worker: int) -> list[Path]:
        return [path for _, owner, path in self._list() if owner == worker]

    def deal(self, workers: int) -> bool:
        """Share the files out again if the number of workers changed. Returns whether any exist."""
        files = self._list()
        if {owner for _, owner, _ in files} != set(range(workers)):
            for i, (_, _, path) in enumerate(files):
                path.rename(self.path / f"{files[-1][0] + 1 + i}-{i % workers}.npz")
        return bool(files)

    def tidy(self) -> None:
        for leftover in self.path.glob(".*.asyncrl-new"):
            leftover.unlink(missing_ok=True)

    def note(self, file: ReplayFile) -> None:
        self._unwritten[file.name] = file.content

    def flush(self, *, now: bool = False) -> None:
        if not now and time.monotonic() < self._retry_at:
            return
        error = self._write()
        if error and now:  # There may be no later chance.
            error = self._write()
        if error:
            if not self._retry_at:
                cause = error.strerror or error
                self._logger.warning("Cannot save replay: %s. Saving is tried again.", cause)
            self._retry_at = time.monotonic() + SECONDS_BETWEEN_TRIES

    def discard(self) -> None:
        self._unwritten.clear()
        shutil.rmtree(self.path, ignore_errors=True)

    def _write(self) -> OSError | None:
        """After a failure it only deletes, which may make room."""
        failure = None
        for name, content in list(self._unwritten.items()):
            try:
                if content is None:
                    (self.path / name).unlink(missing_ok=True)
                elif failure:
                    continue
                else:
                    replace_files(self.path, {name: content})
                del self._unwritten[name]
            except OSError as error:
                failure = failure or error
        return failure

    def _list(self) -> list[tuple[int, int, Path]]:
        matches = [(_NAME.fullmatch(path.name), path) for path in self.path.glob("*.npz")]
        return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)


class ReplayJournal:
    """A worker's side: fills its buffer from its files, and reports what comes and goes."""

    def __init__(
        self,
        buffer: EpisodicReplayBuffer,
        worker: int,
        files: list[Path],
        send: Callable[[Any], None],
    ) -> None:
        self._buffer, self._worker, self._send = buffer, worker, send
        self._files: deque[tuple[str, int]] = deque()  # With the count of episodes up to its end.
        self._number = int(files[-1].name.partition("-")[0]) if files else 0
        self._due = time.monotonic() + SECONDS_BETWEEN_FILES
        buffer._stop_all_episodes()
        if files:
            buffer._clear()
        for path in files:
            try:
                buffer._extend(read_episodes(path))
            except NewerFormatError as error:
                raise MisfitError(str(error)) from error
            except ValueError as problem:
                _logger.warning("Skipping some replay: %s", problem)
            self._files.append((path.name, self._count()))
        self._saved = self._count() if files else 0

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        buffer, self._due = self._buffer, time.monotonic() + SECONDS_BETWEEN_FILES
        new = list(itertools.islice(reversed(buffer._episodes), self._count() - self._saved))
        if new:
            self._number, self._saved = self._number + 1, self._count()
            self._files.append((f"{self._number}-{self._worker}.npz", self._saved))
            self._send(ReplayFile(self._files[-1][0], encode_episodes(new[::-1])))
        while self._files and self._files[0][1] <= buffer._evicted:
            self._send(ReplayFile(self._files.popleft()[0], None))

    def close(self) -> None:
        self._buffer._stop_all_episodes()
        with contextlib.suppress(OSError):  # The supervisor has gone.
            self.save()

    def _count(self) -> int:
        return self._buffer._evicted + self._buffer.n_episodes


def check_storable(obs: Any, space: Any) -> None:
    try:
        has_fixed_size = getattr(space, "is_np_flattenable", True)
    except NotImplementedError:  # A package's own kind of space, such as MiniGrid's mission.
        has_fixed_size = False
    if not has_fixed_size or not _is_plain(obs):
        raise MisfitError(
            f"Replay cannot store observations of {space}: it takes arrays of one size, in plain "
            "dicts and tuples. Convert them with gymnasium.wrappers.TransformObservation."
        )


def _is_plain(obs: Any) -> bool:
    if isinstance(obs, Mapping):
        return all(map(_is_plain, obs.values()))
    if isinstance(obs, tuple):
        return type(obs) is tuple and all(map(_is_plain, obs))
    return np.asarray(obs).dtype != object


def check_room(buffer: EpisodicReplayBuffer, obs: Any, settings: RunConfig) -> None:
    """Refuse a replay that cannot fit, even if every frame stack overlaps the last."""
    step_bytes = 0
    for array in map(np.asarray, leaves(obs)):
        axis = stack_axis(array)
        step_bytes += array.nbytes // (1 if axis is None else array.shape[axis])
    capacity = buffer.capacity or 0
    steps = min(capacity * settings.workers, settings.steps)
    require_room(step_bytes * steps, f"{settings.workers} x {capacity:,}")
