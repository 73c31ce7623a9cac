"""The loop that every worker runs."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv

from asyncrl.agents.agent import LastStep
from asyncrl.callbacks import StopRun
from asyncrl.episodes import Game, Player, game_goes_on
from asyncrl.errors import MisfitError
from asyncrl.experiments.curves import Sampler
from asyncrl.experiments.evaluation import numbers_in
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STARTING
from asyncrl.experiments.shared.hyperparameters import SettingsView
from asyncrl.experiments.store.replay_files import EpisodeJournal, check_room, check_storable
from asyncrl.experiments.workers import profile as stages
from asyncrl.experiments.workers.batching import AllAtOnce, OneByOne, Together, check_vector_env
from asyncrl.experiments.workers.env_facts import EnvFacts
from asyncrl.experiments.workers.evaluation_clock import EvaluationClock
from asyncrl.experiments.workers.evaluator import ENV, TRAINING, Evaluator, env_statistics
from asyncrl.experiments.workers.learner import pace, pretrain
from asyncrl.experiments.workers.rollout_learner import LocalOutbox
from asyncrl.experiments.workers.vector_player import VectorPlayer
from asyncrl.observations import holds_only_arrays
from asyncrl.replay_buffers.rollout import Outbox
from asyncrl.trees import copied
from asyncrl.utils.seeds import derive_seed, seed_generators, separate_stream
from asyncrl.vector_envs import as_single


class Worker(Evaluator):
    _players: list[Any]  # One `VectorPlayer`, or a `Player` for each env.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        settings = self._settings
        self._journal: EpisodeJournal | None = None
        self._hooks = list(self._job.step_hooks)
        self._shares_settings = bool(self._job.step_hooks or self._job.evaluation_hooks)
        periodic = [
            (settings.eval_interval, self._begin_evaluation),
            (settings.checkpoint_freq, self._checkpoint),
        ]
        self._periodic = [(interval, call) for interval, call in periodic if interval]
        self._next_due = 0  # No periodic call comes before this step.

    def run(self) -> None:
        with self._cleanup:
            seed_generators(derive_seed(self._seed, TRAINING))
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
        agent, player = self._agent, self._players[0]
        pretrain(agent, self._job.has_learner, self._keep_going)
        self._evaluation_clock = EvaluationClock(self._settings.eval_seconds, self._elapsed)
        self._sampler = Sampler(agent, self._counters.first_step, self._settings.steps, self._send)
        self._hooks = [self._timed(stages.HOOKS, hook) for hook in self._hooks]
        if self._profiler:
            self._profiler.start()
        if isinstance(player, VectorPlayer):
            step = self._play_vector(player)
        else:
            self._reset_env = self._timed(stages.ENV_RESET, self._reset)
            for player in self._players:
                self._report_start(player.info, self._counters.first_step)
            step = self._play_together() if agent.env_count > 1 else self._play()
        if step:
            self._shared_settings.exchange(self._index, step)
            self._sampler.report()
            self._send(self._sampler.count_updates())
        if self._profiler:
            self._profiler.pause()
            self._send(self._profiler.report())

    def _play(self) -> int:
        """Play the envs in turn, for a rollout each. Returns the last step."""
        agent, heartbeats, index, step = self._agent, self._counters.heartbeats, self._index, 0
        act, observe = (
            self._timed(stages.ACT, agent.act),
            self._timed(stages.OBSERVE, agent.observe),
        )
        step_env = self._timed(stages.ENV_STEP, Player.step)
        for step in self._claim_steps():
            heartbeats[index] += 1
            agent.run_step, player = step, self._players[agent.env_index]
            action = act(player.obs, player.info)
            reward, done, reset, game = result = step_env(player, action)
            observe(player.obs, reward, done, reset, player.info)
            if game:
                self._send(self._game_ended(player, game, player.info, step))
            if done or reset or self._hooks or step >= self._next_due:
                self._after_step(player, action, result, step)
            if not agent.is_mid_rollout():
                self._next_env()
                self._between_rollouts(step)
        return step

    def _play_together(self) -> int:
        """Act for all envs in one call, and then step each."""
        agent, heartbeats, index, step = self._agent, self._counters.heartbeats, self._index, 0
        actor, claimed, count = Together(agent, self._players), self._claim_steps(), agent.env_count
        act, observe = (
            self._timed(stages.ACT, actor.act),
            self._timed(stages.OBSERVE, actor.observe),
        )
        step_env = self._timed(stages.ENV_STEP, Player.step)
        while True:
            results: list[Any] = []
            for (env, player), step in zip(enumerate(self._players), claimed, strict=False):
                heartbeats[index] += 1
                agent.run_step, agent.env_index = step, env
                if not env:
                    actions = act()
                reward, done, reset, game = result = step_env(player, actions[env])
                # An env's reset may write over the array.
                obs = copied(player.obs) if done or reset else player.obs
                results.append((obs, float(reward), done, reset))
                if env == count - 1:
                    observe(results)
                if game:
                    self._send(self._game_ended(player, game, player.info, step))
                if done or reset or self._hooks or step >= self._next_due:
                    self._after_step(player, actions[env], result, step)
            if len(results) < count:
                return step
            if not agent.is_mid_rollout():
                self._between_rollouts(step)

    def _after_step(self, player: Player, action: Any, result: Any, step: int) -> None:
        if self._hooks:
            self._call_hooks(player.env, LastStep(action, *result[:3]), step)
        if step >= self._next_due:
            self._call_periodic([step])
        if player.needs_reset:
            self._reset_env(player)

    def _call_periodic(self, steps: list[int]) -> None:
        for interval, periodic_call in self._periodic:
            for due in [step for step in steps if step % interval == 0]:
                periodic_call(due)
        dues = (steps[-1] - steps[-1] % interval + interval for interval, _ in self._periodic)
        self._next_due = min(dues, default=self._settings.steps)

    def _play_vector(self, player: VectorPlayer) -> int:
        """At the run's end, an env that is left without a step number steps for nothing."""
        agent, claimed, step = self._agent, self._claim_steps(), self._counters.first_step
        actor = (OneByOne if agent.why_not_batched() else AllAtOnce)(agent, player)
        act, observe = (
            self._timed(stages.ACT, actor.act),
            self._timed(stages.OBSERVE, actor.observe),
        )
        step_env = self._timed(stages.ENV_STEP, player.step)
        while numbers := list(itertools.islice(claimed, len(player.envs))):
            self._counters.heartbeats[self._index] += 1
            for env in player.began.tolist() if self._job.reports_starts else ():
                self._report_start(player.info(env), step)
            actions = act(numbers)
            steps, games = step_env(actions)
            observe(steps, numbers)
            if ends := [
                self._game_ended(player, game, info, numbers[row])
                for row, (game, info) in games.items()
                if row < len(numbers)
            ]:
                self._send(messages.GamesEnded(ends))
            if self._hooks:
                taken = actions.tolist() if actions.ndim == 1 else actions
                columns = steps.envs, steps.rewards, steps.done, steps.reset
                rows = zip(numbers, taken, *(x.tolist() for x in columns), strict=False)
                for agent.run_step, action, env, reward, done, reset in rows:
                    actor.show(env)
                    last_step = LastStep(action, reward, done, reset)
                    self._call_hooks(player.env, last_step, agent.run_step)
            if (step := numbers[-1]) >= self._next_due:
                self._call_periodic(numbers)
            if self._journal and games:
                self._journal.save_if_due()
            if not actor.is_mid_rollout():
                self._between_rollouts(step)
        return step * (step > self._counters.first_step)

    def _call_hooks(self, env: Any, last_step: LastStep, step: int) -> None:
        for hook in self._hooks:
            self._agent.last_step = last_step
            try:
                hook(env, self._agent, step)
            except StopRun as stop:
                self._stop(stop)

    def _between_rollouts(self, step: int) -> None:
        if self._shares_settings:
            self._share_settings(step)
        if step >= self._sampler.next_step or time.monotonic() >= self._sampler.next_time:
            if self._job.has_callbacks:  # They may have changed a setting.
                self._share_settings(step)
            self._sampler.sample(step)
            if self._index == 0 and not self._settings.synchronous:
                self._evaluate_if_time(step)

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._profiler.timed(stage, function) if self._profiler else function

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

    def _next_env(self) -> None:
        self._agent.env_index = (self._agent.env_index + 1) % len(self._players)

    def _reset(self, player: Player) -> None:
        if self._journal:
            self._journal.save_if_due()
        is_new_game = not game_goes_on(player.info)
        player.reset()
        if is_new_game:
            self._report_start(player.info, self._agent.run_step)

    def _report_start(self, info: dict[str, Any], step: int) -> None:
        if self._job.reports_starts:
            self._send(messages.GameBegan(step, numbers_in(info)))

    def _game_ended(self, player: Any, game: Game, info: Any, step: int) -> messages.GameEnded:
        self._env_facts.note_masks(player)
        numbers = numbers_in(info) if self._job.has_callbacks else {}
        return messages.GameEnded(step, game.score, game.steps, game.success, numbers)

    def _make_agent(self) -> None:
        if self._job.make_agent is not None:
            self._agent = self._job.make_agent(self._index)
            self._agent.join_run(self._job.agent)
        seed = derive_seed(self._settings.seed_of(self._index), self._index)
        self._agent.enter_worker(self._index, seed)
        self._agent.worker_count = self._job.remote_actors or self._settings.workers
        self._shared_settings = SettingsView(self._counters.settings, self._agent)
        self._shared_settings.adopt()

    def _get_ready(self) -> None:
        """Start the training envs and the replay. Raises MisfitError if they do not suit."""
        self._env_facts = EnvFacts(self._agent, self._counters.first_step == 0, self._send)
        self._make_players()
        for k, player in enumerate(self._players):
            self._first_reset(player, derive_seed(self._seed, ENV, k))
        player, buffer = self._players[0], self._agent.own_replay()
        env, obs = as_single(player.env), player.obs
        self._env_facts.note_start(player, env, is_first_worker=self._index == 0)
        if self._checks_fit():
            with separate_stream(self._seed):
                self._agent.check_fit(obs, env.action_space)
        if self._agent.needs_learner or self._job.sends_rollouts or buffer is not None:
            check_storable(obs, player.observation_space)
        if self._job.sends_rollouts:
            self._agent.send_rollouts(self._make_outbox(), env.action_space)
        elif self._agent.shared_replay() is not None:
            self._agent.prepare_replay(env, obs, self._settings.steps)
        elif buffer is not None:
            check_room(buffer, obs, self._settings)
            self._journal = EpisodeJournal(buffer, self._index, self._replay_files, self._send)
        spaces = {"observation": str(env.observation_space), "action": str(env.action_space)}
        names = [name for name, _ in [*self._agent.get_statistics(), *env_statistics(env)]]
        self._send(messages.Ready(spaces, names))

    def _make_outbox(self) -> Outbox:
        assert self._counters.rollout_queue is not None
        return LocalOutbox(self._counters.rollout_queue, self._index, self._keep_going)

    def _checks_fit(self) -> bool:
        return self._index == 0

    def _make_players(self) -> None:
        agent, count = self._agent, self._settings.envs_per_worker
        self._players = []
        for k in range(count):
            if isinstance(env := self._make_env(self._index * count + k, False), VectorEnv):
                check_vector_env(self._job, agent)
                self._players = [VectorPlayer(env, agent)]
                agent.env_count = 1 if agent.why_not_batched() else env.num_envs
                return
            self._env_facts.note_wrappers(env)
            self._players.append(Player(env, self._settings.max_episode_len, agent))
        can_stack = holds_only_arrays(self._players[0].observation_space)
        agent.env_count = agent.batched_envs(count) if can_stack else 1

    def _checkpoint(self, step: int) -> None:
        self._share_settings(step)
        self._send(messages.CheckpointDue(step, self._files_of(self._agent)))
        if self._journal:
            self._journal.save()
