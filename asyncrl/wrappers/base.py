import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.episodes import wrappers_of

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


class Draws:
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


def require_function(name: str, value: Any, *parameters: str) -> Callable[..., Any]:
    """Return `value`, if it can be called with as many arguments as there are `parameters`."""
    try:
        inspect.signature(value).bind(*parameters)
    except ValueError:  # Some built-ins do not tell their signature.
        pass
    except TypeError:
        form = f"{name}({', '.join(parameters)})"
        raise TypeError(f"{name} is {value!r}; pass a function {form}.") from None
    return value


def require_frames(env: Env, user: str) -> None:
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"{user} needs frames, but the env's render_mode is {env.render_mode!r}. "
            "Make it with render_mode='rgb_array'."
        )


def steps_per_second(env: Env) -> float:
    return float(env.metadata.get("render_fps", 30))
