"""Starting, watching and ending worker processes."""

import contextlib
import multiprocessing.connection
import os
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

import torch.multiprocessing

from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import STARTING, STOPPING, SharedCounters, stall_seconds
from asyncrl.experiments.shared.signals import STACK_SIGNAL, held_for_child
from asyncrl.experiments.supervisor.fork_server import ForkServer
from asyncrl.experiments.supervisor.worker_main import WorkerArguments, worker_main
from asyncrl.experiments.workers.evaluator import Assignment

_POLL_SECONDS = 0.05
_LONGEST_TICK = 0.5
_MESSAGES_IN_A_PAUSE = 100  # A socket holds about 270 small messages.
SECONDS_TO_CLOSE = 30


class _Child:
    def __init__(self, process: Any, inbox: socket.socket, stacks: socket.socket) -> None:
        self.process, self.inbox, self.stacks = process, messages.Inbox(inbox), stacks
        self._stack = b""
        self.ready = False
        self.has_reported_end = False
        self.heartbeat, self.quiet_seconds = 0, 0.0

    def read_stack(self, wait: float = 0) -> str:
        """What faulthandler has written. It blocks, even in a crash, unless this keeps reading."""
        self.stacks.settimeout(wait)
        with contextlib.suppress(OSError):
            while chunk := self.stacks.recv(1 << 16):
                self._stack = self._stack[-(1 << 16) :] + chunk
                self.stacks.settimeout(0.1)
        return f"\n\n{self._stack.decode(errors='replace')}" if self._stack else ""

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()
        self.inbox.connection.close()
        self.stacks.close()


class Pool:
    """The live workers. Each one's messages end with Finished, Refused or Failed."""

    def __init__(self, job: Job, counters: SharedCounters) -> None:
        self._job, self._counters = job, counters
        self._children: dict[int, _Child] = {}
        self._last_tick, self._pause = time.monotonic(), 0.0
        self._fork_server: ForkServer | None = None

    def __len__(self) -> int:
        return len(self._children)

    def __contains__(self, index: int) -> bool:
        return index in self._children

    def prepare_restarts(self) -> None:
        """Call this before any thread starts."""

        def replace(assignment: Assignment, outbox: socket.socket, stacks: socket.socket) -> None:
            worker_main(WorkerArguments(self._job, self._counters, assignment), outbox, stacks, [])

        if self._job.settings.restarts and self._job.forks:
            self._fork_server = ForkServer(replace, self._sockets())

    def start(self, assignment: Assignment) -> None:
        method = self._job.settings.start_method
        context: Any = torch.multiprocessing.get_context(method)
        if method != "fork" and os.name == "posix":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # Starting it would unblock the held signals.
        (inbox, outbox), (stacks, stacks_out) = socket.socketpair(), socket.socketpair()
        ours = [inbox, stacks, *self._sockets()]
        arguments = WorkerArguments(self._job, self._counters, assignment)
        process = context.Process(
            target=worker_main,
            args=(arguments, outbox, stacks_out, ours if method == "fork" else []),
            name=f"asyncrl-worker-{assignment.number}",
        )
        with outbox, stacks_out, held_for_child():
            try:
                server = self._fork_server
                if served := server and server.start(assignment, outbox, stacks_out):
                    process = served
                else:
                    process.start()
            except BaseException:
                inbox.close()
                stacks.close()
                raise
            self._children[assignment.number] = _Child(process, inbox, stacks)

    def poll(self, longest_pause: float = 0) -> Iterator[tuple[int, Any]]:
        """Wait briefly, and give the (worker, message) pairs that have come.

        To wake for each game would cost more than to play it. So after nothing but games, the next
        call lets messages gather for up to `longest_pause` seconds.
        """
        if (pause := self._last_tick + self._pause - time.monotonic()) > 0:
            time.sleep(pause)
        children = list(self._children.items())
        sources = [c.inbox.connection for _, c in children if c.inbox.is_open]
        sentinels = [c.process.sentinel for _, c in children if c.process.sentinel is not None]
        multiprocessing.connection.wait(sources + sentinels, _POLL_SECONDS)
        # Time in which this process did not run either, such as a laptop's sleep, is no stall.
        now = time.monotonic()
        tick, self._last_tick = min(now - self._last_tick, _LONGEST_TICK), now
        most, are_games = 0, True
        for index, child in children:
            received = self._check(index, child, tick)
            most = max(most, len(received))
            are_games = are_games and all(map(_is_of_games, received))
            if received and all(type(x) is messages.GameEnded for x in received):
                received = [messages.GamesEnded(received)]
            for message in received:
                yield index, message
        self._pause = 0.0
        if most and are_games:
            self._pause = min(longest_pause, tick * _MESSAGES_IN_A_PAUSE / most)

    def remove(self, index: int, seconds: float) -> None:
        """Let a worker that has reported its end exit, or else kill it."""
        if child := self._children.get(index):
            child.process.join(seconds)
            self._children.pop(index).end()

    def kill_all(self) -> None:
        self._counters.phase[0] = STOPPING
        for child in self._children.values():
            child.process.kill()
        while self._children:
            self._children.popitem()[1].end()
        if self._fork_server:
            self._fork_server.close()

    def _sockets(self) -> list[socket.socket]:
        return [x for c in self._children.values() for x in (c.inbox.connection, c.stacks)]

    def _check(self, index: int, child: _Child, tick: float) -> list[Any]:
        exit_code = child.process.exitcode  # Before reading, so that no last message is missed.
        received, stack = child.inbox.read(), child.read_stack()
        for message in received:
            child.ready |= isinstance(message, messages.Ready)
            if isinstance(message, messages.Finished | messages.Refused | messages.Failed):
                child.has_reported_end = True
        heartbeat = self._counters.heartbeats[index]
        waits_for_others = child.ready and self._counters.phase[0] == STARTING
        if received or heartbeat != child.heartbeat or waits_for_others:
            child.heartbeat, child.quiet_seconds = heartbeat, 0.0
        else:
            child.quiet_seconds += tick

        if exit_code is not None and not received:
            if not child.has_reported_end:
                received.append(messages.Failed(describe_exit(exit_code) + stack))
        elif child.quiet_seconds <= self._timeout(child):
            return received
        elif not child.has_reported_end:
            received.append(messages.Failed(self._describe_stall(child)))
        self._children.pop(index).end()
        return received

    def _timeout(self, child: _Child) -> float:
        return SECONDS_TO_CLOSE if child.has_reported_end else stall_seconds(self._job, child.ready)

    def _describe_stall(self, child: _Child) -> str:
        stack = ""
        if STACK_SIGNAL is not None:
            os.kill(child.process.pid, STACK_SIGNAL)
            stack = child.read_stack(wait=1)
        seconds = self._timeout(child)
        return f"stalled: it took no step for {seconds:g} s (see stall_timeout).{stack}"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}."
    names = {number.value: number.name for number in signal.Signals}
    hint = " The system may have run out of memory." if names.get(-code) == "SIGKILL" else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}.{hint}"


def _is_of_games(message: Any) -> bool:
    if isinstance(message, messages.Relayed):
        return all(map(_is_of_games, message.messages))
    return isinstance(message, messages.OF_GAMES)
