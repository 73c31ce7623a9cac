import math
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncrl.checks import real_number, require_function
from asyncrl.errors import MisfitError
from asyncrl.own_rewards import wrappers_of
from asyncrl.wrappers.base import Env, Reset, Step, Wrapper


class PotentialShaping(Wrapper):
    """Add `gamma * w' * potential(next_obs) - w * potential(obs)` to each reward.

    Each observation keeps the weight that it arrived under, so the terms telescope however
    `weight` moves. A terminal observation has potential 0; one that is cut off keeps its own.

    Args:
        potential: Gives a number for an observation.
        gamma: The agent's discount.
        weight: To anneal it by the run's step, add the step hook
            `LinearInterpolationHook(steps, 1.0, 0.0, PotentialShaping.set_weight)`.
    """

    changes_reward = True

    def __init__(
        self, env: Env, potential: Callable[[Any], float], gamma: float, weight: float = 1.0
    ) -> None:
        super().__init__(env)
        self._potential = require_function("potential", potential, "obs")
        self.gamma, self.weight = real_number("gamma", gamma, 0, 1), real_number("weight", weight)
        self._level = 0.0

    @staticmethod
    def set_weight(env: Any, agent: Any, weight: float) -> None:
        """Set the weight of every PotentialShaping in `env`, however deep it lies."""
        found = [layer for layer in wrappers_of(env) if isinstance(layer, PotentialShaping)]
        if not found:
            raise MisfitError(f"{env} has no PotentialShaping; add one, or drop the hook.")
        for shaping in found:
            shaping.weight = real_number("weight", weight)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        obs, info = self.env.reset(seed=seed, options=options)
        self._level = self._weighted_potential(obs)
        return obs, info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self._level = self._level, 0.0 if terminated else self._weighted_potential(obs)
        return obs, float(reward) + (self.gamma * self._level - before), terminated, truncated, info

    def _weighted_potential(self, obs: Any) -> float:
        if not self.weight:
            return 0.0
        value = self._potential(obs)
        try:
            number = float(value.item() if isinstance(value, np.ndarray) else value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise MisfitError(f"potential returned {value!r}; return one finite number.")
        return self.weight * number
