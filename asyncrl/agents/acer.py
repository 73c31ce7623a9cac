"""Actor-critic with experience replay (Wang et al. 2017, Algorithms 1 to 3)."""

import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
import torch
from torch import nn

from asyncrl.agents.actor_critic_agent import ActorCriticAgent
from asyncrl.agents.fit import check_acer
from asyncrl.agents.network_agent import copy_of
from asyncrl.checks import real_number, whole_number
from asyncrl.losses.acer import AcerLoss, AcerSettings
from asyncrl.masks import Legal
from asyncrl.policies import ACERContinuousActionHead, ACERDiscreteActionHead
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.replay_buffers.episode import Window
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import is_finite
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["ACER", "ACERContinuousActionHead", "ACERDiscreteActionHead"]


@typed
class ACER(ActorCriticAgent):
    """Learn from each rollout, store it, and then learn from `n_times_replay` stored ones.

    Args:
        model: Ends in `ACERDiscreteActionHead` or `ACERContinuousActionHead`.
        optimizer, t_max, gamma, beta, phi, act_deterministically, max_grad_norm, recurrent,
            scale_rewards, backend: As for `A3C`.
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
    """

    saved_attributes = ("model", "optimizer", "shared_average_model")
    hyperparameters = (
        *("t_max", "gamma", "beta", "pi_loss_coef", "Q_loss_coef", "max_grad_norm"),
        *("use_trust_region", "trust_region_alpha", "trust_region_delta", "truncation_threshold"),
        *("disable_online_update", "n_times_replay", "replay_start_size", "use_Q_opc"),
        *("normalize_loss_by_steps", "act_deterministically"),
        "scale_rewards",
    )
    model_copies = ("shared_average_model",)
    can_act_remotely = True
    _averages: ClassVar = {**ActorCriticAgent._averages, "average_kl": "kl"}
    _loss_class = AcerLoss
    _keeps_observations = _stores_rollouts = True
    _usual_outputs = 3
    _of_one_env = (*ActorCriticAgent._of_one_env, "_behaviour")
    _behaviour: list[Any]  # The policy's parameters at each step of the rollout.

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
        *,
        scale_rewards: bool = False,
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
        self.replay_buffer, self.shared_average_model = replay_buffer, copy_of(model)
        self._check_replay()
        self.scale_rewards = scale_rewards
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    def _act(self, obs: Any, legal: Legal) -> Any:
        network = self._networks.main
        network.step(obs, legal, for_update=False)
        if self.recurrent:  # The average model has a memory of its own to keep up.
            self._networks.follower.step(obs, for_update=False)
        self._behaviour.append(network.policy_parameters())
        return network.sample()

    def _learn(self, rollout: Window, reset: bool) -> bool:
        behaviour, self._behaviour = self._behaviour, []
        is_sound = is_finite([rollout.rewards, *rollout.valued_observations, behaviour])
        if self._outbox is not None:
            self._outbox.send(self._packed(rollout, behaviour, reset))
        elif is_sound:
            self._learn_and_replay(rollout, behaviour, reset, self.env_index)
        else:
            self._note_update(self._blame(rollout, "model output"))
            self._stop_episode(self.env_index)
        return is_sound

    def absorb_rollout(self, rollout: Rollout) -> int:
        """As a learner. The rollout's policy lags, so it is corrected as a replayed one is."""
        steps, is_sound = rollout.steps, self._admit(rollout)
        if not (is_sound and rollout.goes_on):
            self._stop_episode(rollout.env)
        if not is_sound:
            return 0
        self._networks.begin(rollout.memory)
        window = steps.window(0, len(steps))
        return self._learn_and_replay(window, steps.behaviour, rollout.reset, rollout.env)

    def _learn_and_replay(self, rollout: Window, behaviour: Any, reset: bool, env: Hashable) -> int:
        """Learn from it, store it, and replay. Returns the number of updates."""
        if not self.disable_online_update:
            self._learn_window(rollout, is_new=True)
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
        has_enough = buffer.is_full or len(buffer) >= max(self.replay_start_size, 1)
        for _ in range(replays := self.n_times_replay if has_enough else 0):
            self._networks.begin()
            self._learn_window(buffer.sample_window(self._rollout_length))
        return replays + (not self.disable_online_update)

    def _stop_episode(self, env: Hashable) -> None:
        if self.replay_buffer is not None:
            self.replay_buffer.stop_current_episode(env)

    def _learn_window(self, window: Window, is_new: bool = False) -> None:
        network, average, outputs = self._networks.main, self._networks.follower, None
        if (unit := self.reward_unit) != 1:
            window = window._replace(rewards=[reward / unit for reward in window.rewards])
        network.unroll(window.valued_observations, window.legal)
        if self.use_trust_region:
            average.unroll(window.valued_observations, window.legal)
            outputs = average.outputs()
        steps = window.actions, window.rewards, window.behaviour, window.terminated
        scale = 1 / len(window.rewards) if self.normalize_loss_by_steps else 1.0
        usual = AcerLoss(*steps, window.legal is not None, outputs, self._loss_settings(scale))
        loss = self._with_extra_loss(usual, scale, [(0, window)])
        averages = None if is_new or self.disable_online_update else ["average_kl"]
        if self._update(loss, averages=averages) and not self._gradient_sum:
            average.follow(network, self.trust_region_alpha)

    def _loss_settings(self, scale: float) -> AcerSettings:
        c = self.truncation_threshold
        return AcerSettings(
            gamma=float(self.gamma),
            beta=float(self.beta),
            policy_weight=float(scale * self.pi_loss_coef),
            q_weight=float(scale * self.Q_loss_coef),
            truncation=math.inf if c is None else float(c),
            delta=float(self.trust_region_delta) if self.use_trust_region else math.inf,
            use_q_opc=bool(self.use_Q_opc),
        )

    def apply_gradient_sum(self) -> None:
        super().apply_gradient_sum()
        networks = self._current_networks()
        networks.follower.follow(networks.main, self.trust_region_alpha)

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_acer(output, action_space)

    def describe_parts(self) -> dict[str, Any]:
        if (buffer := self.replay_buffer) is not None and buffer.capacity:
            return super().describe_parts() | {"replay_capacity": buffer.capacity}
        return super().describe_parts() | {"replay_buffer": None if buffer is None else ...}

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

    def own_replay(self) -> EpisodicReplayBuffer | None:
        return self.replay_buffer

    def make_remote_actor(self) -> Self:
        twin = super().make_remote_actor()
        twin.replay_buffer = None
        return twin

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._behaviour = []
