"""DQN's replay on disk: `replay/transitions-<last serial>.npz`, and `replay/state.npz`.

Files come as transitions do and go as they are overwritten, so no save has gigabytes to write.
"""

import logging
import re
import time
from pathlib import Path

from asyncrl.experiments.shared.messages import ReplayFile
from asyncrl.experiments.store.replay_files import SECONDS_BETWEEN_FILES, ReplayFolder
from asyncrl.replay_buffers import ReplayBuffer
from asyncrl.replay_buffers.transition_file import encode_transitions, part_length

_NAME = re.compile(r"transitions-(\d+)\.npz")
_STATE = "state.npz"


def load_transitions(buffer: ReplayBuffer, folder: ReplayFolder, logger: logging.Logger) -> bool:
    """Replace the buffer's contents with the folder's, if it has any."""
    files = [path for _, path in _list(folder)]
    state = [path for path in [folder.path / _STATE] if path.exists()]
    if files:
        buffer._load(files + state, skip=lambda x: logger.warning("Skipping some replay: %s", x))
    return bool(files)


class TransitionJournal:
    """Runs in the caller's process, which reads the buffer's shared memory itself."""

    def __init__(self, buffer: ReplayBuffer, folder: ReplayFolder) -> None:
        self._buffer, self._folder = buffer, folder
        self._due = time.monotonic() + SECONDS_BETWEEN_FILES
        store, found = buffer._find_store(), [last for last, _ in _list(folder)]
        count = 0 if store is None else store.transitions.count
        self._files = [last for last in found if last <= count]
        self._saved = count if self._files else 0
        for last in found[len(self._files) :]:  # Unreadable, and about to be numbered again.
            folder.note(ReplayFile(_name(last), None))

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save(with_state=False)

    def save(self, with_state: bool = True) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN_FILES
        if (store := self._buffer._find_store()) is None:
            return
        (first, stop), length = store.span(), part_length(store)
        for start in range(max(first, self._saved + 1), stop, length):
            serials = range(start, min(start + length, stop))
            self._saved = serials[-1]
            self._files.append(self._saved)
            self._write(_name(self._saved), encode_transitions(store, serials, False))
        while self._files and self._files[0] < first:
            self._write(_name(self._files.pop(0)), None)
        if with_state:
            self._write(_STATE, encode_transitions(store, range(stop, stop), True))
            self._folder.flush(now=True)

    def _write(self, name: str, content: bytes | None) -> None:
        self._folder.note(ReplayFile(name, content))
        self._folder.flush()


def _name(last: int) -> str:
    return f"transitions-{last}.npz"


def _list(folder: ReplayFolder) -> list[tuple[int, Path]]:
    matches = [(_NAME.fullmatch(path.name), path) for path in folder.path.glob("*.npz")]
    return sorted((int(match[1]), path) for match, path in matches if match)
