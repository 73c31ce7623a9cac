"""Actions as the env takes them: which are legal, and how to draw or check one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl import masks
from asyncrl.errors import MisfitError
from asyncrl.wrappers.base import Env


def legal_actions(env: Env, info: Mapping[str, Any]) -> masks.Legal:
    """The env's mask, from `info` or else from its `action_masks` or `legal_actions`."""
    mask, space = info.get(masks.KEY), env.action_space
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    if mask is not None:
        return masks.from_mask(mask, space)
    ask = masks.asker(env)
    return None if ask is None else ask(space)


def is_legal(action: Any, legal: masks.Legal, space: Any) -> bool:
    if legal is None:
        return True
    if legal.ndim == 1:
        return bool(legal[int(action) - space.start])
    return bool(legal[np.arange(len(legal)), np.ravel(action) - space.start.ravel()].all())


def draw_legal(legal: Any, space: Any, rng: np.random.Generator) -> Any:
    """Uniformly, from a mask that is not empty."""
    picks = [int(rng.choice(np.flatnonzero(row))) for row in np.atleast_2d(legal)]
    if legal.ndim == 1:
        return picks[0] + int(space.start)
    return (np.reshape(picks, space.shape) + space.start).astype(space.dtype)


def checked_action(source: str, action: Any, space: Any) -> Any:
    """A user's action, in the form that `space` has. A list will do for an array."""
    try:
        shaped = action
        if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            shaped = np.asarray(action, space.dtype).reshape(space.shape)
        if space.contains(shaped):
            return shaped
    except (TypeError, ValueError, OverflowError):
        pass
    raise MisfitError(f"{source} {action!r}; use an action of {space}.")
