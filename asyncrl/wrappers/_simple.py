import math
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl._checks import real_number
from asyncrl.wrappers._base import Env, Reset, Step, Wrapper


class CastObservationToFloat32(Wrapper):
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

    def __init__(self, env: Env, scale: float) -> None:
        super().__init__(env)
        self.scale, self._score = real_number("scale", scale, -math.inf), 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._score = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._score += float(reward)
        info = {"game_score": self._score, **info}
        return obs, self.scale * float(reward), terminated, truncated, info
