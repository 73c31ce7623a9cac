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
from asyncrl.experiments.shared.counters import stall_seconds
from asyncrl.experiments.workers.evaluator import Assignment
from asyncrl.utils.seeds import derive_seed

_logger = logging.getLogger("asyncrl.experiments")
_SECONDS_FOR_NODES = 10  # To join, if there are too few at the start.
_SECONDS_BETWEEN_COUNTS = 2
_SECONDS_TO_CLOSE = 2
_MOST_LOSSES_IN_A_ROW = 5
_Ending = messages.Failed | messages.Refused


@dataclasses.dataclass
class ActorState:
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
        on_report: Callable[[ActorState, Report, bool], None],
        on_loss: Callable[[ActorState], None],
    ) -> None:
        self._ray, self._job, self._assignment, self._first_step = ray, job, assignment, first_step
        self._on_report, self._on_loss = on_report, on_loss
        self._class = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_make_host())
        self._actors: dict[int, ActorState] = {}
        self._calls: dict[Any, ActorState] = {}
        self._starts: collections.Counter[int] = collections.Counter()
        self._losses: collections.Counter[int] = collections.Counter()
        self._failures, self._next_count, self._pickled_job = 0, 0.0, None

    @property
    def is_ready(self) -> bool:
        return all(actor.is_ready for actor in self._actors.values())

    @property
    def is_busy(self) -> bool:
        return any(actor.is_ready for actor in self._calls.values())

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

    def idle(self) -> list[ActorState]:
        """Those that have waited longest come first."""
        waiting = [x for x in self._actors.values() if x.idle_since is not None]
        return sorted(waiting, key=lambda actor: actor.idle_since or 0)

    def give(self, actor: ActorState, task: Task, weights: Any) -> None:
        """`weights` is a reference, which Ray resolves on the actor's node."""
        is_new, actor.version = task.version != actor.version, task.version
        actor.steps, actor.evaluations = task.steps, dict(task.evaluations)
        actor.idle_since, actor.moved_at = None, time.monotonic()
        self._calls[actor.handle.call.remote("play", task, weights if is_new else None)] = actor

    def listen(self, seconds: float) -> None:
        self._grow()
        if not self._calls:
            time.sleep(seconds)
            return
        done, rest = self._ray.wait(list(self._calls), timeout=seconds)
        if done and len(rest) > 1:
            done += self._ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for call in done:
            actor = self._calls.pop(call)
            try:
                answer = self._ray.get(call)
            except self._ray.exceptions.RayTaskError as error:
                self._fail(actor, f"raised an exception:\n\n{error}")
            except self._ray.exceptions.RayError as error:
                self._lose(actor, error)
            else:
                (self._take_report if actor.is_placed else self._start)(actor, answer)

    def close(self) -> None:
        calls = [x.handle.call.remote("close") for x in self._actors.values() if x.is_ready]
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_CLOSE)

    def _count_cpus(self) -> int:
        return min(int(self._ray.cluster_resources().get("CPU", 0)), MAX_ACTORS)

    def _grow(self) -> None:
        """An actor that finds no free CPU waits in Ray for a node to join."""
        if time.monotonic() < self._next_count:
            return
        self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        if (wanted := self._job.settings.processes or self._count_cpus()) > len(self._actors):
            self._pickled_job = self._ray.put(
                pack((_for_actors(self._job, wanted), self._first_step))
            )
            for number in range(len(self._actors), wanted):
                self._add(number)

    def _add(self, number: int) -> None:
        self._actors[number] = actor = ActorState(number, self._class.remote())
        self._calls[actor.handle.versions.remote()] = actor

    def _start(self, actor: ActorState, answer: tuple[str, str | None]) -> None:
        (node, version), own = answer, asyncrl.__version__
        if version != own:
            found = f"asyncrl {version}" if version else "no asyncrl"
            raise MisfitError(
                f"The node {node} has {found}, but this is {own}. Install {own} there."
            )
        number, self._starts[actor.number] = actor.number, self._starts[actor.number] + 1
        seed = derive_seed(
            self._assignment.seed, self._job.settings.seed_of(number), number, self._starts[number]
        )
        assignment = Assignment(number, seed, {}, [], self._assignment.elapsed)
        actor.is_placed, actor.moved_at = True, time.monotonic()
        self._calls[actor.handle.call.remote("start", self._pickled_job, assignment)] = actor

    def _take_report(self, actor: ActorState, report: Report) -> None:
        now, has_moved = time.monotonic(), report.heartbeat != actor.heartbeat
        actor.heartbeat, actor.moved_at = report.heartbeat, now if has_moved else actor.moved_at
        if report.step in actor.steps:
            actor.steps = range(report.step + 1, actor.steps.stop)
        endings = [x for x in report.messages if isinstance(x, _Ending)]
        received = [x for x in report.messages if not isinstance(x, _Ending)]
        self._on_report(actor, report._replace(messages=received), has_moved)
        actor.is_ready |= any(isinstance(x, messages.Ready) for x in received)
        timeout = stall_seconds(self._job, actor.is_ready)
        if endings and isinstance(endings[0], messages.Refused):
            raise MisfitError(endings[0].reason)
        if endings:
            self._fail(actor, endings[0].reason)
        elif report.is_idle:
            actor.idle_since = now
            self._losses[actor.number] *= actor.version < 0
        elif now > actor.moved_at + timeout:
            self._fail(actor, f"stalled: it took no step for {timeout:g} s (see stall_timeout).")
        else:
            self._calls[actor.handle.call.remote("report")] = actor

    def _fail(self, actor: ActorState, reason: str) -> None:
        """It was the user's code, so it counts as a restart."""
        report, limit = f"Actor {actor.number} {reason.rstrip()}", self._job.settings.restarts
        if self._failures == limit or not any(x.is_ready for x in self._actors.values()):
            raise WorkerError(report)
        self._failures += 1
        _logger.warning("%s\nRestart %d of %d.", report, self._failures, limit)
        self._replace(actor)

    def _lose(self, actor: ActorState, error: Exception) -> None:
        self._losses[actor.number] += 1
        if (losses := self._losses[actor.number]) == _MOST_LOSSES_IN_A_ROW:
            raise WorkerError(f"Actor {actor.number} was lost {losses} times in a row: {error}")
        _logger.warning("Actor %d was lost. It is replaced when a CPU is free.", actor.number)
        _logger.debug("%s", error)
        self._replace(actor)

    def _replace(self, actor: ActorState) -> None:
        self._ray.kill(actor.handle)
        self._on_loss(actor)
        self._add(actor.number)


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
