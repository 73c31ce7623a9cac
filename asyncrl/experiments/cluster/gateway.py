"""The one local worker of a run on Ray. It deals out steps and weights, and takes rollouts in.

It is a process of its own, so nothing that befalls Ray can keep the supervisor from saving.
"""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from asyncrl.errors import MisfitError, WorkerError
from asyncrl.experiments.cluster.connection import LOCAL, connected
from asyncrl.experiments.cluster.fleet import Fleet, Member
from asyncrl.experiments.cluster.orders import Order, Report, read_weights
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STOPPING, Board
from asyncrl.experiments.shared.settings import SettingsView
from asyncrl.experiments.workers.evaluation_clock import EvaluationClock
from asyncrl.experiments.workers.worker import Assignment
from asyncrl.utils import available_cores

# An order of fewer steps is mostly Ray's overhead, and one of more adds to the lag.
_STEPS_IN_AN_ORDER = 128
_SECONDS_FOR_THE_REST = 10  # To be ready, once the first actor is.
_SHORT_WAIT, _LONG_WAIT = 0.002, 0.05


class Gateway:
    def __init__(
        self, job: Job, board: Board, assignment: Assignment, send: Callable[[Any], None]
    ) -> None:
        assert board.mailbox is not None
        self._job, self._board, self._assignment, self._send = job, board, assignment, send
        self._agent: Any = job.agent
        self._mailbox, self._settings = board.mailbox, job.settings
        self._letters: collections.deque[bytes] = collections.deque()  # One an actor, at most.
        self._orphaned_steps: list[range] = []  # Of actors that were lost.
        self._unplayed = dict(assignment.evaluations)
        self._weights: tuple[int, Any] = (-1, None)
        self._ready: messages.Ready | None = None

    def run(self) -> None:
        settings = self._settings
        assert settings.ray is not None
        cpus = settings.processes or available_cores()
        try:
            with connected(settings.ray, cpus, self._refuse_and_exit) as self._ray:
                parts = self._job, self._assignment, self._board.first_step
                self._fleet = Fleet(self._ray, *parts, self._take_report, self._take_over)
                try:
                    self._start()
                    self._train()
                finally:
                    self._fleet.close()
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
        fleet, deadline = self._fleet, None
        fleet.require_room(is_local=self._settings.ray == LOCAL)
        while self._board.phase[0] != STOPPING and (self._ready is None or not fleet.is_ready):
            fleet.listen(_LONG_WAIT)
            if self._ready is not None:
                deadline = deadline or time.monotonic() + _SECONDS_FOR_THE_REST
                if time.monotonic() > deadline:
                    break
        if self._ready is not None:
            self._send(self._ready)

    def _train(self) -> None:
        board, fleet = self._board, self._fleet
        self._view = SettingsView(board.settings, self._agent)
        self._clock = EvaluationClock(self._settings.eval_seconds, self._assignment.elapsed)
        while board.phase[0] != STOPPING:
            while self._letters and self._mailbox.has_room(0):
                self._mailbox.put(0, self._letters.popleft())
            has_work = bool(self._unplayed or self._orphaned_steps or self._steps_left())
            if not (has_work or self._letters or fleet.is_busy):
                return
            idle = fleet.idle()
            if board.phase[0] != RUNNING or self._letters or self._agent.pretraining_status():
                board.heartbeats[0] += 1  # Waiting for the learner is no stall.
            else:
                while idle and (order := self._next_order(idle[0])):
                    fleet.give(idle.pop(0), order, self._weights[1])
            fleet.listen(_SHORT_WAIT if self._letters or (idle and has_work) else _LONG_WAIT)

    def _steps_left(self) -> bool:
        return not self._agent.is_budget_spent() and self._board.steps.value < self._settings.steps

    def _next_order(self, member: Member) -> Order | None:
        steps, evaluations, is_timed = range(0), {}, False
        if self._unplayed:
            evaluations = dict([self._unplayed.popitem()])
        elif self._orphaned_steps:
            steps = self._orphaned_steps.pop()
        elif self._steps_left():
            steps, interval = self._claim_steps(), self._settings.eval_interval
            if self._clock.is_due():
                is_timed = not interval or steps[-1] % interval != 0
                self._clock.advance()
        else:
            return None
        self._renew_weights(member)
        return Order(steps, self._weights[0], self._board.settings.latest(), evaluations, is_timed)

    def _renew_weights(self, member: Member) -> None:
        """One copy serves all until an actor comes back for more, and Ray sends it once a node."""
        version, newest = self._weights[0], self._mailbox.updates.item()
        if version != newest and member.version in (version, -1):
            self._weights = newest, self._ray.put(read_weights(self._agent.model))

    def _claim_steps(self) -> range:
        """They end at any evaluation, which would otherwise age the weights for the rest."""
        settings, taken = self._settings, self._board.steps.value
        count = max(_STEPS_IN_AN_ORDER, getattr(self._agent, "t_max", 0))
        last = min(taken + count, settings.steps)
        if interval := settings.eval_interval:
            last = min(last, taken + interval - taken % interval)
        self._board.steps.set(last)
        return range(taken + 1, last + 1)

    def _take_report(self, member: Member, report: Report, has_moved: bool) -> None:
        self._board.heartbeats[0] += has_moved
        self._letters += [report.letter] if report.letter else []
        if report.settings is not None:
            self._board.settings.merge(0, *report.settings)
        news = [self._translate(member, message) for message in report.messages]
        if news := [message for message in news if message is not None]:
            self._send(messages.Relayed(member.number, news))

    def _translate(self, member: Member, message: Any) -> Any:
        match message:
            case messages.Ready():
                self._ready = self._ready or message
                return None
            case messages.Measured():  # Those that count are the learner's.
                return None
            case messages.Logged(level, text):
                return messages.Logged(level, f"Actor {member.number}: {text}")
            case messages.CheckpointDue(step, _):
                return messages.CheckpointDue(step, self._snapshot())
            case messages.EvaluationBegan(step, files):
                member.evaluations[step] = self._snapshot() | files
                member.steps = member.steps[sum(x <= step for x in member.steps) :]
                return messages.EvaluationBegan(step, member.evaluations[step])
            case messages.EvaluationEnded():
                member.evaluations.pop(message.step, None)
        return message

    def _snapshot(self) -> messages.Files:
        self._view.adopt()
        return self._agent.encode_state()

    def _take_over(self, member: Member) -> None:
        """Others do what a lost actor had not finished."""
        self._orphaned_steps += [member.steps] if member.steps else []
        self._unplayed |= member.evaluations
