from typing import Any

import gymnasium as gym

Env = gym.Env[Any, Any]
Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class Wrapper(gym.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that also has the `seed` method that PFRL's scripts call."""

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Seed the env by resetting it. Later resets go on from this seed."""
        self.reset(seed=None if seed is None else int(seed))
        return [seed]


def require_frames(env: Env, user: str) -> None:
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"{user} needs frames, but the env's render_mode is {env.render_mode!r}. "
            "Make it with render_mode='rgb_array'."
        )


def steps_per_second(env: Env) -> float:
    return float(env.metadata.get("render_fps", 30))
