"""Hybrid actions: a Dict or a Tuple of parts, which an agent draws as one vector of floats.

The vector has each part's numbers in the space's order. A choice takes one, counted from 0.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

_PARTS = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box


def is_hybrid(space: Any) -> bool:
    parts = parts_of(space) if isinstance(space, spaces.Dict | spaces.Tuple) else []
    return bool(parts) and all(isinstance(part, _PARTS) for part in parts)


def children_of(space: Any) -> dict[Any, Any] | None:
    """By key or by index. None if the space is neither a Dict nor a Tuple."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else None


def parts_of(space: Any) -> list[Any]:
    """The spaces within Dicts and Tuples. Any other space is its own one part."""
    if (children := children_of(space)) is None:
        return [space]
    return [part for child in children.values() for part in parts_of(child)]


def choice_counts(space: Any) -> list[int]:
    """How many actions each choice has, over the Discrete and MultiDiscrete parts."""
    choices = [x for x in parts_of(space) if isinstance(x, spaces.Discrete | spaces.MultiDiscrete)]
    return [int(n) for x in choices for n in np.ravel(x.nvec if hasattr(x, "nvec") else x.n)]


def slices_of(space: Any) -> list[slice]:
    """Where each part lies in the vector."""
    stops = np.cumsum([math.prod(part.shape) for part in parts_of(space)]).tolist()
    return list(map(slice, [0, *stops], stops))


def assemble(space: Any, values: Iterable[Any]) -> Any:
    """One value for each part, in the dicts and tuples of the space."""
    rest: Iterator[Any] = iter(values)
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, rest) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, rest) for child in space)
    return next(rest)


def take_apart(space: Any, member: Any) -> list[Any]:
    """The reverse of `assemble`."""
    if (children := children_of(space)) is None:
        return [member]
    return [x for key, child in children.items() for x in take_apart(child, member[key])]
