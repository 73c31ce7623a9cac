"""The steps of DeepMind's Atari preprocessing (Mnih et al. 2015), one wrapper each."""

from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.wrappers.base import Env, Reset, Step, Wrapper

_FIRE, _MOVE = 1, 2


class EpisodicLife(Wrapper):
    """End the episode at each lost life, while the game goes on.

    Such a step has `info["life_lost"]`, and only the reset right after it keeps the game.
    """

    changes_reward = True  # It drops the idle step's.

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._lives = 0
        self._next_life: Reset | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        start, self._next_life = self._next_life, None
        if start is None or seed is not None:
            start = self.env.reset(seed=seed, options=options)
        self._lives = start[1]["lives"]
        return start

    def step(self, action: Any) -> Step:
        self._next_life = None
        obs, reward, terminated, truncated, info = self.env.step(action)
        # Some games show 0 lives for a few frames before they end.
        lost, self._lives = 0 < info["lives"] < self._lives, info["lives"]
        if not lost or terminated or truncated:
            return obs, reward, terminated or lost, truncated, info
        # Take the idle step that starts the next life now, in case the game ends on it.
        next_obs, _, terminated, truncated, info = self.env.step(0)
        if not (terminated or truncated):
            self._next_life, info = (next_obs, info), {**info, "life_lost": True}
        return obs, reward, True, truncated, info


class FireOnReset(Wrapper):
    """Press FIRE and one more button at the start, for games that wait for it."""

    changes_reward = True  # It drops those of its own steps.

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        if len(meanings) <= _MOVE or meanings[_FIRE] != "FIRE":
            raise ValueError(f"This game's actions are {meanings}; use fire_reset=False.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        obs, info = self.env.reset(seed=seed, options=options)
        for action in (_FIRE, _MOVE):
            obs, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                obs, info = self.env.reset(options=options)
        return obs, info


class ClipReward(Wrapper):
    changes_reward = True

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        value = float(reward)
        return obs, 1.0 if value > 0 else -1.0 if value < 0 else value, terminated, truncated, info


class FrameStack(Wrapper):
    """The last `depth` grey frames, oldest first, in a new array each step."""

    def __init__(self, env: Env, depth: int, channels_last: bool) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._frames = np.zeros((depth, *space.shape), space.dtype)
        self._axes = (1, 2, 0) if channels_last else (0, 1, 2)
        shape = self._frames.transpose(self._axes).shape
        self.observation_space = gym.spaces.Box(0, space.high.max(), shape, space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._frames[:], info = self.env.reset(seed=seed, options=options)
        return self._frames.transpose(self._axes).copy(), info

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        for i in range(len(self._frames) - 1):
            self._frames[i] = self._frames[i + 1]
        self._frames[-1] = frame
        return self._frames.transpose(self._axes).copy(), reward, terminated, truncated, info
