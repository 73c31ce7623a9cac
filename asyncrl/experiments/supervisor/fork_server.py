"""Fork replacement workers from a process that has no threads.

A child inherits the locks that other threads hold, and can then hang for ever. Once a run has
begun, the mirror, TensorBoard, hooks and callbacks may all have threads in the supervisor.
"""

import contextlib
import multiprocessing
import signal
import socket
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from asyncrl.experiments.shared.signals import (
    exit_with_parent,
    held_for_child,
    leave_signals_to_supervisor,
)


class ForkServer:
    """A copy of this process as it is now.

    Args:
        target: Called in each child as (argument, *sockets).
        inherited: Sockets for the copy to close.
    """

    def __init__(self, target: Callable[..., None], inherited: Sequence[socket.socket]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve,
            args=(target, theirs, [self._connection, *inherited]),
            name="asyncrl-fork-server",
        )
        with theirs, held_for_child():
            self._process.start()

    def start(self, argument: Any, *sockets: socket.socket) -> "ServedProcess | None":
        """None if the server has been killed."""
        try:
            self._connection.send((None, "start", (argument, len(sockets))))
            for each in sockets:
                reduction.send_handle(self._connection, each.fileno(), self._process.pid)
            return ServedProcess(self, self._connection.recv())
        except (OSError, EOFError):
            return None

    def ask(self, pid: int, method: str, *arguments: Any) -> int | None:
        """Call a method of a child's `Process`, and return its exit code."""
        try:
            self._connection.send((pid, method, arguments))
            return self._connection.recv()
        except (OSError, EOFError):  # Its children have died with it.
            return -signal.SIGKILL

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._connection.close()


class ServedProcess:
    """The part of `multiprocessing.Process` that the pool uses."""

    sentinel = None

    def __init__(self, server: ForkServer, pid: int) -> None:
        self._server, self.pid = server, pid

    @property
    def exitcode(self) -> int | None:
        return self._server.ask(self.pid, "is_alive")

    def join(self, seconds: float | None = None) -> None:
        self._server.ask(self.pid, "join", seconds)

    def kill(self) -> None:
        self._server.ask(self.pid, "kill")

    def close(self) -> None:
        self._server.ask(self.pid, "close")


def _serve(target: Callable[..., None], connection: Connection, inherited: Sequence[Any]) -> None:
    exit_with_parent()
    leave_signals_to_supervisor()
    for each in inherited:
        each.close()
    children: dict[int | None, Any] = {}

    def run_child(*arguments: Any) -> None:
        connection.close()
        target(*arguments)

    def start(argument: Any, count: int) -> int | None:
        sockets = [socket.socket(fileno=reduction.recv_handle(connection)) for _ in range(count)]
        context = multiprocessing.get_context("fork")
        child = context.Process(target=run_child, args=(argument, *sockets))
        child.start()
        for each in sockets:
            each.close()
        children[child.pid] = child
        return child.pid

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pid, method, arguments = connection.recv()
            if method == "start":
                connection.send(start(*arguments))
            elif method == "close":
                connection.send(children.pop(pid).close())
            else:
                getattr(children[pid], method)(*arguments)
                connection.send(children[pid].exitcode)
