import abc
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asyncrl.checks import real_number
from asyncrl.typed import typed

GreedyAction = Callable[[], Any]


class Explorer(abc.ABC):
    """Chooses a training action. Subclass it, and write `select_action`."""

    action_kind: str | None = None  # "Discrete" or "Box" actions; None is both.
    env_index = 0  # Set by the agent before each step.

    @abc.abstractmethod
    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        """`t` counts the steps before this one, and `action_value` is a batch of one."""

    def compute_epsilon(self, t: int) -> float:
        """The chance of a uniformly random action, for the statistics."""
        return 0.0

    def enter_actor(self, index: int, actors: int) -> None:
        return

    def end_episode(self) -> None:
        return


class Greedy(Explorer):
    """No exploration of its own, as for noisy layers."""

    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        return greedy_action_func()


class Boltzmann(Explorer):
    """Draw an action from softmax(Q / T)."""

    action_kind = "Discrete"

    def __init__(self, T: float = 1.0) -> None:
        self.T = real_number("T", T, 1e-30)

    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        q_values = action_value.q_values[0].tolist()
        if not math.isfinite(sum(q_values)):
            return greedy_action_func()
        highest = max(q_values)
        weights = [math.exp((q - highest) / self.T) for q in q_values]
        return random.choices(range(len(weights)), weights)[0]


@typed
class AdditiveOU(Explorer):
    """Add Ornstein-Uhlenbeck noise: x += theta (mu - x) + N(0, sigma^2). Each env has its own x.

    Args:
        sigma: A number, or one for each of an action's numbers.
        start_with_mu: Start at `mu`, and not at a draw from the process's lasting distribution.
    """

    action_kind = "Box"

    def __init__(
        self,
        mu: float = 0.0,
        theta: float = 0.15,
        sigma: ArrayLike = 0.3,
        start_with_mu: bool = False,
    ) -> None:
        self.mu = real_number("mu", mu, -math.inf)
        self.theta = real_number("theta", theta, 0 if start_with_mu else 1e-9, 1)
        self.sigma = np.array([real_number("sigma", x) for x in np.ravel(sigma).tolist()])
        self.start_with_mu = start_with_mu
        self._noise: dict[int, NDArray[Any]] = {}

    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        action, theta = np.asarray(greedy_action_func()), self.theta
        kick = self.sigma * np.random.standard_normal(action.shape)
        if (noise := self._noise.get(self.env_index)) is not None:
            noise = noise + theta * (self.mu - noise) + kick
        else:
            noise = self.mu + kick * (0 if self.start_with_mu else (2 * theta - theta**2) ** -0.5)
        self._noise[self.env_index] = noise
        return (action + noise).astype(np.float32)

    def enter_actor(self, index: int, actors: int) -> None:
        self._noise = {}
