"""Signals ask the supervisor to save. Workers leave them to it."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, Self

# Windows has neither.
SAVE_SIGNAL = getattr(signal, "SIGUSR1", None)
STACK_SIGNAL = getattr(signal, "SIGUSR2", None)
_HANDLED = [signal.SIGINT, signal.SIGTERM, *filter(None, [SAVE_SIGNAL])]
# Launchers such as `timeout` deliver one interrupt twice: to the process, and to its group.
_ECHO_SECONDS = 0.1
SECONDS_TO_STOP = 3  # For a blocked env.
_PR_SET_PDEATHSIG = 1


class Interrupted(BaseException):
    """Raised inside an env that has not returned in time after a signal."""


class Signals:
    """While open, notes signals for the supervisor's loop. Only the main thread gets any.

    Attributes:
        is_overdue, may_interrupt: While both are set, the next signal raises `Interrupted`.
    """

    def __init__(self) -> None:
        self.stop: int | None = None
        self.save = self.is_overdue = self.may_interrupt = False
        self._echo_ends = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _HANDLED:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def handles(self, number: int) -> bool:
        return number in self._previous

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == SAVE_SIGNAL:
            self.save = True
        elif self.is_overdue:
            self.is_overdue = False
            if self.may_interrupt:
                raise Interrupted
        elif self.stop is None:
            self._echo_ends = time.monotonic() + _ECHO_SECONDS
            self.stop = number
        elif number == signal.SIGINT and time.monotonic() > self._echo_ends:
            raise KeyboardInterrupt


def pass_on(number: int) -> NoReturn:
    """End the call as the signal would have, had the trainer not held it back."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    signal.raise_signal(number)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def held_for_child() -> Iterator[None]:
    """Block the signals, so that a child started here meets none before it is ready."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_with_parent() -> None:
    """On Linux, be killed when the parent dies, even while native code holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def leave_signals_to_supervisor() -> None:
    """Terminals and job schedulers signal the whole process group."""
    worker = os.getpid()

    # Not SIG_IGN, which an env's own subprocesses would inherit, so that it could not end them.
    def ignore(number: int, _: FrameType | None) -> None:
        if os.getpid() != worker and number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _HANDLED:
        signal.signal(number, ignore)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
