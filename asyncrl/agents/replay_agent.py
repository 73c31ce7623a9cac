"""DQN's side of the trainer's contract: its state, its replay, and the updates that are due."""

import abc
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.actor_learner import LearnerPlan, PretrainingStatus
from asyncrl.agents.dqn_parts import require_trained_noise
from asyncrl.agents.dqn_progress import DUE, STEPS, UPDATES, Progress
from asyncrl.agents.experience import Experience
from asyncrl.agents.fit import check_dqn, check_explorer, run_once
from asyncrl.agents.history import Histories, following
from asyncrl.agents.imitation import Imitation, Pretraining, fill, make_room
from asyncrl.agents.network_agent import NetworkAgent, copy_of
from asyncrl.checks import nearest_count
from asyncrl.errors import MisfitError
from asyncrl.explorers import Explorer, ParameterNoise
from asyncrl.losses.loss import LossStatistics
from asyncrl.memory.limit import require_room
from asyncrl.network.inputs import evaluate, unbatch
from asyncrl.network.network import Network, Setup
from asyncrl.optimizers.shared import make_shared
from asyncrl.q_functions import QuadraticHead
from asyncrl.replay_buffers import (
    Demonstrations,
    Hindsight,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from asyncrl.replay_buffers.layout import Layout
from asyncrl.trees import map_leaves
from asyncrl.utils.seeds import separate_stream

_OF_ONE_RUN = ("_plan", "_has_learner", "actor_count", "_env_hindsight")
_MORE_PARTS = ("progress", "explorer", "pretraining")
_NORMALIZATION_BATCH = 32


class ReplayAgent(NetworkAgent):
    """Steps call for updates, and whoever learns does them: this process, or a learner."""

    saved_attributes = ("model", "optimizer", "target_model", "progress")
    model_copies = ("target_model",)
    optional_parts = (*NetworkAgent.optional_parts, *_MORE_PARTS)
    needs_learner = counts_updates = True
    _of_one_process: tuple[str, ...] = ("_env_hindsight",)
    _of_one_env = ("_last",)
    _needs_distribution = False

    replay_buffer: ReplayBuffer
    explorer: Explorer
    hindsight: Hindsight | None
    demonstrations: Demonstrations | None
    imitation: Imitation | None
    replay_start_size: int
    minibatch_size: int
    gamma: float
    double: bool
    clip_delta: bool
    eval_epsilon: float
    _window: int
    _last: tuple[Any, Any] | None  # The observation and action that await their result.
    _inputs: list[Any]

    _plan, _has_learner = LearnerPlan(), False
    _env_hindsight: Hindsight | None = None  # With the methods of this process's env.
    env_index: Any  # For a learner, also the sender.
    _bounds: tuple[Any, Any] | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        phi: Callable[[Any], Any],
        batch_states: Callable[..., Any],
        recurrent: bool,
        max_grad_norm: float | None,
        backend: str,
    ) -> None:
        if (capacity := self.replay_buffer.capacity or math.inf) < self.replay_start():
            raise ValueError(
                f"replay_start_size is {self.replay_start_size}, but the buffer holds only "
                f"{capacity} transitions, so learning would never start. Lower it."
            )
        require_trained_noise(model, optimizer)
        for head in (x for x in model.modules() if isinstance(x, QuadraticHead)):
            self._bounds = head.low.cpu().numpy(), head.high.cpu().numpy()
        self.target_model, self.progress = copy_of(model.cpu()), Progress()
        optimizer = make_shared(optimizer)
        super().__init__(model, optimizer, phi, batch_states, recurrent, max_grad_norm, backend)
        if self.demonstrations is not None and self.imitation is not None:
            self.pretraining = Pretraining()
            make_room(self.replay_buffer, self.demonstrations, self.imitation)

    @abc.abstractmethod
    def _update(self) -> None: ...

    @property
    def cumulative_steps(self) -> int:
        """The steps that all actors have taken."""
        return self.progress.count(STEPS)

    @property
    def optim_t(self) -> int:
        """The updates done, with any that were dropped."""
        return self.progress.count(UPDATES)

    t = cumulative_steps

    def get_statistics(self) -> list[tuple[str, float]]:
        averages, held = self.progress.statistics(), self.replay_buffer.held_states()
        held_q = math.nan if held is None else evaluate(self, unbatch(held)).max.mean().item()
        return [
            ("average_q", averages["average_q"]),
            ("average_loss", averages["average_loss"]),
            ("cumulative_steps", self.cumulative_steps),
            ("n_updates", self.optim_t),
            ("rlen", len(self.replay_buffer)),
            ("held_q", held_q * self.reward_unit),
            ("average_td_error", averages["average_td_error"]),
            ("epsilon", self.explorer.compute_epsilon(self._explorer_step())),
        ]

    def pretrain(self, env: Any) -> None:
        """For a loop of your own: learn from the demonstrations. This resets `env`.

        The trainers do it themselves. An agent that was loaded does only what is left to do.
        """
        if self.demonstrations is None:
            raise ValueError("There is nothing to pre-train on; give the agent demonstrations.")
        obs = env.reset()[0]
        self.check_fit(obs, env.action_space)
        self.prepare_replay(env, obs, steps=0)
        while self._is_pretraining():
            self._update()

    # For the algorithm.

    def _setup(self) -> Setup:
        parts = self.model, self.optimizer, self.phi, self.batch_states, self.recurrent
        rows = nearest_count(self.minibatch_size)
        return Setup(*parts, rows, self.device, batched=True, in_place=True)

    def _player_at(self, state: Any) -> Network:
        """The acting network, after it has seen `state`."""
        player = self._current_networks(state).player(in_place=not self._has_learner)
        player.play(state, version=self.optim_t // self._updates_per_version())
        return player

    def _record(self, statistics: LossStatistics) -> None:
        statistics["mean_q"] *= self.reward_unit
        self.progress.note_update(
            statistics["mean_q"], statistics["loss"], statistics["mean_td_error"]
        )
        if self.sampled_statistics.is_wanted:
            self.sampled_statistics.add(
                **{name: statistics[name] for name in self.progress_columns}
            )

    def _explorer_step(self) -> int:
        steps = self.run_step - 1 if self.run_step else self.cumulative_steps
        return steps // (self._plan.n_actors or 1)

    def _updates_per_version(self) -> int:
        return self._plan.actor_update_interval if self._has_learner else 1

    def _within_bounds(self, action: Any) -> Any:
        """Replay must hold the action that the env will get."""
        if self._bounds is None:
            return action
        return np.clip(np.ravel(action), *self._bounds).astype(np.float32)

    def replay_start(self) -> int:
        return max(self.replay_start_size, 1) if self.imitation is None else 0

    def _has_enough_replay(self) -> bool:
        return len(self.replay_buffer) >= self.replay_start()

    def _is_pretraining(self) -> bool:
        imitation = self.imitation
        return imitation is not None and int(self.pretraining.updates) < imitation.pretrain_updates

    def has_update_due(self) -> bool:
        if self._is_pretraining():
            return True
        if self.progress.backlog <= 0 or self.optim_t >= (self._plan.max_updates or math.inf):
            return False
        return len(self.replay_buffer) > 0 or self.imitation is not None

    def _require_demonstrations(self) -> None:
        if self.imitation is not None and not self.replay_buffer.demonstrated:
            raise RuntimeError("The demonstrations are not in replay; call agent.pretrain(env).")

    def _normalize(self, state: Any) -> None:
        if self._normalization is not None:
            obs = map_leaves(lambda x: x[-1], state.observations) if self.recurrent else state
            self._inputs.append(np.array(self.phi(obs)))
            if len(self._inputs) == _NORMALIZATION_BATCH:
                self._normalization.update(self._inputs)
                self._inputs = []

    # For the trainer.

    def saved_parts(self) -> dict[str, Any]:
        more = {name: getattr(self, name, None) for name in _MORE_PARTS}
        return super().saved_parts() | {k: x for k, x in more.items() if isinstance(x, nn.Module)}

    def join_run(self, shared: Any) -> None:
        explorer = self.explorer
        super().join_run(shared)
        names = ("replay_buffer", "demonstrations", "imitation", *_OF_ONE_RUN)
        vars(self).update({name: getattr(shared, name) for name in names})
        if not (isinstance(explorer, ParameterNoise) and explorer.can_share_scale(shared.explorer)):
            self.explorer = explorer

    def begin_run(self, step: int, plan: LearnerPlan, actors: int | None) -> None:
        """`actors` is None where this process does the learning too."""
        self._plan, self._has_learner, self.actor_count = plan, actors is not None, actors or 1
        if self._has_learner:
            self.learner_plan = LearnerPlan()
        self.progress.start_at(step)
        if not self._has_enough_replay():  # What was due cannot be done until it has refilled.
            self.progress.add(DUE, -self.progress.backlog)

    def end_run(self) -> None:
        self.publish_state()
        self.leave_worker()
        for name in _OF_ONE_RUN:
            vars(self).pop(name, None)

    def is_budget_spent(self) -> bool:
        return self.progress.count(DUE) >= (self._plan.max_updates or math.inf)

    def enter_worker(self, index: int, lasting_seed: int) -> None:
        super().enter_worker(index, lasting_seed)
        self.explorer.enter_actor(index, self.actor_count)

    def leave_worker(self) -> None:
        super().leave_worker()
        self.replay_buffer.stop_all_episodes()

    def shared_replay(self) -> ReplayBuffer:
        return self.replay_buffer

    def prepare_replay(self, env: Any, obs: Any, steps: int) -> None:
        layout, buffer = self._fit_env(env, obs), self.replay_buffer
        copies = 1 + (self.hindsight.n_goals if self.hindsight else 0)
        held = min(buffer.capacity or 0, len(buffer) + copies * steps)
        require_room(layout.step_bytes * held, f"{held:,}")
        self._lay_out(layout, env.action_space)

    def update_count(self) -> int:
        return self.optim_t

    def update_backlog(self) -> int:
        return self.progress.backlog if self._has_learner else 0

    def update_if_due(self) -> bool:
        if is_due := self.has_update_due():
            self._update()
        return is_due

    def pretraining_status(self) -> PretrainingStatus | None:
        if self.imitation is None or not self._is_pretraining():
            return None
        done, steps = int(self.pretraining.updates), len(self.demonstrations or ())
        return PretrainingStatus(done, self.imitation.pretrain_updates, steps)

    def keep_actions_within(self, space: gym.Space[Any]) -> None:
        self._bounds = None
        if isinstance(space, gym.spaces.Box):
            self._bounds = space.low.ravel(), space.high.ravel()

    def check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        value = run_once(lambda: evaluate(self, [self.first_state(obs)]))
        check_dqn(value, action_space, self._needs_distribution)
        check_explorer(self.explorer, action_space)
        if self.eval_epsilon and isinstance(action_space, gym.spaces.Box):
            raise MisfitError(f"eval_epsilon is {self.eval_epsilon}; leave it at 0 for a Box.")

    def first_state(self, obs: Any) -> Any:
        return following(None, obs, self._window) if self.recurrent else obs

    def _fit_env(self, env: Any, obs: Any) -> Layout:
        """The layout of this env's transitions. Raises MisfitError if a part does not suit it."""
        if self.hindsight is not None:
            self._env_hindsight = self.hindsight.for_env(env, obs)
            self._experience = Experience(self._env_hindsight)
        if self.demonstrations is not None and self.process_idx == 0:
            self.demonstrations.check(env)
        self.keep_actions_within(env.action_space)
        action = np.zeros(len(self._bounds[0])) if self._bounds else 0
        layout = self.replay_buffer.layout_of(self.first_state(obs), action)
        if (store := self.replay_buffer.find_store()) is not None and store.layout != layout:
            raise MisfitError(
                f"The buffer holds {store.layout.describe()}, but this env has "
                f"{layout.describe()}. Use a new buffer, or a new outdir."
            )
        return layout

    def _lay_out(self, layout: Layout, action_space: gym.Space[Any]) -> None:
        """One process must go first."""
        store, kept = self.replay_buffer.lay_out(layout), self.replay_buffer.demonstrated
        if isinstance(action_space, gym.spaces.Discrete):
            store.reserve_masks(int(action_space.n))
        if self.demonstrations is None or kept is None:
            return
        fill(kept, self.demonstrations, layout, action_space, self._window)
        if self.scale_rewards and not self.reward_scale.sums[0]:
            for episode in self.demonstrations.episodes:
                rewards = episode.rewards.tolist()
                self.reward_scale.add(self._returns.measure(None, rewards, self.gamma, ended=True))
        if self._normalization is not None and not self._normalization.count:
            for episode in self.demonstrations.episodes:
                shown = map(episode.observation, range(len(episode)))
                self._normalization.update([self.phi(obs) for obs in shown])

    def warm_up(self, synchronous: bool) -> str:
        buffer = PrioritizedReplayBuffer(1)  # Replay has kernels too.
        buffer.append(0, 0, 0, 0)
        with separate_stream(0):
            buffer.sample(1)
        self.progress.add(STEPS, 0)
        return super().warm_up(synchronous)

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._last, self._inputs = None, []
        self._histories = Histories(self._window)
        self._experience = Experience(self._env_hindsight or self.hindsight)
