"""The caller's side of a run, wherever its workers are: record, save, and end in good order."""

import abc
import contextlib
import hashlib
import logging
import signal
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STOPPING, SharedCounters
from asyncrl.experiments.shared.signals import Signals
from asyncrl.experiments.store.checkpoints import RunState
from asyncrl.experiments.store.replay_files import TransitionJournal
from asyncrl.experiments.store.run_folder import RunFolder, holds_results
from asyncrl.experiments.supervisor.dispatcher import Dispatcher
from asyncrl.experiments.supervisor.recorder import Recorder
from asyncrl.experiments.workers.evaluator import Assignment
from asyncrl.experiments.workers.profile import format_profile
from asyncrl.utils.seeds import derive_seed


class Context(NamedTuple):
    job: Job
    folder: RunFolder
    state: RunState
    signals: Signals
    resume_hint: str
    logger: logging.Logger
    callbacks: Dispatcher


class Run(abc.ABC):
    def __init__(self, context: Context) -> None:
        self._job, self._folder, state, self._signals = context[:4]
        self._resume_hint, self._logger = context.resume_hint, context.logger
        self._callbacks, self._saved_by_callbacks = context.callbacks, state.callbacks
        self._settings, self._first_step = self._job.settings, state.step
        self._counters = SharedCounters(self._job, state.step)
        self._recorder = Recorder(
            self._job, self._counters, self._folder, state, self._callbacks, self._logger
        )
        self._starts = [0] * self._job.process_count
        self._profiles: dict[int, messages.Profiled] = {}
        self._failure: Exception | None = None
        self._has_begun = False
        self._last_save: Path | None = None
        self._first_model = None if state.step else self._model_digest()
        self._journal = None
        if (buffer := self._job.agent.shared_replay()) is not None:
            self._journal = TransitionJournal(buffer, self._folder.replay)

    @abc.abstractmethod
    def _train(self) -> None:
        """Call `_begin` once the workers are ready, and `_tick` often. Leave none running."""

    def run(self) -> list[dict[str, float]]:
        """Returns the statistics of each evaluation."""
        with contextlib.closing(self._recorder):
            try:
                self._train()
                if not self._signals.stop:
                    self._recorder.require_an_update()
            except Exception as error:
                self._failure = self._failure or error
            if self._has_begun:
                self._callbacks.tick()
                self._recorder.record_progress(now=True)
        if self._has_begun:
            self._save_and_report()
            self._announce_checkpoints()
            self._note_callback_failure()
            self._callbacks.end(self._stop_reason(), bool(self._failure or self._signals.stop))
            self._note_callback_failure()
            stop = self._signals.stop
            status = "FAILED" if self._failure else "KILLED" if stop else "FINISHED"
            self._recorder.tracker.close(
                self._last_save, status, lambda: self._signals.stop != stop
            )
        if self._failure is not None:
            raise self._failure
        return self._recorder.history

    def _assign(self, index: int, share: int = 1) -> Assignment:
        """A worker's seed and replay, and one in `share` of the evaluations that nobody plays."""
        if index == self._settings.workers:  # The learner.
            self._starts[index] += 1
            keys = self._settings.seed_of(0), index, self._starts[index], self._first_step
            return Assignment(index, derive_seed(*keys), {}, self._folder.replay.files(0))
        pending = self._recorder.scoreboard.pending.values()
        unplayed = [x for x in pending if x.result is None and x.worker in (None, index)][::share]
        for evaluation in unplayed:
            evaluation.worker = index
        keys = self._settings.seed_of(index), index, self._starts[index], self._first_step
        self._starts[index] += 1
        evaluations = {x.step: x.files for x in unplayed}
        files = self._folder.replay.files(index)
        return Assignment(index, derive_seed(*keys), evaluations, files, self._recorder.elapsed)

    def _begin(self, ready: messages.Ready) -> None:
        self._folder.claim()
        self._recorder.begin(ready)
        self._has_begun = True
        self._callbacks.start(self._recorder, self._saved_by_callbacks)
        if self._settings.track:  # After the callbacks, since one of them writes run.toml.
            self._recorder.tracker.open(self._job)
        self._share_callback_settings()
        self._counters.phase[0] = STOPPING if self._should_stop() else RUNNING
        self._last_checkpoint = time.monotonic()

    def _handle(self, worker: int, message: Any) -> None:
        match message:
            case messages.Refused(reason):
                self._failure = self._failure or ValueError(reason)
            case messages.StopAsked(reason):
                self._callbacks.stop(reason)
            case messages.Profiled():
                self._profiles[worker] = message
            case messages.CheckpointDue():
                self._recorder.record(worker, message)
                self._folder.flush()
                self._save_replay()
                self._announce_checkpoints()
            case _:
                self._recorder.record(worker, message)

    def _tick(self) -> None:
        period = self._settings.checkpoint_seconds or float("inf")
        if self._signals.save or time.monotonic() >= self._last_checkpoint + period:
            asked, self._signals.save = self._signals.save, False
            step = self._recorder.step
            self._recorder.checkpoint(step, self._recorder.snapshot())
            self._folder.flush(now=asked)
            self._save_replay()
            if asked:
                outcome = self._folder.write_error or "saved"
                self._logger.warning("Checkpoint at step %s: %s.", f"{step:,}", outcome)
            self._last_checkpoint = time.monotonic()
        self._folder.flush()
        if self._journal:
            self._journal.save_if_due()
        status = self._job.agent.pretraining_status()
        line = f"Pre-training: {status.done:,}/{status.total:,} updates" if status else ""
        self._recorder.progress.prelude = line
        self._recorder.progress.update(self._recorder.step, self._recorder.best_score)
        self._recorder.record_progress()
        self._announce_checkpoints()
        self._callbacks.tick()
        self._share_callback_settings()

    def _announce_checkpoints(self) -> None:
        while self._folder.new_checkpoints:
            self._callbacks.tell("on_checkpoint", self._folder.new_checkpoints.pop(0))

    def _share_callback_settings(self) -> None:
        if self._job.has_callbacks and not self._job.in_process:
            self._recorder.shared_settings.exchange_as_supervisor(self._recorder.step)

    def _note_callback_failure(self) -> None:
        self._failure = self._failure or self._callbacks.failure

    def _save_replay(self) -> None:
        if self._journal:
            self._folder.flush()  # The weights get what room there is.
            self._journal.save()

    def _should_stop(self) -> bool:
        callbacks = self._callbacks
        is_asked = self._signals.stop or callbacks.stop_reason or callbacks.failure
        return bool(is_asked or self._failure or self._recorder.success)

    def _stop_reason(self) -> str:
        settings = self._settings
        if self._failure:
            summary = str(self._failure).partition("\n")[0].rstrip(":")
            return f"it failed with {type(self._failure).__name__}: {summary}"
        if self._signals.stop:
            return f"it got {signal.Signals(self._signals.stop).name}"
        if self._callbacks.stop_reason:
            return self._callbacks.stop_reason
        if self._recorder.success:
            return f"an evaluation reached the successful_score of {settings.successful_score:g}"
        if self._recorder.step < settings.steps and settings.max_updates:
            return f"the budget of {settings.max_updates:,} updates is spent"
        return f"the budget of {settings.steps:,} steps is spent"

    def _model_digest(self) -> bytes:
        return hashlib.sha256(self._recorder.snapshot().get("model.pt", b"")).digest()

    def _has_nothing_to_save(self) -> bool:
        """Whether a new run ended before any game, save or update."""
        self._folder.flush(now=True)
        if self._first_step or holds_results(self._folder.path) or self._recorder.episodes:
            return False
        try:
            is_untrained = self._model_digest() == self._first_model
        except FloatingPointError:
            return True
        # Acting may move running statistics, before the first step has even been taken.
        return is_untrained or self._recorder.step <= sum(self._starts)

    def _save_and_report(self) -> None:
        recorder, folder = self._recorder, self._folder
        self._note_callback_failure()
        cut_short = bool(self._failure or self._signals.stop)
        recorder.adopt_settings()
        if self._failure and self._has_nothing_to_save():
            folder.replay.discard()  # The same call can then be made again.
            return
        name = "successful"
        if recorder.success is None:
            try:
                name = recorder.save_last("except" if cut_short else "finish")
            except FloatingPointError as error:
                self._failure, name = self._failure or error, ""
        for index, profile in self._profiles.items():
            folder.write_file(f"profile-{index}.out", profile.pstats)
        folder.flush(now=True)
        self._save_replay()
        if self._profiles:
            print(format_profile(list(self._profiles.values())), file=sys.stderr)
        if name and folder.is_written(name):
            self._last_save = folder.path / name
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
