"""Turns what workers report into scores, saves and log lines."""

import dataclasses
import logging
import math
import time
from typing import Any

from asyncrl._checks import import_extra
from asyncrl.experiments import _messages as messages
from asyncrl.experiments._board import Board
from asyncrl.experiments._checkpoints import SCORES, RunState, encode_checkpoint
from asyncrl.experiments._evaluation import describe
from asyncrl.experiments._job import Job
from asyncrl.experiments._progress import ProgressReport
from asyncrl.experiments._run_folder import RunFolder
from asyncrl.experiments._scoreboard import Evaluation, Scoreboard
from asyncrl.experiments._shared_settings import SettingsView


class Recorder:
    """Attributes are the run's running totals, which go on from `state`."""

    def __init__(
        self, job: Job, board: Board, folder: RunFolder, state: RunState, logger: logging.Logger
    ) -> None:
        self._agent, self._settings, self._in_process = job.agent, job.settings, job.in_process
        self._board, self._folder, self._logger, self._name = board, folder, logger, job.name
        self.shared_settings = SettingsView(board.settings, job.agent)
        self.scoreboard = Scoreboard(
            job.settings.eval_interval, state.step, state.scores, state.pending
        )
        self.progress = ProgressReport(job.settings.steps, logger)
        self.episodes, self.best_score = state.episodes, state.best_score
        self.success: Evaluation | None = None
        self.history: list[dict[str, float]] = []
        self._earlier_seconds, self._started = state.elapsed, time.monotonic()
        self._first_values = job.agent._manifest()["settings"]
        self._set_earlier = set(state.set_by_hooks)
        self._spaces: dict[str, str] = {}
        self._tensorboard: Any = None

    @property
    def step(self) -> int:
        return min(self._board.steps.value, self._settings.steps)

    @property
    def elapsed(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def begin(self, ready: messages.Ready) -> None:
        self._spaces = ready.spaces
        self.scoreboard.name_columns(ready.columns)
        self._folder.begin(self.step, self.scoreboard.text())
        self._folder.flush()
        if self._settings.use_tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            first_new = min([self.step + 1, *self.scoreboard.pending])
            self._tensorboard = writer(str(self._folder.path), purge_step=first_new)
        self._started = time.monotonic()
        self.progress.start(self.step)

    def close(self) -> None:
        self.progress.close()
        self._use_tensorboard("close")
        self._tensorboard = None

    def record(self, worker: int, message: Any) -> None:
        match message:
            case messages.GameEnded(step, score, length):
                self.episodes += 1
                self.progress.add_game(score)
                self._folder.add_episode(step, round(self.elapsed, 2), worker, score, length)
            case messages.EvaluationBegan(step, files):
                self.scoreboard.begin(Evaluation(step, self.episodes, self.elapsed, files, worker))
            case messages.EvaluationEnded() if self.success is None:
                for evaluation in self.scoreboard.end(worker, message):
                    self._record_evaluation(evaluation)
                    if self.success:
                        break
            case messages.CheckpointDue(step, files):
                self.checkpoint(step, files)
            case messages.ReplayFile():
                self._folder.replay.note(message)
            case messages.Logged(level, text):
                self._logger.log(level, "%s: %s", self._name(worker), text)

    def checkpoint(self, step: int, files: messages.Files) -> None:
        keep = self._settings.keep_checkpoints
        self._folder.write_checkpoint(step, self._encode(step, files), keep)

    def save_last(self, kind: str) -> str:
        """Queue `<step>_<kind>/`, and return that name."""
        step = self.step
        self._folder.write_folder(f"{step}_{kind}", step, self._encode(step, self.snapshot()))
        return f"{step}_{kind}"

    def snapshot(self) -> messages.Files:
        self.adopt_settings()
        return self._agent._encode()

    def adopt_settings(self) -> None:
        """Give the caller's agent whatever hooks have set in the workers."""
        if not self._in_process:  # There the hooks set them on this very agent.
            self.shared_settings.adopt()

    def stand_ins(self, step: int, files: messages.Files) -> list[Evaluation]:
        """Evaluations of `files`, for steps up to `step` whose own snapshot has not come."""
        missing = self.scoreboard.missing(step)
        return [Evaluation(due, self.episodes, self.elapsed, files) for due in missing]

    def _record_evaluation(self, evaluation: Evaluation) -> None:
        assert evaluation.result is not None
        step, stats, extra = evaluation.result
        score = stats["mean"]
        is_best = math.isfinite(score) and (self.best_score is None or score > self.best_score)
        self._logger.info("Step %s: %s%s", f"{step:,}", describe(stats), is_best * " (best so far)")
        self.history.append({**dict(extra), "eval_score": score})
        saves = []
        if is_best:
            self.best_score = score
            saves += ["best"] * self._settings.save_best_so_far_agent
        if self._settings.is_success(score):
            self.success = evaluation
            saves.append("successful")
        for name in saves:
            self._folder.write_folder(name, step, self._encode(step, evaluation.files, score))
        self._folder.write_file(SCORES, self.scoreboard.text().encode())
        for group, values in [("eval", stats.items()), ("agent", extra)]:
            for name, value in values:
                self._use_tensorboard("add_scalar", f"{group}/{name}", value, step)
        self._use_tensorboard("flush")

    def _encode(
        self, step: int, files: messages.Files, score: float | None = None
    ) -> messages.Files:
        self.adopt_settings()
        pending = [x for x in self.scoreboard.pending.values() if x.step <= step]
        manifest = self._agent._manifest()
        state = RunState(
            set_by_hooks={
                name: value
                for name, value in manifest["settings"].items()
                if name in self._set_earlier or value != self._first_values[name]
            },
            step=step,
            episodes=self.episodes,
            elapsed=self.elapsed,
            best_score=self.best_score,
            scores=self.scoreboard.text(up_to=step),
            pending=pending + self.stand_ins(step, files),
        )
        run = {"settings": dataclasses.asdict(self._settings)}
        manifest |= {"score": score, "spaces": self._spaces, "run": run}
        return encode_checkpoint(files, manifest, state)

    def _use_tensorboard(self, method: str, *args: Any) -> None:
        if self._tensorboard is not None:
            try:
                getattr(self._tensorboard, method)(*args)
            except OSError as error:
                self._logger.warning("TensorBoard logging has stopped: %s", error)
                self._tensorboard = None
