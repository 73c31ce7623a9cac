"""The part of a worker that makes envs, and evaluates frozen weights."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.agents.statistics import Statistics
from asyncrl.callbacks import StopRun
from asyncrl.episodes import Player, seed_unless_seeded
from asyncrl.experiments.evaluation import numbers_in, play_games, summarise, try_both_ways
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STOPPING, SharedCounters
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.experiments.workers.evaluation_clock import EvaluationClock
from asyncrl.experiments.workers.profile import Profiler
from asyncrl.utils.seeds import derive_seed, separate_stream

TRAINING, ENV, EVALUATION = range(3)  # Keys of a worker's random streams.


class Assignment(NamedTuple):
    """What sets one worker apart."""

    number: int
    seed: int
    evaluations: dict[int, messages.Files]  # Snapshots that a crash or a stop left unplayed.
    replay_files: list[Path]
    elapsed: float = 0.0  # The run's, when the worker starts.


class Evaluator:
    _shared_settings: SettingsView
    _evaluation_clock: EvaluationClock

    def __init__(
        self,
        job: Job,
        counters: SharedCounters,
        assignment: Assignment,
        send: Callable[[Any], None],
    ) -> None:
        self._job, self._settings, self._counters, self._send = job, job.settings, counters, send
        self._index, self._seed, self._unplayed, self._replay_files, self._elapsed = assignment
        self._agent = job.agent
        self._test_player: Player | None = None
        self._profiler = Profiler() if job.settings.profile else None
        self._cleanup = contextlib.ExitStack()

    def _make_env(self, index: int, test: bool) -> Any:
        self._keep_going()
        env = self._job.make_env(index, test)
        if not hasattr(env, "step"):
            raise TypeError(f"make_env returned {env!r}; return a Gymnasium env.")
        self._close_later(env)
        return env

    def _close_later(self, env: Any) -> None:
        self._cleanup.callback(env.close)

    def _first_reset(self, player: Any, seed: int) -> bool:
        """Returns False if the user has seeded the env. That seed stands."""
        space = player.env.action_space
        if getattr(space, "_np_random", False) is None:
            space.seed(derive_seed(seed))
        player.reset(first_seed := seed_unless_seeded(player.env, seed))
        return first_seed is not None

    def _share_settings(self, step: int) -> None:
        self._shared_settings.exchange(self._index, step)

    def _stop(self, stop: StopRun) -> None:
        self._send(messages.StopAsked(str(stop)))
        self._counters.phase[0] = STOPPING  # Now, before any further step.

    def _files_of(self, agent: Any) -> messages.Files:
        return agent.encode_state()

    def _play_snapshots(self, snapshots: dict[int, messages.Files]) -> None:
        for step, files in snapshots.items():
            frozen = self._agent.make_snapshot()
            frozen.decode_state(files)
            self._evaluate(frozen, step)

    def _evaluate_if_time(self, step: int) -> None:
        if self._evaluation_clock.is_due():
            interval = self._settings.eval_interval
            if not interval or step % interval:  # A multiple has just been evaluated.
                self._begin_evaluation(step)
            self._evaluation_clock.advance()

    def _begin_evaluation(self, step: int) -> None:
        if self._profiler:
            self._profiler.pause()
        self._share_settings(step)
        frozen = self._agent.make_snapshot()
        self._send(messages.EvaluationBegan(step, self._files_of(frozen)))
        self._evaluate(frozen, step)
        if self._profiler:
            self._profiler.start()

    def _evaluate(self, frozen: Any, step: int) -> None:
        settings, seed = self._settings, derive_seed(self._seed, EVALUATION, step)
        infos = Statistics()
        with separate_stream(seed):
            if self._test_player is None:
                limit = settings.eval_max_episode_len or settings.max_episode_len
                self._test_player = Player(self._make_env(self._index, True), limit, self._agent)
                self._may_seed_test_env = self._first_reset(self._test_player, seed)
            else:
                self._test_player.reset()
            player, length = self._test_player, (settings.eval_n_steps, settings.eval_n_episodes)
            found = None
            if frozen.act_deterministically is None:
                trial_seed = seed if self._may_seed_test_env else None
                found = try_both_ways(player, frozen, *length, trial_seed, self._keep_going)
                env_statistics(player.env)  # An env may count from one such call to the next.
            games = play_games(
                player, frozen, *length, self._keep_going, lambda x: infos.add(**numbers_in(x))
            )
        if not games:
            return
        stats = summarise(games)
        agent_stats, env_stats = self._agent.get_statistics(), env_statistics(player.env)
        for hook in self._job.evaluation_hooks:
            try:
                hook(
                    env=player.env,
                    agent=self._agent,
                    evaluator=frozen,
                    step=step,
                    eval_stats=stats,
                    agent_stats=agent_stats,
                    env_stats=env_stats,
                )
            except StopRun as stop:
                self._stop(stop)
        extra = [(name, float(value)) for name, value in [*agent_stats, *env_stats]]
        self._report(messages.EvaluationEnded(step, stats, extra, infos.take_means(), found))

    def _report(self, evaluation: messages.EvaluationEnded) -> None:
        self._send(evaluation)

    def _keep_going(self) -> bool:
        self._counters.heartbeats[self._index] += 1
        return self._counters.phase[0] == RUNNING


def env_statistics(env: Any) -> messages.Statistics:
    return list(env.get_statistics()) if hasattr(env, "get_statistics") else []
