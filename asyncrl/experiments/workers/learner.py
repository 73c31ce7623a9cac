"""Actor-learner training: the learner's loop, and the pace that holds the actors to it."""

import contextlib
import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from asyncrl.agents import Agent
from asyncrl.agents.actor_learner import LearnerPlan
from asyncrl.callbacks import StopRun
from asyncrl.errors import MisfitError
from asyncrl.experiments.curves import Sampler
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STARTING, SharedCounters
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.utils.seeds import seed_generators

_logger = logging.getLogger("asyncrl.experiments")
_LEAD = 32  # Updates that may be due before actors wait. It smooths over uneven steps.
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 1e-2
_SECONDS_BETWEEN_PUBLISHING = 1


def wait_until(condition: Callable[[], bool], keep_going: Callable[[], bool]) -> bool:
    """Poll, so that a process that dies blocks nobody. Returns False if the run is stopping."""
    nap = _SHORTEST_NAP
    while not condition():
        if not keep_going():
            return False
        time.sleep(nap)
        nap = min(2 * nap, _LONGEST_NAP)
    return True


def announce_pretraining(agent: Agent) -> None:
    if (status := agent.pretraining_status()) and agent.process_idx == 0:
        shown, left = f"{status.demonstrated_steps:,}", f"{status.total - status.done:,}"
        _logger.info("Pre-training on %s demonstrated steps, for %s updates.", shown, left)


def pretrain(agent: Agent, has_learner: bool, keep_going: Callable[[], bool]) -> None:
    """Hold an actor until the demonstrations are learned, by the learner or else here."""
    announce_pretraining(agent)
    if has_learner:
        wait_until(lambda: not agent.pretraining_status(), keep_going)
    while not has_learner and agent.pretraining_status() and keep_going():
        agent.update_if_due()


def pace(agent: Agent, keep_going: Callable[[], bool]) -> bool:
    """Hold an actor while the learner is behind. Returns whether it may take another step."""
    backlog = agent.update_backlog
    if backlog() > _LEAD:
        wait_until(lambda: backlog() <= _LEAD // 2 or agent.is_budget_spent(), keep_going)
    return not agent.is_budget_spent()


class LearnerLoop:
    """Does the updates that the actors' steps call for, until all actors have ended."""

    def __init__(
        self, job: Job, counters: SharedCounters, assignment: Any, send: Callable[..., None]
    ) -> None:
        self._agent = job.agent
        self._counters, self._send, self._last_step = counters, send, job.settings.steps
        self._index, self._seed = assignment.number, assignment.seed

    def run(self) -> None:
        agent, counters = self._agent, self._counters
        seed_generators(self._seed)
        agent.enter_worker(self._index, self._seed)
        settings, last_published = SettingsView(counters.settings, agent), time.monotonic()
        try:
            self._get_ready()
        except MisfitError as error:
            self._send(messages.Refused(str(error)))
            return
        self._send(messages.Ready({}, []))
        while counters.phase[0] == STARTING:
            time.sleep(0.005)
        sampler = Sampler(agent, counters.first_step, self._last_step, self._report)
        try:
            while self._wait_for_work():
                settings.adopt()
                self._work()
                now, step = time.monotonic(), counters.steps.value
                if now >= sampler.next_time or step >= sampler.next_step:
                    sampler.sample(step)
                if now > last_published + _SECONDS_BETWEEN_PUBLISHING:
                    agent.publish_state()
                    last_published = time.monotonic()
        finally:
            self._finish()
        sampler.report()
        self._send(sampler.count_updates())
        self._send(messages.Finished())

    def _get_ready(self) -> None:
        return

    def _has_work(self) -> bool:
        return self._agent.has_update_due()

    def _work(self) -> None:
        self._agent.update_if_due()

    def _report(self, measured: messages.Measured) -> None:
        self._send(measured)

    def _finish(self) -> None:
        self._agent.publish_state()

    def _hooks_have_run(self) -> bool:
        return self._counters.hooked[0] >= self._agent.update_count()

    def _wait_for_work(self) -> bool:
        counters = self._counters
        # No heartbeat here, so that a hook that blocks counts as a stall.
        if not wait_until(self._hooks_have_run, lambda: counters.phase[0] == RUNNING):
            return False
        wait_until(lambda: bool(counters.actors_ended[0] or self._has_work()), self._keep_going)
        return self._keep_going() and self._has_work()

    def _keep_going(self) -> bool:
        self._counters.heartbeats[self._index] += 1
        return self._counters.phase[0] == RUNNING


class UpdateHooks:
    """Calls a plan's hooks in the caller's process, on a thread, after each of the updates."""

    def __init__(
        self, agent: Agent, plan: LearnerPlan, counters: SharedCounters, settings: SettingsView
    ) -> None:
        self._agent = agent
        self._plan, self._counters, self._settings = plan, counters, settings
        self._thread = threading.Thread(target=self._run, name="asyncrl-hooks", daemon=True)
        self._is_closed = False
        self.failure: str | None = None
        self.stop_reason: str | None = None
        counters.hooked[0] = agent.update_count()

    def start(self) -> None:
        self._thread.start()

    def close(self, seconds: float) -> None:
        self._is_closed = True
        with contextlib.suppress(RuntimeError):  # It was never started.
            self._thread.join(seconds)

    def _run(self) -> None:
        agent, hooked = self._agent, self._counters.hooked
        try:
            while wait_until(lambda: agent.update_count() > hooked[0], lambda: not self._is_closed):
                self._call(hooked[0] + 1)
                hooked[0] += 1
        except StopRun as stop:
            self.stop_reason = str(stop)
        except BaseException:
            self.failure = f"A hook of the learner raised an exception:\n\n{traceback.format_exc()}"

    def _call(self, update: int) -> None:
        for hook in self._plan.hooks:
            hook(self._agent, update)
        self._settings.exchange_as_supervisor(self._counters.steps.value)
