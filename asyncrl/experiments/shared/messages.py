"""What workers tell the supervisor, and the socket that carries it."""

import logging
import pickle
import socket
import struct
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.errors import MisfitError

Files = dict[str, bytes]
Numbers = dict[str, float]
Statistics = list[tuple[str, float]]


class Ready(NamedTuple):
    spaces: dict[str, str]
    columns: list[str]


class Noted(NamedTuple):
    metadata: dict[str, Any]  # For the agent's.


class GameBegan(NamedTuple):
    step: int
    info: Numbers


class GameEnded(NamedTuple):
    step: int
    score: float
    length: int
    success: bool | None
    info: Numbers


class GamesEnded(NamedTuple):
    """Games that ended in one step of a vector env. A message for each would cost too much."""

    games: list[GameEnded]


OF_GAMES = GameBegan, GameEnded, GamesEnded


class Measured(NamedTuple):
    """The means of the agent's sampled statistics since the last such message."""

    means: Numbers
    statistics: Statistics | None = None  # From a learner, whose actors cannot know them.
    cpu_seconds: float = 0.0  # That its process has spent meanwhile.


class Updated(NamedTuple):
    """What came of one process's updates."""

    made: int
    dropped: int
    problem: str | None


class StopAsked(NamedTuple):
    reason: str


class EvaluationBegan(NamedTuple):
    step: int
    files: Files


class EvaluationEnded(NamedTuple):
    step: int
    stats: dict[str, float]
    extra: Statistics
    info: Numbers
    deterministic: bool | None  # Which way played better, if both were tried.


class CheckpointDue(NamedTuple):
    step: int
    files: Files


class ReplayFile(NamedTuple):
    name: str
    content: bytes | None  # None: delete it


class Logged(NamedTuple):
    level: int
    text: str


class Profiled(NamedTuple):
    seconds: dict[str, float]
    steps: int
    pstats: bytes


class Relayed(NamedTuple):
    """From an actor on Ray."""

    actor: int
    messages: list[Any]


class GaveUp(NamedTuple):
    """A failure that no restart would mend."""

    reason: str


class Finished(NamedTuple):
    """The worker has nothing left to do but close its envs."""


class Refused(NamedTuple):
    """The agent and the env do not go together."""

    reason: str


class Failed(NamedTuple):
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failed":
        if isinstance(error, MisfitError):  # It explains itself.
            return cls(f"stopped: {error}")
        return cls(f"raised an exception:\n\n{''.join(traceback.format_exception(error))}")


_LENGTH = struct.Struct("!Q")


def send(connection: socket.socket, message: tuple[Any, ...]) -> None:
    body = pickle.dumps(message)
    connection.sendall(_LENGTH.pack(len(body)) + body)


def forward_logs(send: Callable[[Any], None]) -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(Logged(record.levelno, record.getMessage()))

    logger = logging.getLogger("asyncrl")
    logger.handlers, logger.propagate = [Handler()], False
    if not logger.isEnabledFor(logging.INFO):  # The supervisor's logger decides what is shown.
        logger.setLevel(logging.INFO)


class Inbox:
    """Reads without blocking, so a worker that stops in mid-message holds nobody up."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection, self.is_open = connection, True
        self._buffer = bytearray()

    def read(self) -> list[Any]:
        """The whole messages that have arrived. A busy sender cannot keep this going."""
        for _ in range(64):
            try:
                chunk = self.connection.recv(1 << 18)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            if not chunk:
                self.is_open = False
                break
            self._buffer += chunk
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
