"""An env's own rewards, read from under the wrappers that change them."""

import copy
import dataclasses
import operator
from typing import Any

import gymnasium as gym


def wrappers_of(env: Any) -> list[Any]:
    """Outermost first."""
    layers = []
    while isinstance(env, gym.Wrapper):
        layers.append(env)
        env = env.env
    return layers


def changes_reward(wrapper: Any) -> bool:
    """Any other wrapper counts as part of the env, since its reward may be the task itself."""
    kinds = gym.RewardWrapper, gym.wrappers.NormalizeReward
    return isinstance(wrapper, kinds) or getattr(wrapper.__class__, "changes_reward", False)


@dataclasses.dataclass(slots=True)
class Tally:
    score: float = 0.0
    is_valid: bool = False  # Some wrappers go round `step`, or make a number of a vector.


class _Tap:
    """Passes for an env inside a wrapper, and sums its rewards before that one changes them.

    The env itself is untouched, so whoever steps it or a copy to look ahead adds nothing.
    """

    def __init__(self, env: Any) -> None:
        vars(self).update(_tapped=env, _tap_tally=Tally())

    def step(self, *args: Any, **options: Any) -> Any:
        result, tally = self._tapped.step(*args, **options), self._tap_tally
        try:
            tally.score += float(result[1])
            tally.is_valid = True
        except (TypeError, ValueError):
            tally.is_valid = False
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return self._tapped.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tapped, name, value)

    def __repr__(self) -> str:
        return str(self._tapped)

    def __copy__(self) -> Any:
        return copy.copy(self._tapped)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self._tapped], 0)  # Pickles and deep copies have no tap.


def tally_within(env: Any) -> Tally | None:
    """Of the rewards under the first wrapper that changes them. None if there is none."""
    for layer in reversed(wrappers_of(env)):
        if changes_reward(layer):
            if not isinstance(layer.env, _Tap):
                layer.env = _Tap(layer.env)
            return layer.env._tap_tally
    return None
