"""The caller's side of a run: start the workers, listen to them, and end in good order."""

import logging
import sys
import time
from typing import Any

from asyncrl._errors import WorkerError
from asyncrl.experiments import _messages as messages
from asyncrl.experiments._board import RUNNING, STOPPING, Board
from asyncrl.experiments._checkpoints import RunState
from asyncrl.experiments._job import Job
from asyncrl.experiments._pool import SECONDS_TO_CLOSE, Pool
from asyncrl.experiments._profile import format_profile
from asyncrl.experiments._recorder import Recorder
from asyncrl.experiments._run_folder import RunFolder
from asyncrl.experiments._signals import Signals
from asyncrl.experiments._worker import Assignment
from asyncrl.utils._random import derive_seed

_SECONDS_TO_STOP = 3


class Supervisor:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        state: RunState,
        signals: Signals,
        events: tuple[Any, Any],
        resume_hint: str,
        logger: logging.Logger,
    ) -> None:
        self._job, self._settings, self._folder = job, job.settings, folder
        self._signals, self._resume_hint, self._logger = signals, resume_hint, logger
        self._stop_event, self._exception_event = events
        self._first_step = state.step
        self._board = Board(job.settings.processes, state.step, job.agent)
        self._pool = Pool(job, self._board)
        self._recorder = Recorder(job, self._board, folder, state, logger)
        self._starts = [0] * job.settings.processes
        self._restarts = 0
        self._ready: dict[int, messages.Ready] = {}
        self._lost: dict[int, str] = {}  # Workers that failed, and have yet to be replaced.
        self._profiles: dict[int, messages.Profiled] = {}
        self._failure: Exception | None = None
        self._has_begun = False

    def run(self) -> None:
        try:
            self._start_workers()
            if not self._should_stop():
                self._watch()
            self._stop_workers()
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._pool.kill_all()
            self._recorder.close()
        if self._has_begun:
            self._save_and_report()
        if self._failure is not None:
            raise self._failure

    def _start_workers(self) -> None:
        """The first goes alone, to show that the agent fits the env before anything is written."""
        for wanted in (1, self._settings.processes):
            for index in range(len(self._ready), wanted):
                if not self._should_stop():
                    self._start_worker(index, share=self._settings.processes - index)
            while len(self._ready) < wanted and not self._should_stop():
                self._listen()
                self._replace_lost_workers()

    def _start_worker(self, index: int, share: int = 1) -> None:
        """Start a worker, with one in `share` of the evaluations that nobody is playing."""
        pending = self._recorder.scoreboard.pending.values()
        unplayed = [x for x in pending if x.result is None and x.worker in (None, index)][::share]
        for evaluation in unplayed:
            evaluation.worker = index
        keys = self._settings.random_seeds[index], index, self._starts[index], self._first_step
        self._starts[index] += 1
        self._pool.start(Assignment(index, derive_seed(*keys), {x.step: x.files for x in unplayed}))

    def _watch(self) -> None:
        self._folder.claim()
        self._recorder.begin(self._ready[0])
        self._has_begun, self._board.phase[0] = True, RUNNING
        period = self._settings.checkpoint_seconds or float("inf")
        checkpoint_at = time.monotonic() + period
        while self._pool and not self._should_stop():
            self._listen()
            self._replace_lost_workers()
            if self._signals.save or time.monotonic() >= checkpoint_at:
                asked, self._signals.save = self._signals.save, False
                step = self._recorder.step
                self._recorder.checkpoint(step, self._recorder.snapshot())
                self._folder.flush(now=asked)
                if asked:
                    outcome = self._folder.write_error or "saved"
                    self._logger.warning("Checkpoint at step %s: %s.", f"{step:,}", outcome)
                checkpoint_at = time.monotonic() + period
            self._folder.flush()
            self._recorder.progress.update(self._recorder.step, self._recorder.best_score)

    def _listen(self) -> None:
        for index, message in self._pool.poll():
            match message:
                case messages.Ready():
                    self._ready[index] = message
                case messages.Refused(reason):
                    self._failure = self._failure or ValueError(reason)
                case messages.Failed(reason):
                    self._lost.setdefault(index, reason)
                case messages.Profiled():
                    self._profiles[index] = message
                case _:
                    self._recorder.record(index, message)

    def _replace_lost_workers(self) -> None:
        for index in list(self._lost):
            report = f"Worker {index} {self._lost.pop(index).rstrip()}"
            if self._should_stop():  # A signal to the whole group may well have caused it.
                self._logger.debug("%s", report)
            elif self._restarts == self._settings.max_restarts:
                self._failure = WorkerError(report)
            else:
                self._restarts += 1
                limit = self._settings.max_restarts
                self._logger.warning("%s\nRestart %d of %d.", report, self._restarts, limit)
                self._pool.remove(index, _SECONDS_TO_STOP)
                recorder = self._recorder
                for stand_in in recorder.stand_ins(recorder.step, recorder.snapshot()):
                    recorder.scoreboard.begin(stand_in)
                self._start_worker(index)

    def _should_stop(self) -> bool:
        if self._exception_event is not None and self._exception_event.is_set():
            self._failure = self._failure or WorkerError("The run's exception_event was set.")
        asked = self._signals.stop or (self._stop_event is not None and self._stop_event.is_set())
        return bool(asked or self._failure or self._recorder.success)

    def _stop_workers(self) -> None:
        """Give them a moment to close their envs."""
        self._board.phase[0] = STOPPING
        start = time.monotonic()
        while self._pool:
            hurry = self._failure or self._signals.stop
            if time.monotonic() - start > (_SECONDS_TO_STOP if hurry else SECONDS_TO_CLOSE):
                break
            self._listen()

    def _save_and_report(self) -> None:
        recorder, folder = self._recorder, self._folder
        cut_short = bool(self._failure or self._signals.stop)
        recorder.adopt_settings()
        name = "successful"
        if recorder.success is None:
            try:
                name = recorder.save_last("except" if cut_short else "finish")
            except FloatingPointError as error:
                self._failure, name = self._failure or error, ""
        for index, profile in self._profiles.items():
            folder.write_file(f"profile-{index}.out", profile.pstats)
        folder.flush(now=True)
        if self._profiles:
            print(format_profile(list(self._profiles.values())), file=sys.stderr)
        if name and folder.is_written(name):
            level = logging.WARNING if cut_short else logging.INFO
            hint = f" {self._resume_hint}" * cut_short
            self._logger.log(level, "Saved %s.%s", folder.path / name, hint)
        if error_now := folder.write_error:
            problem = OSError(
                error_now.errno,
                f"Cannot write to {folder.path}: {error_now.strerror or error_now}. Earlier "
                "checkpoints are intact, and agent.save can put the weights somewhere else.",
            )
            if cut_short:
                self._logger.error("%s", problem.strerror)
            self._failure = self._failure or (None if self._signals.stop else problem)
