import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.checks import real_number, require_function
from asyncrl.episodes import game_goes_on
from asyncrl.errors import MisfitError
from asyncrl.own_rewards import changes_reward, wrappers_of
from asyncrl.wrappers.base import Env, Reset, Step, Wrapper

_TRAINER_KEYS = ("action_mask", "game_score", "life_lost", "needs_reset")


class CastObservationToFloat32(Wrapper):
    """Cast each observation to float32. A Box observation space gets that dtype too."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if isinstance(space := env.observation_space, gym.spaces.Box):
            with np.errstate(over="ignore"):
                low, high = space.low.astype(np.float32), space.high.astype(np.float32)
            self.observation_space = gym.spaces.Box(low, high)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        obs, info = self.env.reset(seed=seed, options=options)
        return np.asarray(obs, np.float32), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return np.asarray(obs, np.float32), reward, terminated, truncated, info


class ScaleReward(Wrapper):
    """Multiply the rewards by `scale`. Logs still show each game's raw score."""

    changes_reward = True

    def __init__(self, env: Env, scale: float) -> None:
        super().__init__(env)
        self.scale = real_number("scale", scale, -math.inf)
        self._sees_own_reward = not any(map(changes_reward, wrappers_of(env)))
        self._score, self._goes_on = 0.0, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._score, self._goes_on = self._score if self._goes_on else 0.0, False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._sees_own_reward:
            self._score, self._goes_on = self._score + float(reward), game_goes_on(info)
            info = {"game_score": self._score, **info}
        return obs, self.scale * float(reward), terminated, truncated, info


class TransformInfo(Wrapper):
    """Replace the `info` of each reset and step with `func(info)`, which gets a copy.

    The keys that the trainer depends on stay, unless `func` gives them other values.
    """

    def __init__(self, env: Env, func: Callable[[dict[str, Any]], Mapping[str, Any]]) -> None:
        super().__init__(env)
        self.func = require_function("func", func, "info")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self._transform(info)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self._transform(info)

    def _transform(self, info: dict[str, Any]) -> dict[str, Any]:
        changed = self.func(dict(info))
        if not isinstance(changed, Mapping):
            raise MisfitError(f"TransformInfo's func returned {changed!r}; return the new dict.")
        return {**{key: info[key] for key in _TRAINER_KEYS if key in info}, **changed}
