"""Asynchronous one-step Q, one-step Sarsa and n-step Q (Mnih et al. 2016, section 4)."""

import abc
import math
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Literal

import gymnasium as gym
import torch
from torch import nn

from asyncrl.agents.fit import check_q_function
from asyncrl.agents.network_agent import copy_of
from asyncrl.agents.rollout_agent import RolloutAgent
from asyncrl.checks import real_number, whole_number
from asyncrl.kernels.jit import Floats
from asyncrl.losses.loss import LossStatistics
from asyncrl.losses.td import Batch, TdLoss
from asyncrl.masks import Legal, best_legal, random_legal
from asyncrl.replay_buffers.episode import Window
from asyncrl.typed import typed
from asyncrl.utils.batch import identity

__all__ = ["AsyncQ", "NStepQ", "OneStepQ", "OneStepSarsa"]


@typed
class AsyncQ(RolloutAgent):
    """Act epsilon-greedily for up to `t_max` steps, then move their Q values toward targets.

    Its three subclasses differ in those targets alone.

    Args:
        model: Maps a batch of observations to values [B, actions], with or without a head.
        optimizer, t_max, gamma, phi, max_grad_norm, scale_rewards, backend: As for `A3C`.
        target_update_interval: Global steps between copies to the shared `target_model`.
        start_epsilon, final_exploration_steps: Epsilon falls linearly over these global steps.
        final_epsilons, final_epsilon_probs: Each worker draws the value that its own falls to.
        eval_epsilon: Epsilon in evaluation.
    """

    saved_attributes = ("model", "optimizer", "target_model")
    hyperparameters = (
        *("t_max", "gamma", "max_grad_norm", "target_update_interval", "start_epsilon"),
        *("final_exploration_steps", "final_epsilons", "final_epsilon_probs", "eval_epsilon"),
        "scale_rewards",
    )
    model_copies = ("target_model",)
    progress_columns = ("loss", "gradient_norm", "mean_q")
    _averages: ClassVar = {"average_q": "mean_q", "average_loss": "loss"}
    _loss_class = TdLoss
    _keeps_observations = True
    _of_one_env = (*RolloutAgent._of_one_env, "_q_sum")
    _target_is_due: bool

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
        scale_rewards: bool = False,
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
        self.target_model = copy_of(model)
        self.scale_rewards = scale_rewards
        super().__init__(model, optimizer, t_max, gamma, phi, max_grad_norm, backend=backend)

    @abc.abstractmethod
    def _targets(self, rollout: Window) -> list[float]:
        """One for each step."""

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
        network = self._networks.main
        network.step(obs)
        q_values = network.q_values()
        greedy = best_legal(q_values, legal)
        self._q_sum += q_values.item(greedy)
        self.note_run_step()
        return self._explore(greedy, len(q_values), legal)

    def _explore(self, greedy: int, n_actions: int, legal: Legal) -> int:
        return _epsilon_greedy(self.epsilon, greedy, n_actions, legal)

    def _learn(self, rollout: Window, reset: bool) -> bool:
        batch = Batch.of_targets(rollout.actions, self._targets(rollout))
        is_sound = self._update(TdLoss([batch]), rollout)
        if self._target_is_due:
            network, target = self._networks.main, self._networks.follower
            self._write_shared(lambda: target.follow(network, keep=0))
        self._q_sum, self._target_is_due = 0.0, False
        return is_sound

    def _one_step_targets(self, rewards: list[float], next_values: list[float]) -> list[float]:
        values = [*next_values, 0.0][: len(rewards)]
        return [reward + self.gamma * value for reward, value in zip(rewards, values, strict=True)]

    def _target_q(self, rollout: Window, first: int) -> Floats | tuple[()]:
        """The target's values [rows, actions], for the observations from `first` on."""
        if not (observations := rollout.valued_observations[first:]):
            return ()
        self._networks.follower.unroll(observations)
        return self._networks.follower.outputs().q_values()

    def _target_max(self, rollout: Window, first: int) -> list[float]:
        """The highest legal one of each row."""
        rows, legal = enumerate(self._target_q(rollout, first), first), rollout.legal
        return [q.item(best_legal(q, None if legal is None else legal[t])) for t, q in rows]

    def _play(self, obs: Any, legal: Legal) -> int:
        networks = self._current_networks(obs)
        (player := networks.player()).play(obs, version=networks.main.version)
        q_values = player.q_values()
        return _epsilon_greedy(self.eval_epsilon, best_legal(q_values, legal), len(q_values), legal)

    def get_statistics(self) -> list[tuple[str, float]]:
        return [*super().get_statistics(), ("epsilon", self.epsilon)]

    def _record(self, statistics: LossStatistics, steps: int, averages: Collection[str]) -> None:
        """Both are per step, and Q is that of the greedy actions."""
        mean_q = self.reward_unit * self._q_sum / steps
        statistics.update(loss=statistics["loss"] / steps, mean_q=mean_q)
        super()._record(statistics, steps, averages)

    @property
    def _step(self) -> int:
        return self.run_step or self.t + 1

    def note_run_step(self) -> None:
        self._target_is_due |= self._step % self.target_update_interval == 0

    def enter_worker(self, index: int, lasting_seed: int) -> None:
        super().enter_worker(index, lasting_seed)
        self._draw = random.Random(lasting_seed).random()

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_q_function(output, action_space)

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._q_sum, self._target_is_due = 0.0, False


class OneStepQ(AsyncQ):
    """One-step Q-learning (Mnih et al. 2016, Algorithm 1). `AsyncQ` has the arguments.

    The target is r + gamma max_a Q_target(s', a).
    """

    def _targets(self, rollout: Window) -> list[float]:
        return self._one_step_targets(rollout.rewards, self._target_max(rollout, first=1))


class NStepQ(AsyncQ):
    """n-step Q-learning (Mnih et al. 2016, Algorithm S2). `AsyncQ` has the arguments.

    The target is the rollout's remaining rewards, then max_a Q_target.
    """

    def _targets(self, rollout: Window) -> list[float]:
        last = self._target_max(rollout, first=len(rollout.rewards))
        targets, tail = [], last[0] if last else 0.0
        for reward in reversed(rollout.rewards):
            tail = reward + self.gamma * tail
            targets.append(tail)
        return targets[::-1]


class OneStepSarsa(AsyncQ):
    """One-step Sarsa (Mnih et al. 2016). `AsyncQ` has the arguments.

    The target is r + gamma Q_target(s', a'), where a' is the action taken next.
    """

    def _targets(self, rollout: Window) -> list[float]:
        pairs = zip(self._target_q(rollout, first=1), self._actions[1:], strict=True)
        return self._one_step_targets(rollout.rewards, [q.item(action) for q, action in pairs])

    def _learn(self, rollout: Window, reset: bool) -> bool:
        if not rollout.terminated:  # The last target needs the next action, so it is chosen ahead.
            network, legal = self._networks.main, self._last_legal
            network.step(rollout.observations[-1])
            q_values = network.q_values()
            self._actions.append(self._explore(best_legal(q_values, legal), len(q_values), legal))
            if not reset:
                self._promised[self.env_index] = self._actions[-1]
        return super()._learn(rollout, reset)

    def _explore(self, greedy: int, n_actions: int, legal: Legal) -> int:
        promised = self._promised.pop(self.env_index, None)
        if promised is None or (legal is not None and not legal[promised]):
            return super()._explore(greedy, n_actions, legal)
        return promised

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._promised: dict[int, int] = {}


def _epsilon_greedy(epsilon: float, greedy: int, n_actions: int, legal: Legal) -> int:
    if random.random() >= epsilon:
        return greedy
    return random.randrange(n_actions) if legal is None else random_legal(legal)
