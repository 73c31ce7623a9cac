"""Asynchronous one-step Q, one-step Sarsa and n-step Q (Mnih et al. 2016, section 4)."""

import abc
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.fit import check_q_function
from asyncrl.agents.rollout_agent import RolloutAgent, blame, copy_of, running_mean
from asyncrl.checks import real_number, whole_number
from asyncrl.masks import Legal, best_legal, random_legal
from asyncrl.network.q_learning import CompiledQ, EagerQ, QBackend
from asyncrl.trees import copied
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["AsyncQ", "NStepQ", "OneStepQ", "OneStepSarsa"]

_STATISTICS_DECAY = 0.999


@typed
class AsyncQ(RolloutAgent[QBackend]):
    """Act epsilon-greedily for up to `t_max` steps, then move their Q values toward targets.

    Its three subclasses differ in those targets alone.

    Args:
        model: Maps a batch of observations to values [B, actions], with or without a head.
        optimizer, t_max, gamma, phi, max_grad_norm, backend: As for `A3C`.
        target_update_interval: Global steps between copies to the shared `target_model`.
        start_epsilon, final_exploration_steps: Epsilon falls linearly over these global steps.
        final_epsilons, final_epsilon_probs: Each worker draws the value that its own falls to.
        eval_epsilon: Epsilon in evaluation.
    """

    saved_attributes = ("model", "optimizer", "target_model")
    hyperparameters = (
        *("t_max", "gamma", "max_grad_norm", "target_update_interval", "start_epsilon"),
        *("final_exploration_steps", "final_epsilons", "final_epsilon_probs", "eval_epsilon"),
    )
    _model_copies = ("target_model",)
    _figure_names = ("loss", "gradient_norm", "mean_q")

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        *,
        target_update_interval: int = 10_000,
        start_epsilon: float = 1.0,
        final_exploration_steps: int = 10**6,
        final_epsilons: Sequence[float] = (0.1, 0.01, 0.5),
        final_epsilon_probs: Sequence[float] = (0.4, 0.3, 0.3),
        eval_epsilon: float = 0.0,
        phi: Callable[[Any], Any] = identity,
        max_grad_norm: float | None = None,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        self.target_update_interval = whole_number("target_update_interval", target_update_interval)
        steps = whole_number("final_exploration_steps", final_exploration_steps)
        self.final_exploration_steps = steps
        self.start_epsilon = real_number("start_epsilon", start_epsilon, 0, 1)
        self.eval_epsilon = real_number("eval_epsilon", eval_epsilon, 0, 1)
        self.final_epsilons = [real_number("A final epsilon", x, 0, 1) for x in final_epsilons]
        probs = [real_number("A final epsilon's probability", x, 0, 1) for x in final_epsilon_probs]
        if len(probs) != len(self.final_epsilons) or not math.isclose(sum(probs), 1):
            raise ValueError(
                f"final_epsilon_probs is {probs}; give one for each of {self.final_epsilons}, "
                "with a sum of 1."
            )
        self.final_epsilon_probs = probs
        self._draw = random.random()
        self.average_q = self.average_loss = 0.0
        self.target_model = copy_of(model)
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, False, batch_states, backend
        )

    @abc.abstractmethod
    def _targets(self, rewards: list[float], next_observations: list[Any]) -> list[float]:
        """One for each reward. A terminal observation is left out of `next_observations`."""

    @property
    def final_epsilon(self) -> float:
        """The one of `final_epsilons` that this worker drew."""
        remaining = self._draw
        for value, probability in zip(self.final_epsilons, self.final_epsilon_probs, strict=True):
            if (remaining := remaining - probability) < 0:
                return value
        return self.final_epsilons[-1]

    @property
    def epsilon(self) -> float:
        """This worker's chance of a random action, at the present step."""
        progress = min(1, self._step / self.final_exploration_steps)
        return self.start_epsilon + progress * (self.final_epsilon - self.start_epsilon)

    def _act(self, obs: Any, legal: Legal) -> int:
        q_values = self._learner.q_values(obs)
        action = self._choose(q_values, legal)
        self._masks.append(legal)
        self._observations.append(copied(obs))
        self._actions.append(action)
        self._q_sum += _highest(q_values, legal)
        self._target_is_due |= self._step % self.target_update_interval == 0
        return action

    def _choose(self, q_values: list[float], legal: Legal) -> int:
        if random.random() < self.epsilon:
            return _random_action(len(q_values), legal)
        return _greedy_action(q_values, legal)

    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        steps, learner = len(rewards), self._learner
        seen = self._observations if done else [*self._observations, last_obs]
        targets = self._targets(rewards, seen[1:])
        loss, problem = learner.learn(self._actions[:steps], targets, self.max_grad_norm)
        self._note_update(problem and blame(rewards, seen, problem))
        if not problem:
            q, decay = self._q_sum / steps, _STATISTICS_DECAY
            self.average_q = running_mean(self.average_q, q, decay, steps)
            self.average_loss = running_mean(self.average_loss, loss, decay, steps)
            if self._figures.is_wanted:
                self._add_figures(loss=loss, mean_q=q)
        if self._target_is_due:
            self._write_shared(learner.copy_to_target)
        self._clear_steps()
        return not problem

    def _one_step_targets(self, rewards: list[float], next_values: list[float]) -> list[float]:
        values = [*next_values, 0.0][: len(rewards)]
        return [reward + self.gamma * value for reward, value in zip(rewards, values, strict=True)]

    def _target_q(self, observations: list[Any]) -> list[list[float]]:
        return self._learner.target_q_values(observations).tolist() if observations else []

    def _target_max(self, next_observations: list[Any], first: int = 0) -> list[float]:
        """The target's highest legal value, for each observation from `first` on."""
        masks = [*self._masks[1:], self._last_legal][first:]
        return list(map(_highest, self._target_q(next_observations[first:]), masks))

    def _play(self, obs: Any, legal: Legal) -> int:
        backend = self._backend()
        greedy = backend.play(obs, True, legal)
        is_random = random.random() < self.eval_epsilon
        return _random_action(backend.n_actions, legal) if is_random else greedy

    def get_statistics(self) -> list[tuple[str, float]]:
        return [(name, getattr(self, name)) for name in ("average_q", "average_loss", "epsilon")]

    @property
    def _step(self) -> int:
        return self._global_step or self.t + 1

    def _enter_worker(self, index: int, lasting_seed: int) -> None:
        super()._enter_worker(index, lasting_seed)
        self._draw = random.Random(lasting_seed).random()

    def _compiled_backend(self) -> QBackend:
        return CompiledQ(self, self.target_model)

    def _torch_backend(self) -> QBackend:
        return EagerQ(self, self.target_model)

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_q_function(output, action_space)

    def _forget_rollout(self) -> None:
        super()._forget_rollout()
        self._clear_steps()

    def _clear_steps(self) -> None:
        self._observations: list[Any] = []
        self._actions: list[int] = []
        self._masks: list[Legal] = []
        self._q_sum, self._target_is_due = 0.0, False


class OneStepQ(AsyncQ):
    """The target is r + gamma max_a Q_target(s', a) (Algorithm 1)."""

    def _targets(self, rewards: list[float], next_observations: list[Any]) -> list[float]:
        return self._one_step_targets(rewards, self._target_max(next_observations))


class NStepQ(AsyncQ):
    """The target is the rollout's remaining rewards, then max_a Q_target (Algorithm S2)."""

    def _targets(self, rewards: list[float], next_observations: list[Any]) -> list[float]:
        last = self._target_max(next_observations, first=len(rewards) - 1)
        targets, tail = [], last[0] if last else 0.0
        for reward in reversed(rewards):
            tail = reward + self.gamma * tail
            targets.append(tail)
        return targets[::-1]


class OneStepSarsa(AsyncQ):
    """The target is r + gamma Q_target(s', a'), where a' is the action taken next."""

    def _targets(self, rewards: list[float], next_observations: list[Any]) -> list[float]:
        pairs = zip(self._target_q(next_observations), self._actions[1:], strict=True)
        return self._one_step_targets(rewards, [q[action] for q, action in pairs])

    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        if not done:  # The last target needs the next action, so it is chosen ahead.
            self._actions.append(self._choose(self._learner.q_values(last_obs), self._last_legal))
            if not reset:
                self._promised[self._env_index] = self._actions[-1]
        return super()._learn(rewards, last_obs, done, reset)

    def _choose(self, q_values: list[float], legal: Legal) -> int:
        promised = self._promised.pop(self._env_index, None)
        if promised is None or (legal is not None and not legal[promised]):
            return super()._choose(q_values, legal)
        return promised

    def _forget_rollout(self) -> None:
        super()._forget_rollout()
        self._promised: dict[int, int] = {}


def _random_action(n_actions: int, legal: Legal) -> int:
    return random.randrange(n_actions) if legal is None else random_legal(legal)


def _greedy_action(q_values: list[float], legal: Legal) -> int:
    if legal is None:
        return max(range(len(q_values)), key=q_values.__getitem__)
    return best_legal(np.array(q_values), legal)


def _highest(q_values: list[float], legal: Legal) -> float:
    return max(q_values) if legal is None else q_values[_greedy_action(q_values, legal)]
