"""Check a recorded episode against an env's spaces."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl.replay_buffers.episode import Episode


def find_misfit(episode: Episode, observation_space: Any, action_space: Any) -> str | None:
    """The first thing that is wrong, in words."""
    return next(_problems(episode, observation_space, action_space), None)


def _problems(episode: Episode, observation_space: Any, action_space: Any) -> Iterator[str]:
    yield from _check_tree("observations", episode.structure, observation_space, episode)
    actions, legal = episode.actions, episode.legal
    yield from _check_array("actions", actions.shape[1:], actions, action_space, is_action=True)
    if episode.rewards.ndim != 1 or not (abs(episode.rewards) <= np.finfo(np.float32).max).all():
        yield "its rewards are not one finite number a step"
    if legal is not None and isinstance(action_space, spaces.Discrete):
        if legal.shape[1:] != (action_space.n,):
            yield f"its action masks have shape {legal.shape[1:]}, for {action_space}"
        is_legal = legal[np.arange(len(actions)), actions.astype(int) - action_space.start]
        if not is_legal.all():
            yield f"its action at step {is_legal.argmin()} is one that its action mask forbids"


def _check_tree(name: str, structure: Any, space: Any, episode: Episode) -> Iterator[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        wanted, found = _keys(space.spaces), _keys(structure)
        if set(found) != set(wanted):
            yield f"its {name} have {_describe(found)}, and the env's have {_describe(wanted)}"
        for key in wanted:
            yield from _check_tree(f"{name}[{key!r}]", structure[key], space[key], episode)
    elif not isinstance(structure, int):
        yield f"its {name} have {_describe(_keys(structure))}, but the env's are one array"
    else:
        track = episode.tracks[structure]
        yield from _check_array(name, np.shape(track.at(0)), track.frames, space, is_action=False)


def _check_array(
    name: str, shape: tuple[int, ...], values: NDArray[Any], space: Any, is_action: bool
) -> Iterator[str]:
    """`values` has a row for each step or, for stacked observations, for each frame."""
    if shape != space.shape:
        yield f"its {name} have shape {shape}, and the env's have {space.shape}"
    is_real, are_real = space.dtype.kind == "f", values.dtype.kind == "f"
    if are_real and not np.isfinite(values).all():
        yield f"its {name} hold NaN or infinity"
    if are_real and not is_real and (values != values.round()).any():
        yield f"its {name} are {values.dtype} fractions, and the env's are {space.dtype}"
    if is_real and are_real and not is_action:
        return  # Many envs overstep the bounds that they declare for real numbers.
    low, high = _bounds(space)
    if values.shape[1:] != shape:
        low, high = low.min(), high.max()
    slack = 1e-5 * is_real
    if (is_outside := (values < low - slack) | (values > high + slack)).any():
        yield f"its {name} hold {values[is_outside][0]}, which is outside {space}"


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.array(0), np.array(1)
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + count - 1


def _keys(tree: Any) -> list[Any]:
    if isinstance(tree, int):
        return []
    return list(tree if isinstance(tree, dict) else range(len(tree)))


def _describe(keys: list[Any]) -> str:
    return f"the fields {keys}" if keys else "no fields"
