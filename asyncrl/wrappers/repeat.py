from collections.abc import Iterable
from typing import Any

import numpy as np

from asyncrl.checks import whole_number
from asyncrl.wrappers.actions import is_legal, legal_actions
from asyncrl.wrappers.base import Env, Step, Wrapper, ends_episode

# Numbers that say how things stand, so that a sum of them means nothing.
_STATES = {
    *("game_score", "is_success", "success", "life_lost", "needs_reset"),
    *("lives", "frame_number", "episode_frame_number"),  # ALE
    *("x_position", "y_position", "x_velocity", "y_velocity"),  # MuJoCo
    *("distance_from_origin", "z_distance_from_origin"),
    "prob",  # Toy text
}


class ActionRepeat(Wrapper):
    """Take each action several times, and sum the rewards and the numbers in `info`.

    It stops early when the episode ends, or the action becomes illegal. Booleans, arrays,
    text and well-known states such as `lives` have their last value.

    Args:
        times: The most steps that one action takes.
        keep_last: More `info` keys that are states, and not amounts.
    """

    def __init__(self, env: Env, times: int, keep_last: Iterable[str] = ()) -> None:
        super().__init__(env)
        self.times = whole_number("times", times)
        if not isinstance(keep_last, Iterable):
            raise TypeError(f"keep_last is {keep_last!r}; pass a list of info keys.")
        self._states = _STATES.union([keep_last] if isinstance(keep_last, str) else keep_last)

    def step(self, action: Any) -> Step:
        total, sums = 0.0, dict[str, float]()
        for steps_left in reversed(range(self.times)):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            for key, value in info.items():
                if key not in self._states and (amount := _amount(value)) is not None:
                    sums[key] = sums.get(key, 0) + amount
            if not steps_left or ends_episode(terminated, truncated, info):
                break
            legal = legal_actions(self.env, info)
            if legal is not None and not is_legal(action, legal, self.action_space):
                break
        return obs, total, terminated, truncated, {**info, **sums}


def _amount(value: Any) -> float | None:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()  # NumPy's small integers would overflow.
    return value if type(value) in (int, float) else None
