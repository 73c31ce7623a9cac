"""A run in worker processes: start them, listen to them, and replace those that fail."""

import time
from typing import Any

from asyncrl.agents.actor_learner import LearnerPlan
from asyncrl.errors import WorkerError
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import STOPPING
from asyncrl.experiments.shared.signals import SECONDS_TO_STOP
from asyncrl.experiments.supervisor.pool import SECONDS_TO_CLOSE, Pool
from asyncrl.experiments.supervisor.run import Context, Run
from asyncrl.experiments.workers.learner import UpdateHooks

_PAUSE, _WATCHED_PAUSE = 0.03, 0.005  # Seconds. A callback may be waiting to stop the run.


class Supervisor(Run):
    def __init__(
        self, context: Context, stop_event: Any, exception_event: Any, plan: LearnerPlan
    ) -> None:
        super().__init__(context)
        self._stop_event, self._exception_event = stop_event, exception_event
        self._pool = Pool(self._job, self._counters)
        self._restarts, self._hooks = 0, None
        if plan.hooks:
            self._hooks = UpdateHooks(
                self._job.agent, plan, self._counters, self._recorder.shared_settings
            )
        self._ready: dict[int, messages.Ready] = {}
        self._lost: dict[int, str] = {}  # Workers that failed, and have yet to be replaced.

    def _train(self) -> None:
        try:
            self._start_workers()
            if not self._should_stop():
                self._pool.prepare_restarts()
                self._begin(self._ready[0])
                if self._hooks:
                    self._hooks.start()
            while self._pool and not self._should_stop():
                self._listen()
                self._replace_lost_workers()
                self._tick()
                if len(self._pool) == 1 and self._settings.workers in self._pool:
                    self._counters.actors_ended[0] = True
            self._stop_workers()
        finally:
            self._pool.kill_all()
            if self._hooks:
                self._hooks.close(SECONDS_TO_STOP)

    def _start_workers(self) -> None:
        """The first goes alone, to show that the agent fits the env before anything is written."""
        for wanted in (1, self._job.process_count):
            for index in range(len(self._ready), wanted):
                if not self._should_stop():
                    self._pool.start(self._assign(index, share=self._settings.workers - index))
            while len(self._ready) < wanted and not self._should_stop():
                self._listen()
                self._replace_lost_workers()

    def _listen(self) -> None:
        is_watched = self._callbacks.wants_ends or self._callbacks.counts_steps
        for index, message in self._pool.poll(_WATCHED_PAUSE if is_watched else _PAUSE):
            match message:
                case messages.Ready():
                    self._ready[index] = message
                case messages.Failed(reason):
                    self._lost.setdefault(index, reason)
                case messages.GaveUp(reason):
                    self._failure = self._failure or WorkerError(reason)
                case messages.Relayed(actor, received):
                    for item in received:
                        self._handle(actor if isinstance(item, messages.OF_GAMES) else index, item)
                case _:
                    self._handle(index, message)

    def _replace_lost_workers(self) -> None:
        for index in list(self._lost):
            report = f"{self._job.name(index)} {self._lost.pop(index).rstrip()}"
            if self._should_stop():
                self._report_late_failure(report)
            elif self._restarts == self._settings.restarts:
                self._failure = WorkerError(report)
            else:
                self._restarts += 1
                limit = self._settings.restarts
                self._logger.warning("%s\nRestart %d of %d.", report, self._restarts, limit)
                self._pool.remove(index, SECONDS_TO_STOP)
                recorder = self._recorder
                for substitute in recorder.substitutes(recorder.step, recorder.snapshot()):
                    recorder.scoreboard.begin(substitute)
                self._folder.flush(now=True)  # The new worker reads the old one's replay.
                self._pool.start(self._assign(index))

    def _report_late_failure(self, report: str) -> None:
        # A signal to the whole group, or the first failure, may well have caused it.
        is_expected = self._signals.stop or self._failure
        (self._logger.debug if is_expected else self._logger.warning)("%s", report)

    def _should_stop(self) -> bool:
        if self._exception_event is not None and self._exception_event.is_set():
            self._failure = self._failure or WorkerError("The run's exception_event was set.")
        if self._hooks and self._hooks.failure:
            self._failure = self._failure or WorkerError(self._hooks.failure)
        if self._hooks and self._hooks.stop_reason:
            self._callbacks.stop(self._hooks.stop_reason)
        if self._stop_event is not None and self._stop_event.is_set():
            self._callbacks.stop("its stop_event was set")
        return super()._should_stop()

    def _stop_workers(self) -> None:
        """Give them a moment to close their envs."""
        self._counters.phase[0] = STOPPING
        start = time.monotonic()
        while self._pool:
            hurry = self._failure or self._callbacks.failure or self._signals.stop
            if time.monotonic() - start > (SECONDS_TO_STOP if hurry else SECONDS_TO_CLOSE):
                break
            self._listen()
        for index, reason in self._lost.items():
            self._report_late_failure(f"{self._job.name(index)} {reason.rstrip()}")
