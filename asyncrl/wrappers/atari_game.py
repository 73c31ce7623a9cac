"""A whole Atari game, played directly on the emulator."""

from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.wrappers.atari_screen import ColourScreen, SmallGreyScreen
from asyncrl.wrappers.base import START_STATE, Env, Reset, Step, Wrapper

FRAME_SKIP = 4
MAX_NOOPS = 30
_NOOP = 0


class AtariGame(Wrapper):
    """No-op starts and frame skip with max-pool, around ale-py's single-frame env.

    `info` holds `lives`, and `game_score`: the raw score of the game so far.
    """

    def __init__(self, env: Env, screen: type[ColourScreen | SmallGreyScreen]) -> None:
        super().__init__(env)
        self._ale = env.get_wrapper_attr("ale")
        # Plain ints take the quickest route through ale-py's bindings.
        self._actions = [getattr(x, "value", x) for x in self._ale.getMinimalActionSet()]
        self._screen = screen(self._ale)
        self._score = 0.0
        self.observation_space = gym.spaces.Box(0, 255, self._screen.shape, np.uint8)
        self.metadata = {**env.metadata, "render_fps": 60 / FRAME_SKIP}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        ale = self._ale
        is_saved = START_STATE in self.env.reset(seed=seed, options=options)[1]
        self._score = 0.0
        for _ in range(0 if is_saved else self.np_random.integers(1, MAX_NOOPS + 1)):
            self._score += ale.act(_NOOP)
            if ale.game_over():
                self.env.reset(options=options)
                self._score = 0.0
        self._screen.grab(0)
        self._screen.grab(1)
        return self._screen.observation(), self._info()

    def step(self, action: Any) -> Step:
        if not 0 <= action < len(self._actions):
            raise ValueError(f"Action {action!r} is outside this game's {self.action_space}.")
        ale, button, reward = self._ale, self._actions[action], 0.0
        terminated = truncated = False
        for frames_left in reversed(range(FRAME_SKIP)):
            reward += ale.act(button)
            if ale.game_over():
                terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
                for slot in range(2 if frames_left else 1):
                    self._screen.grab(slot)
                break
            if frames_left < 2:
                self._screen.grab(frames_left)
        self._score += reward
        return self._screen.observation(), reward, terminated, truncated, self._info()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._ale.lives(), "game_score": self._score}
