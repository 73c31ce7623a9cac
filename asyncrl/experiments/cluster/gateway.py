"""The one local worker of a run on Ray. It hands out steps and weights, and takes rollouts in.

It is a process of its own, so nothing that befalls Ray can keep the supervisor from saving.
"""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from asyncrl.errors import MisfitError, WorkerError
from asyncrl.experiments.cluster.actor_pool import ActorPool, ActorState
from asyncrl.experiments.cluster.connection import LOCAL, connected
from asyncrl.experiments.cluster.tasks import Report, Task, read_weights
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STOPPING, SharedCounters
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.experiments.workers.evaluation_clock import EvaluationClock
from asyncrl.experiments.workers.evaluator import Assignment
from asyncrl.utils import available_cores

# A task of fewer steps is mostly Ray's overhead, and one of more adds to the lag.
_STEPS_IN_A_TASK = 128
_SECONDS_FOR_THE_REST = 10  # To be ready, once the first actor is.
_SHORT_WAIT, _LONG_WAIT = 0.002, 0.05


class Gateway:
    def __init__(
        self,
        job: Job,
        counters: SharedCounters,
        assignment: Assignment,
        send: Callable[[Any], None],
    ) -> None:
        assert counters.rollout_queue is not None
        self._job, self._counters, self._assignment, self._send = job, counters, assignment, send
        self._agent: Any = job.agent
        self._rollout_queue, self._settings = counters.rollout_queue, job.settings
        self._payloads: collections.deque[bytes] = collections.deque()  # One an actor, at most.
        self._unfinished_steps: list[range] = []  # Of actors that were lost.
        self._unplayed = dict(assignment.evaluations)
        self._weights: tuple[int, Any] = (-1, None)
        self._ready: messages.Ready | None = None

    def run(self) -> None:
        settings = self._settings
        assert settings.ray is not None
        cpus = settings.processes or available_cores()
        try:
            with connected(settings.ray, cpus, self._refuse_and_exit) as self._ray:
                parts = self._job, self._assignment, self._counters.first_step
                self._actors = ActorPool(self._ray, *parts, self._take_report, self._take_over)
                try:
                    self._start()
                    self._train()
                finally:
                    self._actors.close()
        except MisfitError as error:
            self._send(messages.Refused(str(error)))
            return
        except WorkerError as error:
            self._send(messages.GaveUp(str(error)))
        self._send(messages.Finished())

    def _refuse_and_exit(self, reason: str) -> None:
        self._send(messages.Refused(reason))
        os._exit(0)

    def _start(self) -> None:
        actors, deadline = self._actors, None
        actors.require_room(is_local=self._settings.ray == LOCAL)
        while self._counters.phase[0] != STOPPING and (self._ready is None or not actors.is_ready):
            actors.listen(_LONG_WAIT)
            if self._ready is not None:
                deadline = deadline or time.monotonic() + _SECONDS_FOR_THE_REST
                if time.monotonic() > deadline:
                    break
        if self._ready is not None:
            self._send(self._ready)

    def _train(self) -> None:
        counters, actors = self._counters, self._actors
        self._view = SettingsView(counters.settings, self._agent)
        self._clock = EvaluationClock(self._settings.eval_seconds, self._assignment.elapsed)
        while counters.phase[0] != STOPPING:
            while self._payloads and self._rollout_queue.has_room(0):
                self._rollout_queue.put(0, self._payloads.popleft())
            has_work = bool(self._unplayed or self._unfinished_steps or self._steps_left())
            if not (has_work or self._payloads or actors.is_busy):
                return
            idle = actors.idle()
            if counters.phase[0] != RUNNING or self._payloads or self._agent.pretraining_status():
                counters.heartbeats[0] += 1  # Waiting for the learner is no stall.
            else:
                while idle and (task := self._next_task(idle[0])):
                    actors.give(idle.pop(0), task, self._weights[1])
            actors.listen(_SHORT_WAIT if self._payloads or (idle and has_work) else _LONG_WAIT)

    def _steps_left(self) -> bool:
        return (
            not self._agent.is_budget_spent() and self._counters.steps.value < self._settings.steps
        )

    def _next_task(self, actor: ActorState) -> Task | None:
        steps, evaluations, is_timed = range(0), {}, False
        if self._unplayed:
            evaluations = dict([self._unplayed.popitem()])
        elif self._unfinished_steps:
            steps = self._unfinished_steps.pop()
        elif self._steps_left():
            steps, interval = self._claim_steps(), self._settings.eval_interval
            if self._clock.is_due():
                is_timed = not interval or steps[-1] % interval != 0
                self._clock.advance()
        else:
            return None
        self._renew_weights(actor)
        return Task(
            steps, self._weights[0], self._counters.settings.latest(), evaluations, is_timed
        )

    def _renew_weights(self, actor: ActorState) -> None:
        """One copy serves all until an actor comes back for more, and Ray sends it once a node."""
        version, newest = self._weights[0], self._rollout_queue.updates.item()
        if version != newest and actor.version in (version, -1):
            self._weights = newest, self._ray.put(read_weights(self._agent.model))

    def _claim_steps(self) -> range:
        """They end at any evaluation, which would otherwise age the weights for the rest."""
        settings, taken = self._settings, self._counters.steps.value
        count = max(_STEPS_IN_A_TASK, getattr(self._agent, "t_max", 0))
        last = min(taken + count, settings.steps)
        if interval := settings.eval_interval:
            last = min(last, taken + interval - taken % interval)
        self._counters.steps.set(last)
        return range(taken + 1, last + 1)

    def _take_report(self, actor: ActorState, report: Report, has_moved: bool) -> None:
        self._counters.heartbeats[0] += has_moved
        self._payloads += [report.payload] if report.payload else []
        if report.settings is not None:
            self._counters.settings.merge(0, *report.settings)
        received = [self._translate(actor, message) for message in report.messages]
        if received := [message for message in received if message is not None]:
            self._send(messages.Relayed(actor.number, received))

    def _translate(self, actor: ActorState, message: Any) -> Any:
        match message:
            case messages.Ready():
                self._ready = self._ready or message
                return None
            case messages.Measured():  # Those that count are the learner's.
                return None
            case messages.Logged(level, text):
                return messages.Logged(level, f"Actor {actor.number}: {text}")
            case messages.CheckpointDue(step, _):
                return messages.CheckpointDue(step, self._snapshot())
            case messages.EvaluationBegan(step, files):
                actor.evaluations[step] = self._snapshot() | files
                actor.steps = actor.steps[sum(x <= step for x in actor.steps) :]
                return messages.EvaluationBegan(step, actor.evaluations[step])
            case messages.EvaluationEnded():
                actor.evaluations.pop(message.step, None)
        return message

    def _snapshot(self) -> messages.Files:
        self._view.adopt()
        return self._agent.encode_state()

    def _take_over(self, actor: ActorState) -> None:
        """Others do what a lost actor had not finished."""
        self._unfinished_steps += [actor.steps] if actor.steps else []
        self._unplayed |= actor.evaluations
