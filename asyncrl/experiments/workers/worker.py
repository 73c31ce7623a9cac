"""The loop that every worker runs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.agents.agent import LastStep
from asyncrl.agents.statistics import Statistics
from asyncrl.callbacks import StopRun
from asyncrl.episodes import Game, Player, game_goes_on, seed_unless_seeded
from asyncrl.errors import MisfitError
from asyncrl.experiments.curves import Sampler
from asyncrl.experiments.evaluation import numbers_in, play_games, summarise, try_both_ways
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STARTING, STOPPING, SharedCounters
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.experiments.store.replay_files import (
    EpisodeJournal,
    check_room,
    check_storable,
)
from asyncrl.experiments.workers import profile as stages
from asyncrl.experiments.workers.env_facts import EnvFacts
from asyncrl.experiments.workers.evaluation_clock import EvaluationClock
from asyncrl.experiments.workers.learner import pace, pretrain
from asyncrl.experiments.workers.rollout_learner import LocalOutbox
from asyncrl.replay_buffers.rollout import Outbox
from asyncrl.utils.seeds import derive_seed, seed_generators, separate_stream

_TRAINING, _ENV, _EVALUATION = range(3)  # Keys of a worker's random streams.


class Assignment(NamedTuple):
    """What sets one worker apart."""

    number: int
    seed: int
    evaluations: dict[int, messages.Files]  # Snapshots that a crash or a stop left unplayed.
    replay_files: list[Path]
    elapsed: float = 0.0  # The run's, when the worker starts.


class Worker:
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
        self._players: list[Player] = []
        self._test_player: Player | None = None
        self._journal: EpisodeJournal | None = None
        self._profiler = stages.Profiler() if job.settings.profile else None
        self._cleanup = contextlib.ExitStack()
        self._hooks = list(job.step_hooks)
        periodic = [
            (job.settings.eval_interval, self._begin_evaluation),
            (job.settings.checkpoint_freq, self._checkpoint),
        ]
        self._periodic = [
            (interval, periodic_call) for interval, periodic_call in periodic if interval
        ]

    def run(self) -> None:
        with self._cleanup:
            seed_generators(derive_seed(self._seed, _TRAINING))
            self._make_agent()
            try:
                self._get_ready()
            except MisfitError as error:
                self._send(messages.Refused(str(error)))
                return
            while self._counters.phase[0] == STARTING:
                time.sleep(0.005)
            self._play_snapshots(self._unplayed)
            try:
                self._train()
            finally:
                if self._journal:
                    self._journal.close()
                self._agent.leave_worker()
            self._send(messages.Finished())

    def _train(self) -> None:
        """Play the envs in turn, one rollout each, until the steps run out."""
        agent, heartbeats, index = self._agent, self._counters.heartbeats, self._index
        timed = self._profiler.timed if self._profiler else lambda _, function: function
        act = timed(stages.ACT, agent.act)
        observe = timed(stages.OBSERVE, agent.observe)
        step_env = timed(stages.ENV_STEP, Player.step)
        reset_env = timed(stages.ENV_RESET, self._reset)
        hooks = [timed(stages.HOOKS, hook) for hook in self._hooks]
        step, shares_settings = 0, bool(self._job.step_hooks or self._job.evaluation_hooks)
        pretrain(agent, self._job.has_learner, self._keep_going)
        for player in self._players:
            self._report_start(player, self._counters.first_step)
        self._evaluation_clock = EvaluationClock(self._settings.eval_seconds, self._elapsed)
        sampler = Sampler(agent, self._counters.first_step, self._settings.steps, self._send)
        clock = time.monotonic
        if self._profiler:
            self._profiler.start()
        for step in self._claim_steps():
            heartbeats[index] += 1
            agent.run_step, player = step, self._players[agent.env_index]
            action = act(player.obs, player.info)
            reward, done, reset, game = step_env(player, action)
            observe(player.obs, reward, done, reset, player.info)
            if game:
                self._report_end(player, game, step)
            for hook in hooks:
                agent.last_step = LastStep(action, reward, done, reset)
                try:
                    hook(player.env, agent, step)
                except StopRun as stop:
                    self._stop(stop)
            for interval, periodic_call in self._periodic:
                if step % interval == 0:
                    periodic_call(step)
            if player.needs_reset:
                reset_env(player)
            if not agent.is_mid_rollout():
                self._next_env()
                if shares_settings:
                    self._share_settings(step)
                if step >= sampler.next_step or clock() >= sampler.next_time:
                    if self._job.has_callbacks:  # They may have changed a setting.
                        self._share_settings(step)
                    sampler.sample(step)
                    if index == 0 and not self._settings.synchronous:
                        self._evaluate_if_time(step)
        if step:
            self._shared_settings.exchange(index, step)
            sampler.report()
            self._send(sampler.count_updates())
        if self._profiler:
            self._profiler.pause()
            self._send(self._profiler.report())

    def _claim_steps(self) -> Iterator[int]:
        phase, claim, last = (
            self._counters.phase,
            self._counters.steps.increment,
            self._settings.steps,
        )
        is_paced = self._agent.counts_updates
        while (
            (not is_paced or pace(self._agent, self._keep_going))
            and phase[0] == RUNNING
            and (step := claim()) <= last
        ):
            yield step

    def _share_settings(self, step: int) -> None:
        self._shared_settings.exchange(self._index, step)

    def _next_env(self) -> None:
        self._agent.env_index = (self._agent.env_index + 1) % len(self._players)

    def _reset(self, player: Player) -> None:
        if self._journal:
            self._journal.save_if_due()
        is_new_game = not game_goes_on(player.info)
        player.reset()
        if is_new_game:
            self._report_start(player, self._agent.run_step)

    def _report_start(self, player: Player, step: int) -> None:
        if self._job.reports_starts:
            self._send(messages.GameBegan(step, numbers_in(player.info)))

    def _report_end(self, player: Player, game: Game, step: int) -> None:
        self._env_facts.note_masks(player)
        info = numbers_in(player.info) if self._job.has_callbacks else {}
        self._send(messages.GameEnded(step, game.score, game.steps, game.success, info))

    def _stop(self, stop: StopRun) -> None:
        self._send(messages.StopAsked(str(stop)))
        self._counters.phase[0] = STOPPING  # Now, before any further step.

    def _make_agent(self) -> None:
        if self._job.make_agent is not None:
            self._agent = self._job.make_agent(self._index)
            self._agent.join_run(self._job.agent)
        seed = derive_seed(self._settings.seed_of(self._index), self._index)
        self._agent.enter_worker(self._index, seed)
        self._shared_settings = SettingsView(self._counters.settings, self._agent)
        self._shared_settings.adopt()

    def _get_ready(self) -> None:
        """Start the training envs and the replay. Raises MisfitError if they do not suit."""
        count, buffer = self._settings.envs_per_worker, self._agent.own_replay()
        self._env_facts = EnvFacts(self._agent, self._counters.first_step == 0, self._send)
        self._players = [self._make_player(self._index * count + k, False) for k in range(count)]
        for k, player in enumerate(self._players):
            self._first_reset(player, derive_seed(self._seed, _ENV, k))
        env, obs = self._players[0].env, self._players[0].obs
        self._env_facts.note_start(self._players[0], is_first_worker=self._index == 0)
        if self._checks_fit():
            with separate_stream(self._seed):
                self._agent.check_fit(obs, env.action_space)
        if self._agent.needs_learner or self._job.sends_rollouts or buffer is not None:
            check_storable(obs, self._players[0].observation_space)
        if self._job.sends_rollouts:
            self._agent.send_rollouts(self._make_outbox(), env.action_space)
        elif self._agent.shared_replay() is not None:
            self._agent.prepare_replay(env, obs, self._settings.steps)
        elif buffer is not None:
            check_room(buffer, obs, self._settings)
            self._journal = EpisodeJournal(buffer, self._index, self._replay_files, self._send)
        spaces = {"observation": str(env.observation_space), "action": str(env.action_space)}
        names = [name for name, _ in [*self._agent.get_statistics(), *_env_statistics(env)]]
        self._send(messages.Ready(spaces, names))

    def _make_outbox(self) -> Outbox:
        assert self._counters.rollout_queue is not None
        return LocalOutbox(self._counters.rollout_queue, self._index, self._keep_going)

    def _checks_fit(self) -> bool:
        return self._index == 0

    def _make_player(self, index: int, test: bool) -> Player:
        self._keep_going()
        env = self._job.make_env(index, test)
        if not hasattr(env, "step"):
            raise TypeError(f"make_env returned {env!r}; return a Gymnasium env.")
        self._close_later(env)
        own_limit = self._settings.eval_max_episode_len if test else None
        if not test:
            self._env_facts.note_wrappers(env)
        return Player(env, own_limit or self._settings.max_episode_len, self._agent)

    def _close_later(self, env: Any) -> None:
        self._cleanup.callback(env.close)

    def _first_reset(self, player: Player, seed: int) -> bool:
        """Returns False if the user has seeded the env. That seed stands."""
        space = player.env.action_space
        if getattr(space, "_np_random", False) is None:
            space.seed(derive_seed(seed))
        player.reset(first_seed := seed_unless_seeded(player.env, seed))
        return first_seed is not None

    def _checkpoint(self, step: int) -> None:
        self._share_settings(step)
        self._send(messages.CheckpointDue(step, self._files_of(self._agent)))
        if self._journal:
            self._journal.save()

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
        settings, seed = self._settings, derive_seed(self._seed, _EVALUATION, step)
        infos = Statistics()
        with separate_stream(seed):
            if self._test_player is None:
                self._test_player = self._make_player(self._index, test=True)
                self._may_seed_test_env = self._first_reset(self._test_player, seed)
            else:
                self._test_player.reset()
            player, length = self._test_player, (settings.eval_n_steps, settings.eval_n_episodes)
            found = None
            if frozen.act_deterministically is None:
                trial_seed = seed if self._may_seed_test_env else None
                found = try_both_ways(player, frozen, *length, trial_seed, self._keep_going)
                _env_statistics(player.env)  # An env may count from one such call to the next.
            games = play_games(
                player, frozen, *length, self._keep_going, lambda x: infos.add(**numbers_in(x))
            )
        if not games:
            return
        stats = summarise(games)
        agent_stats, env_stats = self._agent.get_statistics(), _env_statistics(player.env)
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


def _env_statistics(env: Any) -> messages.Statistics:
    return list(env.get_statistics()) if hasattr(env, "get_statistics") else []
