import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from asyncrl.checks import real_number, whole_number
from asyncrl.explorers.explorer import Explorer, GreedyAction


class EpsilonGreedy(Explorer):
    """With the chance that `compute_epsilon` gives, call `random_action_func` for an action.

    If that is a Gymnasium space's `sample`, each actor seeds the space afresh.
    """

    def __init__(self, random_action_func: Callable[[], Any]) -> None:
        if not callable(random_action_func):
            raise ValueError(
                f"random_action_func is {random_action_func!r}; pass env.action_space.sample."
            )
        self.random_action_func = random_action_func

    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        if random.random() >= self.compute_epsilon(t):
            return greedy_action_func()
        action, space = self.random_action_func(), self._space()
        # Agents count actions from 0.
        return action - space.start if isinstance(space, gym.spaces.Discrete) else action

    def _space(self) -> Any:
        return getattr(self.random_action_func, "__self__", None)

    def enter_actor(self, index: int, actors: int) -> None:
        if isinstance(space := self._space(), gym.Space):  # Or every actor would draw alike.
            space.seed(random.getrandbits(31))


class ConstantEpsilonGreedy(EpsilonGreedy):
    """A random action with the chance `epsilon`."""

    def __init__(self, epsilon: float, random_action_func: Callable[[], Any]) -> None:
        super().__init__(random_action_func)
        self.epsilon = real_number("epsilon", epsilon, 0, 1)

    def compute_epsilon(self, t: int) -> float:
        return self.epsilon


class LinearDecayEpsilonGreedy(EpsilonGreedy):
    """Epsilon moves from its start to its end over `decay_steps`."""

    def __init__(
        self,
        start_epsilon: float,
        end_epsilon: float,
        decay_steps: int,
        random_action_func: Callable[[], Any],
    ) -> None:
        super().__init__(random_action_func)
        self.epsilon = self.start_epsilon = real_number("start_epsilon", start_epsilon, 0, 1)
        self.end_epsilon = real_number("end_epsilon", end_epsilon, 0, 1)
        self.decay_steps = whole_number("decay_steps", decay_steps, 0)

    def compute_epsilon(self, t: int) -> float:
        self.epsilon = linear_decay(self.start_epsilon, self.end_epsilon, self.decay_steps, t)
        return self.epsilon


class PerActorEpsilonGreedy(EpsilonGreedy):
    """Actor i of N keeps to epsilon ** (1 + alpha i / (N - 1)) (Horgan et al. 2018)."""

    def __init__(
        self, random_action_func: Callable[[], Any], epsilon: float = 0.4, alpha: float = 7
    ) -> None:
        super().__init__(random_action_func)
        self.epsilon = real_number("epsilon", epsilon, 0, 1)
        self.alpha, self._rank = real_number("alpha", alpha), 0.0

    def compute_epsilon(self, t: int) -> float:
        return float(self.epsilon ** (1 + self.alpha * self._rank))

    def enter_actor(self, index: int, actors: int) -> None:
        super().enter_actor(index, actors)
        self._rank = index / max(actors - 1, 1)


def linear_decay(start: float, end: float, steps: int, t: int) -> float:
    return end if t >= steps else start + (end - start) * t / steps
