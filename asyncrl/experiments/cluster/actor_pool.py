"""A run's actors on Ray: start them, hear from them, and replace those that are lost."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import asyncrl
from asyncrl.checks import MAX_ACTORS
from asyncrl.errors import MisfitError, WorkerError
from asyncrl.experiments.cluster.actor import Actor
from asyncrl.experiments.cluster.tasks import Report, Task, pack
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.workers.worker import Assignment
from asyncrl.utils.seeds import derive_seed

_logger = logging.getLogger("asyncrl.experiments")
_SECONDS_FOR_NODES = 10  # To join, if there are too few at the start.
_SECONDS_BETWEEN_COUNTS = 2
_SECONDS_TO_START = 120  # At least, since starting may mean importing and compiling.
_SECONDS_TO_CLOSE = 2
_MOST_LOSSES_IN_A_ROW = 5


@dataclasses.dataclass
class Member:
    """Attributes `steps` and `evaluations` are those that it has been given, and not finished."""

    number: int
    handle: Any
    steps: range = range(0)
    evaluations: dict[int, messages.Files] = dataclasses.field(default_factory=dict)
    is_placed: bool = False
    is_ready: bool = False
    idle_since: float | None = None
    version: int = -1
    heartbeat: int = 0
    moved_at: float = 0.0


class ActorPool:
    """Each actor has at most one call under way, so nothing queues up inside Ray."""

    def __init__(
        self,
        ray: Any,
        job: Job,
        assignment: Assignment,
        first_step: int,
        on_report: Callable[[Member, Report, bool], None],
        on_loss: Callable[[Member], None],
    ) -> None:
        self._ray, self._job, self._assignment, self._first_step = ray, job, assignment, first_step
        self._on_report, self._on_loss = on_report, on_loss
        self._class = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_make_host())
        self._members: dict[int, Member] = {}
        self._calls: dict[Any, Member] = {}
        self._starts: collections.Counter[int] = collections.Counter()
        self._losses: collections.Counter[int] = collections.Counter()
        self._failures, self._next_count, self._pickled_job = 0, 0.0, None

    @property
    def is_ready(self) -> bool:
        return all(member.is_ready for member in self._members.values())

    @property
    def is_busy(self) -> bool:
        return any(member.is_ready for member in self._calls.values())

    def require_room(self, is_local: bool) -> None:
        wanted, deadline = self._job.settings.processes or 1, time.monotonic() + _SECONDS_FOR_NODES
        while (cpus := self._count_cpus()) < wanted:
            if time.monotonic() > deadline:
                raise MisfitError(
                    f"{wanted} actors need a CPU each, but the cluster has {cpus}. Add nodes, ask "
                    "for fewer workers, or leave their number out to use whatever there is."
                )
            time.sleep(0.2)
        nodes = sum(node["Alive"] for node in self._ray.nodes())
        where = "this machine" if is_local else f"{nodes} node{'s' * (nodes != 1)}"
        _logger.info("Starting %d actors on %s.", self._job.settings.processes or cpus, where)

    def idle(self) -> list[Member]:
        """Those that have waited longest come first."""
        waiting = [x for x in self._members.values() if x.idle_since is not None]
        return sorted(waiting, key=lambda member: member.idle_since or 0)

    def give(self, member: Member, task: Task, weights: Any) -> None:
        """`weights` is a reference, which Ray resolves on the actor's node."""
        is_new, member.version = task.version != member.version, task.version
        member.steps, member.evaluations = task.steps, dict(task.evaluations)
        member.idle_since, member.moved_at = None, time.monotonic()
        self._calls[member.handle.call.remote("play", task, weights if is_new else None)] = member

    def listen(self, seconds: float) -> None:
        self._grow()
        if not self._calls:
            time.sleep(seconds)
            return
        done, rest = self._ray.wait(list(self._calls), timeout=seconds)
        if done and len(rest) > 1:
            done += self._ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for call in done:
            member = self._calls.pop(call)
            try:
                answer = self._ray.get(call)
            except self._ray.exceptions.RayTaskError as error:
                self._fail(member, f"raised an exception:\n\n{error}")
            except self._ray.exceptions.RayError as error:
                self._lose(member, error)
            else:
                (self._hear if member.is_placed else self._welcome)(member, answer)

    def close(self) -> None:
        calls = [x.handle.call.remote("close") for x in self._members.values() if x.is_ready]
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_CLOSE)

    def _count_cpus(self) -> int:
        return min(int(self._ray.cluster_resources().get("CPU", 0)), MAX_ACTORS)

    def _grow(self) -> None:
        """An actor that finds no free CPU waits in Ray for a node to join."""
        if time.monotonic() < self._next_count:
            return
        self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        if (wanted := self._job.settings.processes or self._count_cpus()) > len(self._members):
            self._pickled_job = self._ray.put(
                pack((_for_actors(self._job, wanted), self._first_step))
            )
            for number in range(len(self._members), wanted):
                self._add(number)

    def _add(self, number: int) -> None:
        self._members[number] = member = Member(number, self._class.remote())
        self._calls[member.handle.versions.remote()] = member

    def _welcome(self, member: Member, answer: tuple[str, str | None]) -> None:
        (node, version), own = answer, asyncrl.__version__
        if version != own:
            found = f"asyncrl {version}" if version else "no asyncrl"
            raise MisfitError(
                f"The node {node} has {found}, but this is {own}. Install {own} there."
            )
        number, self._starts[member.number] = member.number, self._starts[member.number] + 1
        seed = derive_seed(
            self._assignment.seed, self._job.settings.seed_of(number), number, self._starts[number]
        )
        assignment = Assignment(number, seed, {}, [], self._assignment.elapsed)
        member.is_placed, member.moved_at = True, time.monotonic()
        self._calls[member.handle.call.remote("start", self._pickled_job, assignment)] = member

    def _hear(self, member: Member, report: Report) -> None:
        now, has_moved = time.monotonic(), report.heartbeat != member.heartbeat
        member.heartbeat, member.moved_at = report.heartbeat, now if has_moved else member.moved_at
        if report.step in member.steps:
            member.steps = range(report.step + 1, member.steps.stop)
        endings = [x for x in report.messages if isinstance(x, messages.Failed | messages.Refused)]
        received = [
            x for x in report.messages if not isinstance(x, messages.Failed | messages.Refused)
        ]
        self._on_report(member, report._replace(messages=received), has_moved)
        member.is_ready |= any(isinstance(x, messages.Ready) for x in received)
        timeout = self._job.settings.stall_timeout or float("inf")
        timeout = timeout if member.is_ready else max(timeout, _SECONDS_TO_START)
        if endings and isinstance(endings[0], messages.Refused):
            raise MisfitError(endings[0].reason)
        if endings:
            self._fail(member, endings[0].reason)
        elif report.is_idle:
            member.idle_since = now
            self._losses[member.number] *= member.version < 0
        elif now > member.moved_at + timeout:
            self._fail(member, f"stalled: it took no step for {timeout:g} s (see stall_timeout).")
        else:
            self._calls[member.handle.call.remote("report")] = member

    def _fail(self, member: Member, reason: str) -> None:
        """It was the user's code, so it counts as a restart."""
        report, limit = f"Actor {member.number} {reason.rstrip()}", self._job.settings.restarts
        if self._failures == limit or not any(x.is_ready for x in self._members.values()):
            raise WorkerError(report)
        self._failures += 1
        _logger.warning("%s\nRestart %d of %d.", report, self._failures, limit)
        self._replace(member)

    def _lose(self, member: Member, error: Exception) -> None:
        self._losses[member.number] += 1
        if (losses := self._losses[member.number]) == _MOST_LOSSES_IN_A_ROW:
            raise WorkerError(f"Actor {member.number} was lost {losses} times in a row: {error}")
        _logger.warning("Actor %d was lost. It is replaced when a CPU is free.", member.number)
        _logger.debug("%s", error)
        self._replace(member)

    def _replace(self, member: Member) -> None:
        self._ray.kill(member.handle)
        self._on_loss(member)
        self._add(member.number)


def _for_actors(job: Job, count: int) -> Job:
    agent = job.agent.make_remote_actor()
    agent.actor_count = count
    return dataclasses.replace(job, agent=agent, remote_actors=count)


def _make_host() -> type:
    """A class that travels whole, so that it runs even where asyncrl is absent or another one."""
    module, name = Actor.__module__, Actor.__name__

    class AsyncrlActor:
        _actor: Any = None

        def versions(self) -> tuple[str, str | None]:
            import importlib
            import socket

            try:
                return socket.gethostname(), importlib.import_module("asyncrl").__version__
            except ImportError:
                return socket.gethostname(), None

        def call(self, method: str, *arguments: Any) -> Any:
            import importlib

            self._actor = self._actor or getattr(importlib.import_module(module), name)()
            return getattr(self._actor, method)(*arguments)

    return AsyncrlActor
