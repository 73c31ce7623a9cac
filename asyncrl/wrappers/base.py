import os
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from asyncrl.errors import MisfitError
from asyncrl.own_rewards import wrappers_of

Env = gym.Env[Any, Any]
Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, Any, bool, bool, dict[str, Any]]
START_STATE = "start_state"  # The `info` key that names a game's saved state.


class Wrapper(gym.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that also has the `seed` method that PFRL's scripts call."""

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the env by resetting it. Later resets go on from this seed."""
        self.reset(seed=None if seed is None else int(seed))
        return [seed]


class OwnGenerator:
    """A wrapper's own random numbers, which follow the env's seed."""

    _generator: np.random.Generator | None = None

    def after_reset(self, env: Env, seed: int | None) -> np.random.Generator:
        if seed is not None:
            # The depth keeps each wrapper's numbers apart from the others', and from the env's.
            key = (len(wrappers_of(env)),)
            self._generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
        elif self._generator is None:  # The env may have had its seed before it was wrapped.
            self._generator = np.random.default_rng(env.np_random.integers(2**63))
        return self._generator


def ends_episode(terminated: bool, truncated: bool, info: Mapping[str, Any]) -> bool:
    return bool(terminated or truncated or info.get("needs_reset"))


def require_frames(env: Env, label: str) -> None:
    """Have `render` give pictures, whatever mode the env was made with."""
    if env.render_mode != "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    if env.render_mode != "rgb_array":
        raise MisfitError(
            f"{label} draws no pictures. Give it a render method that returns an RGB array, and "
            "metadata = {'render_modes': ['rgb_array']}."
        )


def rgb_frame(env: Env) -> NDArray[np.uint8]:
    """The env's picture as bytes, [height, width, 3]. Some envs draw in floats from 0 to 1."""
    frame = np.asarray(drawn := env.render())
    is_picture = frame.ndim == 3 and frame.shape[2] in (3, 4)
    if is_picture and frame.dtype.kind == "f" and frame.min() >= 0 and frame.max() <= 1:
        frame = np.rint(255 * frame).astype(np.uint8)
    if not is_picture or frame.dtype != np.uint8:
        found = f"{frame.dtype} {frame.shape}" if frame.ndim else repr(drawn)[:40]
        raise ValueError(f"The env's render gave {found}; return uint8 [height, width, 3].")
    return np.ascontiguousarray(frame[..., :3])


def enlarged_frame(env: Env, pixels: int) -> NDArray[np.uint8]:
    """The env's picture, enlarged by a whole factor to at most so many pixels a side."""
    frame = rgb_frame(env)
    factor = max(pixels // max(frame.shape), 1)
    return frame.repeat(factor, axis=0).repeat(factor, axis=1)


def require_display(remedy: str) -> None:
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if sys.platform == "linux" and not any(map(os.environ.get, variables)):
        raise ValueError(f"There is no display for a window; {remedy}.")


def steps_per_second(env: Env) -> float:
    return float(env.metadata.get("render_fps", 30))
