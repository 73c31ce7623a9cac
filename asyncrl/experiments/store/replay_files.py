"""A run's replay on disk, as files in `replay/` that each hold what was new at the time.

Files come as experience does and go as it is evicted, so no save has gigabytes to write.
"""

import abc
import contextlib
import itertools
import logging
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.config import RunConfig
from asyncrl.errors import MisfitError
from asyncrl.experiments.shared.messages import ReplayFile
from asyncrl.memory.limit import require_room
from asyncrl.replay_buffers import EpisodicReplayBuffer, ReplayBuffer
from asyncrl.replay_buffers.episode import stack_axis
from asyncrl.replay_buffers.file import encode_episodes, read_episodes
from asyncrl.replay_buffers.transition_file import encode_transitions, part_length
from asyncrl.storage.folders import replace_file
from asyncrl.storage.saved_agent import NewerFormatError
from asyncrl.trees import leaves

_logger = logging.getLogger(__name__)
_NAME = re.compile(r"(\d+)-(\d+)\.npz")
_TRANSITIONS = re.compile(r"transitions-(\d+)\.npz")
_STATE = "state.npz"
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

    def transition_files(self) -> list[tuple[int, Path]]:
        """Each with its last serial, oldest first."""
        matches = [(_TRANSITIONS.fullmatch(path.name), path) for path in self.path.glob("*.npz")]
        return sorted((int(match[1]), path) for match, path in matches if match)

    def redistribute(self, workers: int) -> bool:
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
                    replace_file(self.path / name, content)
                del self._unwritten[name]
            except OSError as error:
                failure = failure or error
        return failure

    def _list(self) -> list[tuple[int, int, Path]]:
        matches = [(_NAME.fullmatch(path.name), path) for path in self.path.glob("*.npz")]
        return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)


class ReplayJournal(abc.ABC):
    """Sends a file for what is new in a buffer, and deletes those whose contents have gone.

    A buffer's episodes or transitions have serial numbers, which count from 1.
    """

    def __init__(self, send: Callable[[ReplayFile], None]) -> None:
        self._send = send
        self._files: deque[tuple[str, int]] = deque()  # Each with its last serial.
        self._saved = 0
        self._due = time.monotonic() + SECONDS_BETWEEN_FILES

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save_new()

    def save(self) -> None:
        self._save_new()

    def _save_new(self) -> None:
        self._due, held = time.monotonic() + SECONDS_BETWEEN_FILES, self._serials()
        if new := range(max(held.start, self._saved + 1), held.stop):
            for file, last in self._encode(new):
                self._saved = last
                self._files.append((file.name, last))
                self._send(file)
        while self._files and self._files[0][1] < held.start:
            self._send(ReplayFile(self._files.popleft()[0], None))

    @abc.abstractmethod
    def _serials(self) -> range:
        """Of what the buffer holds."""

    @abc.abstractmethod
    def _encode(self, serials: range) -> Iterator[tuple[ReplayFile, int]]:
        """Files for the newest of those, each with its last serial."""


class EpisodeJournal(ReplayJournal):
    """For one worker's buffer, which it first fills from that worker's `<number>-<worker>.npz`."""

    def __init__(
        self,
        buffer: EpisodicReplayBuffer,
        worker: int,
        files: list[Path],
        send: Callable[[Any], None],
    ) -> None:
        super().__init__(send)
        self._buffer, self._worker = buffer, worker
        self._number = int(files[-1].name.partition("-")[0]) if files else 0
        buffer.stop_all_episodes()
        if files:
            buffer.clear()
        for path in files:
            try:
                buffer.extend(read_episodes(path))
            except NewerFormatError as error:
                raise MisfitError(str(error)) from error
            except ValueError as problem:
                _logger.warning("Skipping some replay: %s", problem)
            self._saved = self._serials().stop - 1
            self._files.append((path.name, self._saved))

    def close(self) -> None:
        self._buffer.stop_all_episodes()
        with contextlib.suppress(OSError):  # The supervisor has gone.
            self.save()

    def _serials(self) -> range:
        first = self._buffer.evicted + 1
        return range(first, first + self._buffer.n_episodes)

    def _encode(self, serials: range) -> Iterator[tuple[ReplayFile, int]]:
        new = list(itertools.islice(reversed(self._buffer.episodes), len(serials)))[::-1]
        self._number += 1
        yield ReplayFile(f"{self._number}-{self._worker}.npz", encode_episodes(new)), serials[-1]


class TransitionJournal(ReplayJournal):
    """For DQN's shared buffer, in the caller's process: `transitions-<last serial>.npz`."""

    def __init__(self, buffer: ReplayBuffer, folder: ReplayFolder) -> None:
        super().__init__(self._write)
        self._buffer, self._folder = buffer, folder
        stop = self._serials().stop
        for last, path in folder.transition_files():
            if last < stop:
                self._files.append((path.name, last))
                self._saved = stop - 1
            else:  # Unreadable, and about to be numbered again.
                folder.note(ReplayFile(path.name, None))

    def save(self) -> None:
        """With the priorities and the held states."""
        self._save_new()
        if (store := self._buffer.find_store()) is not None:
            stop = self._serials().stop
            self._write(ReplayFile(_STATE, encode_transitions(store, range(stop, stop), True)))
            self._folder.flush(now=True)

    def _serials(self) -> range:
        store = self._buffer.find_store()
        return range(1, 1) if store is None else range(*store.span())

    def _encode(self, serials: range) -> Iterator[tuple[ReplayFile, int]]:
        store = self._buffer.find_store()
        assert store is not None
        for start in range(0, len(serials), length := part_length(store)):
            part = serials[start : start + length]
            content = encode_transitions(store, part, False)
            yield ReplayFile(f"transitions-{part[-1]}.npz", content), part[-1]

    def _write(self, file: ReplayFile) -> None:
        self._folder.note(file)
        self._folder.flush()


def load_transitions(buffer: ReplayBuffer, folder: ReplayFolder, logger: logging.Logger) -> bool:
    """Replace the buffer's contents with the folder's, if it has any."""
    files = [path for _, path in folder.transition_files()]
    state = [path for path in [folder.path / _STATE] if path.exists()]
    if files:
        buffer.load_parts(files + state, lambda x: logger.warning("Skipping some replay: %s", x))
    return bool(files)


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
