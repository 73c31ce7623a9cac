"""Turns what workers report into scores, saves, log lines and calls of the callbacks."""

import dataclasses
import logging
import math
import time
from typing import Any

from asyncrl import callbacks
from asyncrl.experiments.curves import CPU_SECONDS, Curves
from asyncrl.experiments.evaluation import describe
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import SharedCounters
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.experiments.store.checkpoints import SCORES, RunState, encode_checkpoint
from asyncrl.experiments.store.run_folder import RunFolder
from asyncrl.experiments.store.scoreboard import Evaluation, Scoreboard
from asyncrl.experiments.supervisor.dispatcher import Dispatcher
from asyncrl.experiments.supervisor.health import Health
from asyncrl.experiments.supervisor.progress import ProgressReport
from asyncrl.experiments.supervisor.resumed_settings import given_settings
from asyncrl.experiments.supervisor.tensorboard import TensorBoard
from asyncrl.experiments.supervisor.tracker import Tracker


class Recorder:
    """Attributes are the run's running totals, which go on from `state`."""

    def __init__(
        self,
        job: Job,
        counters: SharedCounters,
        folder: RunFolder,
        state: RunState,
        dispatcher: Dispatcher,
        logger: logging.Logger,
    ) -> None:
        self._agent, self._settings, self._in_process = job.agent, job.settings, job.in_process
        self._counters, self._folder, self._logger, self._name = counters, folder, logger, job.name
        self.shared_settings = SettingsView(counters.settings, job.agent)
        pending = state.pending if job.settings.evaluates else []
        self.scoreboard = Scoreboard(job.settings.eval_interval, state.step, state.scores, pending)
        self._curves = Curves(job, state.step, state.elapsed)
        self._callbacks = dispatcher
        self.progress = ProgressReport(job.settings.steps, logger)
        self.episodes, self.best_score = state.episodes, state.best_score
        self.success: Evaluation | None = None
        self.history: list[dict[str, float]] = []
        self._earlier_seconds, self._started = state.elapsed, time.monotonic()
        # Ray's own processes, on other machines too, report none.
        self._other_cpu_seconds = state.cpu_seconds if job.settings.ray is None else math.nan
        self._first_cpu_second = time.process_time()
        self._first_values = job.agent.make_manifest()["settings"]
        self._set_earlier = set(state.set_by_hooks)
        self._given = given_settings(job.agent) | state.given
        self._updates: list[messages.Updated] = []
        self._from_learner: messages.Numbers = {}
        self._spaces: dict[str, str] = {}
        self._tensorboard = TensorBoard(logger)
        self.tracker = Tracker(folder.path, logger)
        self._health = Health(state.step, job.settings.steps, logger)

    @property
    def step(self) -> int:
        return min(self._counters.steps.value, self._settings.steps)

    @property
    def elapsed(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def cpu_seconds(self) -> float:
        """Of this process, of the workers, and of earlier calls."""
        return self._other_cpu_seconds + time.process_time() - self._first_cpu_second

    def begin(self, ready: messages.Ready) -> None:
        self._spaces, self._health.action_space = ready.spaces, ready.spaces.get("action", "")
        self.scoreboard.name_columns(ready.columns)
        self._folder.begin(self.step, self.scoreboard.text(), self._curves.columns)
        self._folder.flush()
        if self._settings.use_tensorboard:
            first_new = min([self.step + 1, *self.scoreboard.pending])
            self._tensorboard.open(self._folder.path, first_new)
        self._started, self._first_cpu_second = time.monotonic(), time.process_time()
        self.progress.start(self.step)

    def close(self) -> None:
        self.progress.close()
        self._tensorboard.close()

    def record(self, worker: int, message: Any) -> None:
        match message:
            case messages.GameEnded():
                self._record_games(worker, [message])
            case messages.GamesEnded(games):
                self._record_games(worker, games)
            case messages.Noted(metadata):
                self._agent.metadata.update(metadata)
            case messages.GameBegan(step, info):
                self._callbacks.tell("on_episode_start", callbacks.EpisodeStart(step, worker, info))
            case messages.Measured(means, statistics, cpu_seconds):
                self._other_cpu_seconds += 0 if self._in_process else cpu_seconds
                self._from_learner.update(statistics or ())
                self._curves.add_statistics(means)
                self._health.add_statistics(means)
                self.record_progress()
            case messages.Updated():
                self._updates.append(message)
            case messages.EvaluationBegan(step, files):
                self.scoreboard.begin(Evaluation(step, self.episodes, self.elapsed, files, worker))
            case messages.EvaluationEnded() if self.success is None:
                extra = [(name, self._from_learner.get(name, x)) for name, x in message.extra]
                for evaluation in self.scoreboard.end(worker, message._replace(extra=extra)):
                    self._record_evaluation(evaluation)
                    if self.success:
                        break
            case messages.CheckpointDue(step, files):
                self.checkpoint(step, files)
            case messages.ReplayFile():
                self._folder.replay.note(message)
            case messages.Logged(level, text):
                self._logger.log(level, "%s: %s", self._name(worker), text)

    def record_progress(self, now: bool = False) -> None:
        """Add a row to progress.csv, if one is due or it is wanted `now`."""
        step, elapsed = self.step, self.elapsed
        if self._curves.is_due(step, elapsed, now):
            self.adopt_settings()
            row, games = self._curves.take(step, elapsed)
            row[CPU_SECONDS] = round(self.cpu_seconds, 3)
            self._folder.add_progress(row)
            means = {k: x for k, x in row.items() if k != "step" and not math.isnan(x)}
            self._tensorboard.write(step, train=means, episode=games)
            self.tracker.write(step, train=means, episode=games)
            self._health.check(step)
            self._callbacks.tell("on_progress", row)

    def require_an_update(self) -> None:
        """In a short run, no one worker may drop enough in a row to stop it."""
        replay = self._agent.shared_replay() if self._settings.ray is None else None
        if replay is not None and self.step > self._counters.first_step and not len(replay):
            raise FloatingPointError(
                "Nothing was learned: every step was kept out of replay for NaN or infinity. "
                "Mend the env, then train again."
            )
        dropped = sum(x.dropped for x in self._updates)
        if dropped and not any(x.made for x in self._updates):
            problem = next(x.problem for x in self._updates if x.problem)
            raise FloatingPointError(
                f"Nothing was learned: all {dropped} updates were dropped for NaN or infinity in "
                f"the {problem}. Mend its source, then train again."
            )

    def checkpoint(self, step: int, files: messages.Files) -> None:
        # A later row of the same step would have a time that a resume goes back on.
        self.record_progress(now=self.step < self._settings.steps)
        keep = self._settings.keep_checkpoints
        self._folder.write_checkpoint(step, self._encode(step, files), keep)

    def save_last(self, kind: str) -> str:
        """Queue `<step>_<kind>/`, and return that name."""
        step = self.step
        self._folder.write_folder(f"{step}_{kind}", self._encode(step, self.snapshot()))
        return f"{step}_{kind}"

    def snapshot(self) -> messages.Files:
        self.adopt_settings()
        return self._agent.encode_state()

    def adopt_settings(self) -> None:
        """Give the caller's agent whatever hooks have set in the workers."""
        if not self._in_process:  # There the hooks set them on this very agent.
            self.shared_settings.adopt()

    def substitutes(self, step: int, files: messages.Files) -> list[Evaluation]:
        """Evaluations of `files`, for steps up to `step` whose own snapshot has not come."""
        missing = self.scoreboard.missing(step)
        return [Evaluation(due, self.episodes, self.elapsed, files) for due in missing]

    def _record_games(self, worker: int, games: list[messages.GameEnded]) -> None:
        """All at once, since a vector env ends thousands a second."""
        steps, scores, lengths, *_ = zip(*games, strict=True)
        elapsed = round(self.elapsed, 2)
        self.progress.add_games(scores)
        self._health.add_games(scores)
        self._curves.add_games(scores, lengths)
        self._folder.add_episodes(elapsed, worker, zip(steps, scores, lengths, strict=True))
        if not self._callbacks.wants_ends:
            self.episodes += len(games)
            return
        for game in games:
            self.episodes += 1
            episode = callbacks.Episode(game.step, elapsed, worker, *game[1:])
            self._callbacks.tell("on_episode_end", episode)

    def _record_evaluation(self, evaluation: Evaluation) -> None:
        assert evaluation.result is not None
        step, stats, extra, info, self._agent.found_deterministic = evaluation.result
        score = stats["mean"]
        is_best = math.isfinite(score) and (self.best_score is None or score > self.best_score)
        notes = ", with drawn actions" * (self._agent.found_deterministic is False)
        notes += " (best so far)" * is_best
        self._logger.info("Step %s: %s%s", f"{step:,}", describe(stats), notes)
        self.history.append({**dict(extra), "eval_score": score})
        result = callbacks.Evaluation(step, evaluation.elapsed, score, is_best, stats, info)
        saves = []
        if is_best:
            self.best_score = score
            saves += ["best"] * self._settings.save_best_so_far_agent
        if self._settings.is_success(score):
            self.success = evaluation
            saves.append("successful")
        for name in saves:
            self._folder.write_folder(name, self._encode(step, evaluation.files, score))
        self._folder.write_file(SCORES, self.scoreboard.text().encode())
        self._tensorboard.write(step, eval=stats, agent=dict(extra))
        self.tracker.write(step, eval=stats, agent=dict(extra))
        self._health.add_evaluation(step, stats)
        self._callbacks.tell("on_evaluation", result)

    def _encode(
        self, step: int, files: messages.Files, score: float | None = None
    ) -> messages.Files:
        self.adopt_settings()
        pending = [x for x in self.scoreboard.pending.values() if x.step <= step]
        manifest = self._agent.make_manifest()
        state = RunState(
            set_by_hooks={
                name: value
                for name, value in manifest["settings"].items()
                if name in self._set_earlier or value != self._first_values[name]
            },
            given=self._given,
            step=step,
            episodes=self.episodes,
            elapsed=self.elapsed,
            cpu_seconds=self.cpu_seconds,
            best_score=self.best_score,
            scores=self.scoreboard.text(up_to=step),
            callbacks=self._callbacks.encode(),
            pending=pending + self.substitutes(step, files),
        )
        run = {"settings": dataclasses.asdict(self._settings), "in_process": self._in_process}
        manifest |= {"score": score, "spaces": self._spaces, "run": run}
        return encode_checkpoint(files, manifest, state)
