"""Actor-critic with experience replay (Wang et al. 2017, Algorithms 1 to 3)."""

import logging
import math
from collections.abc import Callable, Hashable
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.fit import check_acer
from asyncrl.agents.rollout_agent import RolloutAgent, blame, copy_of, running_mean
from asyncrl.checks import real_number, whole_number
from asyncrl.losses.acer import AcerSettings
from asyncrl.masks import Legal, stacked
from asyncrl.network.acer import AcerBackend, CompiledAcer, EagerAcer
from asyncrl.policies import ACERContinuousActionHead, ACERDiscreteActionHead
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.replay_buffers.episode import EpisodeWriter, Window
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import copied, is_finite
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["ACER", "ACERContinuousActionHead", "ACERDiscreteActionHead"]


@typed
class ACER(RolloutAgent[AcerBackend]):
    """Learn from each rollout, store it, and then learn from `n_times_replay` stored ones.

    Args:
        model: Ends in `ACERDiscreteActionHead` or `ACERContinuousActionHead`.
        optimizer, t_max, gamma, beta, phi, act_deterministically, max_grad_norm, recurrent,
            backend: As for `A3C`.
        replay_buffer: Each worker fills a copy of its own. None: no replay.
        pi_loss_coef, Q_loss_coef: The weights of the policy and value losses.
        use_trust_region: Limit each step's move away from the average policy.
        trust_region_alpha: How much of the average weights each update keeps.
        trust_region_delta: The limit.
        truncation_threshold: c, the largest importance weight. None: no truncation.
        disable_online_update: Learn from replay alone.
        n_times_replay: Replayed updates for each rollout.
        replay_start_size: Replay begins when a worker's finished episodes hold this many steps.
        normalize_loss_by_steps: Divide a rollout's loss by its length.
        use_Q_opc: Take advantages from Q_opc, as the paper does for continuous actions.
        average_entropy_decay, average_value_decay, average_kl_decay: Per step, for the statistics.
        logger: Has no effect.
    """

    saved_attributes = ("model", "optimizer", "shared_average_model")
    hyperparameters = (
        *("t_max", "gamma", "beta", "pi_loss_coef", "Q_loss_coef", "max_grad_norm"),
        *("use_trust_region", "trust_region_alpha", "trust_region_delta", "truncation_threshold"),
        *("disable_online_update", "n_times_replay", "replay_start_size", "use_Q_opc"),
        *("normalize_loss_by_steps", "act_deterministically"),
    )
    _model_copies = ("shared_average_model",)
    _figure_names = ("loss", "entropy", "gradient_norm", "mean_value")
    _steps: list[tuple[Any, Any, Any, Legal]]  # Each observation, action, policy and mask.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        replay_buffer: EpisodicReplayBuffer | None,
        beta: float = 0.01,
        phi: Callable[[Any], Any] = identity,
        pi_loss_coef: float = 1.0,
        Q_loss_coef: float = 0.5,
        use_trust_region: bool = True,
        trust_region_alpha: float = 0.99,
        trust_region_delta: float = 1,
        truncation_threshold: float | None = 10,
        disable_online_update: bool = False,
        n_times_replay: int = 8,
        replay_start_size: int = 10**4,
        normalize_loss_by_steps: bool = True,
        act_deterministically: bool | None = False,
        max_grad_norm: float | None = None,
        recurrent: bool = False,
        use_Q_opc: bool = False,
        average_entropy_decay: float = 0.999,
        average_value_decay: float = 0.999,
        average_kl_decay: float = 0.999,
        logger: logging.Logger | None = None,
        *,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        if truncation_threshold is not None:
            real_number("truncation_threshold", truncation_threshold)
        self.beta = real_number("beta", beta, -math.inf)
        self.pi_loss_coef = real_number("pi_loss_coef", pi_loss_coef)
        self.Q_loss_coef = real_number("Q_loss_coef", Q_loss_coef)
        self.trust_region_alpha = real_number("trust_region_alpha", trust_region_alpha, 0, 1)
        self.trust_region_delta = real_number("trust_region_delta", trust_region_delta)
        self.n_times_replay = whole_number("n_times_replay", n_times_replay, 0)
        self.replay_start_size = whole_number("replay_start_size", replay_start_size, 0)
        self.use_trust_region, self.truncation_threshold = use_trust_region, truncation_threshold
        self.disable_online_update, self.use_Q_opc = disable_online_update, use_Q_opc
        self.normalize_loss_by_steps = normalize_loss_by_steps
        self.act_deterministically = act_deterministically
        self.average_entropy_decay = real_number("average_entropy_decay", average_entropy_decay)
        self.average_value_decay = real_number("average_value_decay", average_value_decay)
        self.average_kl_decay = real_number("average_kl_decay", average_kl_decay)
        self.average_value = self.average_entropy = self.average_kl = 0.0
        self.replay_buffer, self.shared_average_model = replay_buffer, copy_of(model)
        self._check_replay()
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    def _act(self, obs: Any, legal: Legal) -> Any:
        action, behaviour = self._learner.act(obs, legal)
        self._steps.append((copied(obs), copied(action), behaviour, legal))
        return action

    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        (observations, actions, behaviour, masks), self._steps = zip(*self._steps, strict=True), []
        legal = stacked([*masks, self._last_legal])
        rollout = Window([*observations, last_obs], np.array(actions), rewards, None, done, legal)
        seen = rollout.observations[: len(rewards) + (not done)]
        sound = is_finite([rewards, *seen, behaviour])
        if self._outbox is not None:
            writer = EpisodeWriter(observations[0])
            for obs in rollout.observations[1:]:
                writer.add_observation(obs)
            steps = writer.finish_with(
                actions, rewards, behaviour, done, [*masks, self._last_legal]
            )
            self._outbox.send(self._as_rollout(steps, reset))
        elif sound:
            self._digest(rollout, behaviour, reset, self._env_index)
        else:
            self._note_update(blame(rewards, seen, "model output"))
            self._stop_episode(self._env_index)
        return sound

    def _absorb(self, rollout: Rollout) -> int:
        """As a learner. The rollout's policy lags, so it is corrected as a replayed one is."""
        steps, is_sound = rollout.steps, self._admit(rollout)
        if not (is_sound and rollout.goes_on):
            self._stop_episode(rollout.env)
        if not is_sound:
            return 0
        self._learner.begin(rollout.memory)
        return self._digest(
            steps.window(0, len(steps)), steps.behaviour, rollout.reset, rollout.env
        )

    def _digest(self, rollout: Window, behaviour: Any, reset: bool, env: Hashable) -> int:
        """Learn from it, store it, and replay. Returns the number of updates."""
        if not self.disable_online_update:
            self._update(rollout, is_new=True)
        if (buffer := self.replay_buffer) is None:
            return 1
        observations, actions, rewards, _, done, legal = rollout
        for t, reward in enumerate(rewards):
            step = observations[t], actions[t], reward, observations[t + 1]
            more: dict[str, Any] = {} if legal is None else {"legal": legal[t : t + 2]}
            is_last = done and t + 1 == len(rewards)
            buffer.append(*step, is_state_terminal=is_last, env_id=env, mu=behaviour[t], **more)
        if reset:
            buffer.stop_current_episode(env)
        has_enough = buffer._is_full or len(buffer) >= max(self.replay_start_size, 1)
        for _ in range(replays := self.n_times_replay if has_enough else 0):
            self._learner.begin()
            self._update(buffer._sample_window(self._learner.t_max))
        return replays + (not self.disable_online_update)

    def _stop_episode(self, env: Hashable) -> None:
        if self.replay_buffer is not None:
            self.replay_buffer.stop_current_episode(env)

    def _update(self, window: Window, is_new: bool = False) -> None:
        steps, c = len(window.rewards), self.truncation_threshold
        scale = 1 / steps if self.normalize_loss_by_steps else 1.0
        settings = AcerSettings(
            gamma=float(self.gamma),
            beta=float(self.beta),
            policy_weight=float(scale * self.pi_loss_coef),
            q_weight=float(scale * self.Q_loss_coef),
            truncation=math.inf if c is None else float(c),
            delta=float(self.trust_region_delta) if self.use_trust_region else math.inf,
            use_q_opc=bool(self.use_Q_opc),
        )
        learner, measure = self._learner, self._figures.is_wanted
        (value, entropy, kl), problem = learner.learn(window, settings, self.max_grad_norm, measure)
        self._note_update(problem)
        if problem:
            return
        if measure:
            self._add_figures(loss=learner.last_loss, entropy=entropy, mean_value=value)
        if not self._gradient_sum:
            self._learner.move_average(self.trust_region_alpha)
        self.average_kl = running_mean(self.average_kl, kl, self.average_kl_decay, steps)
        if is_new or self.disable_online_update:
            decay = self.average_entropy_decay
            self.average_entropy = running_mean(self.average_entropy, entropy, decay, steps)
            decay = self.average_value_decay
            self.average_value = running_mean(self.average_value, value, decay, steps)

    def get_statistics(self) -> list[tuple[str, float]]:
        names = "average_value", "average_entropy", "average_kl"
        return [(name, getattr(self, name)) for name in names]

    def _apply_gradient_sum(self) -> None:
        super()._apply_gradient_sum()
        self._backend().move_average(self.trust_region_alpha)

    def _compiled_backend(self) -> AcerBackend:
        return CompiledAcer(self, self.shared_average_model)

    def _torch_backend(self) -> AcerBackend:
        return EagerAcer(self, self.shared_average_model)

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_acer(output, action_space)

    def _check_replay(self) -> None:
        buffer = self.replay_buffer
        if not isinstance(buffer, EpisodicReplayBuffer | None):
            raise TypeError(f"replay_buffer is {buffer!r}; pass an EpisodicReplayBuffer, or None.")
        if self.disable_online_update and (buffer is None or not self.n_times_replay):
            raise ValueError("disable_online_update leaves nothing to learn from; turn replay on.")
        if buffer is not None and (buffer.capacity or math.inf) < self.replay_start_size:
            raise ValueError(
                f"replay_start_size is {self.replay_start_size}, but the buffer holds only "
                f"{buffer.capacity} steps, so replay would never start. Lower it."
            )

    def _replay(self) -> EpisodicReplayBuffer | None:
        return self.replay_buffer

    def _as_remote_actor(self) -> Self:
        twin = super()._as_remote_actor()
        twin.replay_buffer = None
        return twin

    def _forget_rollout(self) -> None:
        super()._forget_rollout()
        self._steps = []
