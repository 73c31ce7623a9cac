"""Deep Q-learning (Mnih et al. 2015), and the improvements that combine with it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from asyncrl.agents.ape_x import ApeXAgent, taken_and_best
from asyncrl.agents.dqn_parts import checked, checked_buffer, checked_demonstrations
from asyncrl.agents.dqn_progress import DUE, STEPS, UPDATES
from asyncrl.agents.experience import Move
from asyncrl.agents.history import choose_window, following
from asyncrl.agents.imitation import Imitation
from asyncrl.checks import nearest_count, one_of, real_number, whole_number
from asyncrl.explorers import AdditiveOU, Explorer, Greedy, LinearDecayEpsilonGreedy, ParameterNoise
from asyncrl.explorers.epsilon_greedy import EpsilonGreedy
from asyncrl.losses.td import Batch, Margin, TdLoss
from asyncrl.masks import Legal, legal_now, random_legal
from asyncrl.network.actions import greedy_action
from asyncrl.network.choice import Networks
from asyncrl.network.device import find_device
from asyncrl.network.inputs import evaluate
from asyncrl.q_functions.action_value import only_legal
from asyncrl.replay_buffers import (
    Demonstrations,
    EpisodicReplayBuffer,
    Hindsight,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from asyncrl.storage.folders import PathLike
from asyncrl.trees import copied, map_leaves
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["DQN", "CategoricalDQN", "CategoricalDoubleDQN", "DoubleDQN"]

# These never look at the values, so a random action needs no forward pass.
_BLIND = {kind.select_action for kind in (EpsilonGreedy, Greedy, AdditiveOU)}


@typed
class DQN(ApeXAgent):
    """Act with an explorer, store each step, and learn from batches of stored steps.

    The parts choose the variant. The model's head makes it dueling, distributional (C51) or
    continuous (NAF), and the buffer makes it prioritized or n-step. `train_agent_async` runs it
    as actors and one learner, and `train_agent_with_evaluation` in one process.

    Args:
        q_function: Maps a batch of observations to values [B, actions], or ends in a head.
        optimizer: A plain Adam or RMSprop becomes its shared kind.
        gpu: The number of a GPU to learn on. None or -1: the CPU. Acting stays on the CPU.
        replay_start_size: Learning begins when the buffer holds this many transitions.
        update_interval, n_times_update: So many updates follow every so many steps.
        target_update_interval: Steps between moves of `target_model`.
        target_update_method: "hard" copies the model; "soft" moves `soft_update_tau` of the way.
        clip_delta: Use the Huber loss, and not half the squared error. C51 has a loss of its own.
        batch_accumulator: The "mean" or the "sum" of a batch's losses.
        phi, batch_states, max_grad_norm, scale_rewards, backend: As for `A3C`. Replay stores
            raw rewards, and what `phi` takes.
        recurrent: The model is a `RecurrentSequential`. It acts and learns on the episode's last
            `episodic_update_len` observations. None is an `MQN`'s window, or else 12.
        double: The model picks the next action, and the target values it.
        eval_epsilon: The chance of a random Discrete action in evaluation.
        hindsight: Store each episode again, with goals that it did achieve (HER).
        demonstrations: To pre-train on, and to keep in replay (DQfD). Or a path to load them from.
        imitation: The settings for them. `replay_start_size` then has no effect.
    """

    hyperparameters = (
        *("gamma", "replay_start_size", "minibatch_size", "update_interval", "n_times_update"),
        *("target_update_interval", "target_update_method", "soft_update_tau", "clip_delta"),
        *("batch_accumulator", "max_grad_norm", "double", "eval_epsilon"),
        "scale_rewards",
    )
    progress_columns = ("loss", "gradient_norm", "mean_q")
    _loss_class = TdLoss
    double = False

    def __init__(
        self,
        q_function: nn.Module,
        optimizer: torch.optim.Optimizer,
        replay_buffer: ReplayBuffer | EpisodicReplayBuffer,
        gamma: float,
        explorer: Explorer,
        gpu: int | None = None,
        replay_start_size: int = 50_000,
        minibatch_size: int = 32,
        update_interval: int = 1,
        target_update_interval: int = 10_000,
        clip_delta: bool = True,
        phi: Callable[[Any], Any] = identity,
        target_update_method: Literal["hard", "soft"] = "hard",
        soft_update_tau: float = 0.01,
        n_times_update: int = 1,
        batch_accumulator: Literal["mean", "sum"] = "mean",
        episodic_update_len: int | None = None,
        *,
        batch_states: Callable[..., Any] = batch_states,
        recurrent: bool = False,
        max_grad_norm: float | None = None,
        double: bool | None = None,
        eval_epsilon: float = 0.0,
        scale_rewards: bool = False,
        backend: Literal["auto", "torch", "compiled"] = "auto",
        hindsight: Hindsight | None = None,
        demonstrations: Demonstrations | PathLike | None = None,
        imitation: Imitation | None = None,
    ) -> None:
        self.gamma, self.device = real_number("gamma", gamma, 0, 1), find_device(gpu)
        self.replay_start_size = whole_number("replay_start_size", replay_start_size, 0)
        self.minibatch_size = whole_number("minibatch_size", minibatch_size, 1, 2**20)
        self.update_interval = whole_number("update_interval", update_interval)
        self.n_times_update = whole_number("n_times_update", n_times_update)
        self.target_update_interval = whole_number("target_update_interval", target_update_interval)
        method = one_of("target_update_method", target_update_method, "hard", "soft")
        self.target_update_method = method
        self.soft_update_tau = real_number("soft_update_tau", soft_update_tau, 0, 1)
        self.batch_accumulator = one_of("batch_accumulator", batch_accumulator, "mean", "sum")
        self.eval_epsilon = real_number("eval_epsilon", eval_epsilon, 0, 1)
        self.clip_delta = bool(clip_delta)
        self.double = self.double if double is None else bool(double)
        self._window = choose_window(q_function, recurrent, episodic_update_len)
        self.hindsight = checked("hindsight", hindsight, Hindsight | None, "Hindsight(), or None")
        self.demonstrations, self.imitation = checked_demonstrations(demonstrations, imitation)
        self.replay_buffer = checked_buffer(replay_buffer, recurrent)
        self.explorer = checked("explorer", explorer, Explorer, "one from asyncrl.explorers")
        self.scale_rewards = scale_rewards
        super().__init__(
            q_function, optimizer, phi, batch_states, recurrent, max_grad_norm, backend
        )

    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        legal = legal_now(info) if info else None
        state = self._histories.add((self.training, self.env_index), obs) if self.recurrent else obs
        if not self.training:
            return self._play(state, legal)
        state = state if self.recurrent else copied(obs)
        explorer, sender = self.explorer, self._sender
        explorer.env_index, t = self.env_index, self._explorer_step()
        value = None
        if type(explorer).select_action in _BLIND and not (sender and sender.is_rating):
            action = explorer.select_action(t, lambda: self._player_at(state).greedy_action(legal))
        else:
            value = self._exploring_value(state, t)
            greedy = functools.partial(greedy_action, value, legal)
            action = explorer.select_action(t, greedy, action_value=only_legal(value, legal))
        if legal is not None and not (0 <= action < len(legal) and legal[action]):
            action = random_legal(legal)
        action = self._within_bounds(action)
        self._last = state, action
        if sender:
            values = taken_and_best(value, action, legal) if sender.is_rating else None
            sender.begin_step(self.env_index, obs, values)
        return action

    def observe(
        self,
        obs: Any,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        if self.recurrent and (done or reset):
            self._histories.end((self.training, self.env_index))
        if not self.training:
            return
        self.explorer.env_index = self.env_index
        if self.scale_rewards:  # On Ray, an actor has a scale of its own, for first priorities.
            sums = self._returns.measure(self.env_index, [float(reward)], self.gamma, done or reset)
            self.reward_scale.add(sums)
        if self._sender:
            self._send_step(obs, reward, done, reset, info)
            return
        steps = self.progress.add(STEPS)
        self._store(obs, reward, done, reset, info)
        if not self._has_learner and steps % nearest_count(self.target_update_interval) == 0:
            self._move_target(1)
        if steps % nearest_count(self.update_interval) == 0 and self._has_enough_replay():
            self.progress.add(DUE, round(self.n_times_update))
        while not self._has_learner and self.has_update_due():
            self._update()

    def describe_parts(self) -> dict[str, Any]:
        buffer, explorer = self.replay_buffer, self.explorer
        parts = super().describe_parts() | {"explorer": ..., "replay_buffer": ...}
        if isinstance(buffer, PrioritizedReplayBuffer) and buffer.is_as_usual():
            parts |= {"prioritized": True, "betasteps": buffer.betasteps}
        if (type(buffer) is ReplayBuffer or "prioritized" in parts) and buffer.capacity:
            del parts["replay_buffer"]
            parts |= {"replay_capacity": buffer.capacity, "num_steps": buffer.num_steps}
        if type(explorer) is LinearDecayEpsilonGreedy:
            parts |= {"explorer": "epsilon-greedy", "start_epsilon": explorer.start_epsilon}
            parts |= {"final_epsilon": explorer.end_epsilon}
            parts |= {"final_exploration_steps": explorer.decay_steps}
        aids = [name for name in ("hindsight", "demonstrations") if getattr(self, name) is not None]
        return parts | dict.fromkeys(aids, ...)

    def _store(self, obs: Any, reward: float, done: bool, reset: bool, info: Any) -> None:
        if self._last is None:
            raise RuntimeError("There is no action to learn from; call act before each observe.")
        (state, action), self._last = self._last, None
        after = following(state, obs, self._window) if self.recurrent else obs
        move = Move(state, action, reward, after, done, reset)
        if self._experience.add(self.replay_buffer, self.env_index, move, obs, info):
            self._normalize(state)
        else:
            self._histories.end((True, self.env_index))
        if done or reset:
            self.explorer.end_episode()

    def _update(self) -> None:
        """Learn from one batch. In actor-learner training, only the learner calls this."""
        is_pretraining = self._is_pretraining()
        updates = 1 + (int(self.pretraining.updates) if is_pretraining else self.optim_t)
        self._learn()
        if self._has_learner or is_pretraining:  # The clock is the steps that updates stand for.
            period = nearest_count(self.target_update_interval) * nearest_count(self.n_times_update)
            stride = nearest_count(self.update_interval)
            self._move_target(updates * stride // period - (updates - 1) * stride // period)
        if is_pretraining or updates % self._updates_per_version() == 0:
            self._publish(everything=False)
        if is_pretraining:
            self.pretraining.updates.fill_(updates)
        else:
            self.progress.add(UPDATES)

    def _learn(self) -> None:
        buffer, size = self.replay_buffer, nearest_count(self.minibatch_size)
        self._require_demonstrations()
        buffer.hold_states()
        batch: Any = buffer.sample(size)
        weights = batch.weights / (size if self.batch_accumulator == "mean" else 1)
        first = map_leaves(lambda x: x[0], batch.states)
        networks, margin, l2 = self._current_networks(first), None, 0.0
        batches = [self._look_ahead(networks, batch, weights)]
        if (imitation := self.imitation) is not None:
            is_shown = np.arange(size) >= size - batch.demonstrated
            batches.append(self._look_ahead(networks, batch.far, imitation.n_step_weight * weights))
            margin = Margin(imitation.margin, imitation.margin_weight * weights * is_shown)
            l2 = imitation.l2
        learner, loss = networks.learner, TdLoss(batches, self.clip_delta, margin)
        learner.forward(learner.prepare(batch.states))
        problem, statistics, _ = learner.update(loss, self.max_grad_norm, l2)
        self._note_update(problem)
        if not problem:
            self._record(statistics)
            if isinstance(buffer, PrioritizedReplayBuffer):
                buffer.update_errors(statistics["td_errors"])

    def _look_ahead(self, networks: Networks, sample: Any, weights: Any) -> Batch:
        """What the transitions' targets are made of."""
        gamma, inputs = np.float32(self.gamma), networks.learner.prepare(sample.next_states)
        target = networks.follower.predict(inputs)
        delays = np.arange(sample.rewards.shape[1], dtype=np.float32)
        return Batch(
            actions=sample.actions,
            returns=sample.rewards @ gamma**delays / np.float32(self.reward_unit),
            discounts=gamma ** sample.lengths.astype(np.float32) * ~sample.terminal,
            weights=weights,
            ahead=(target, networks.learner.predict(inputs) if self.double else target),
            next_legal=getattr(sample, "next_legal", None),
        )

    def _move_target(self, times: int) -> None:
        if times:
            networks, is_soft = self._current_networks(), self.target_update_method == "soft"
            keep = (1 - self.soft_update_tau) ** times if is_soft else 0
            networks.follower.follow(networks.learner, keep)

    def _exploring_value(self, obs: Any, t: int) -> Any:
        if not isinstance(self.explorer, ParameterNoise):
            return self._player_at(obs).last_output()
        weights = self.explorer.noisy_weights(
            t, obs, self.model, lambda *arguments: evaluate(self, *arguments).q_values
        )
        return evaluate(self, [obs], weights)

    def _play(self, obs: Any, legal: Legal) -> Any:
        if self.eval_epsilon and np.random.random() < self.eval_epsilon:
            if legal is not None:
                return random_legal(legal)
            return np.random.randint(len(self._player_at(obs).q_values()))
        return self._player_at(obs).greedy_action(legal)


class DoubleDQN(DQN):
    """`DQN` with `double=True` (van Hasselt et al. 2016)."""

    double = True


class CategoricalDQN(DQN):
    """`DQN` for a model that ends in a `DistributionalHead` (Bellemare et al. 2017)."""

    _needs_distribution = True


class CategoricalDoubleDQN(CategoricalDQN):
    """`CategoricalDQN` with `double=True`."""

    double = True
