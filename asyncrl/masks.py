"""Which actions are legal: how an env says so, and how a policy is kept to them."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl.errors import MisfitError
from asyncrl.hybrid import children_of, choice_counts

KEY = "action_mask"
TRAINED_WITH = "trained_with_action_masks"  # In an agent's metadata.
NEVER = -1e9  # A logit. Unlike -inf, it keeps the entropy's gradient finite.
# [actions] or, for several choices, [choices, the most actions of any]. None: all are legal.
Legal = NDArray[np.bool_] | None


def legal_now(info: Mapping[str, Any] | None) -> Legal:
    """The mask to act on."""
    legal = _read(info)
    if legal is not None and not legal.any(-1).all():
        raise MisfitError(
            f"The action mask {_show(legal)} leaves no legal action. End the episode there, "
            "or give the env an action that is always legal, such as passing."
        )
    return legal


def legal_next(info: Mapping[str, Any] | None) -> Legal:
    """The mask to value a next observation by. An episode's last one may well be empty."""
    legal = _read(info)
    return legal if legal is not None and legal.any(-1).all() else None


def stacked(masks: Sequence[Legal]) -> Legal:
    """One mask for each row, or None if no row has any."""
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    return np.array([np.ones_like(given) if mask is None else mask for mask in masks])


def joined(masks: Sequence[Legal], sizes: Sequence[int]) -> Legal:
    """The same, from batches that have so many rows each."""
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    pairs = zip(masks, sizes, strict=True)
    return np.vstack([np.ones((n, *given.shape[1:]), bool) if x is None else x for x, n in pairs])


def require_width(legal: NDArray[np.bool_], shape: Sequence[int]) -> None:
    if legal.shape[-len(shape) :] != tuple(shape):
        raise MisfitError(
            f"The action mask has shape {legal.shape}, but the model's actions have "
            f"{tuple(shape)}. Give one entry for each action."
        )


def random_legal(legal: NDArray[np.bool_]) -> int:
    return random.choice(np.flatnonzero(legal).tolist())


def first_legal(mask: Any, space: Any, otherwise: Any) -> Any:
    """A member of a Discrete or MultiDiscrete space. Without a mask for one, `otherwise`."""
    if mask is None or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return otherwise
    return from_mask(mask, space).argmax(-1).reshape(space.shape) + space.start


def best_legal(values: NDArray[Any], legal: Legal) -> int:
    """Legal even if the values are NaN."""
    if legal is None:
        return int(values.argmax())
    require_width(legal, values.shape)
    choices = np.flatnonzero(legal)
    return int(choices[values[choices].argmax()])


def asker(env: Any) -> Callable[[Any], Legal] | None:
    """Asks the env for its mask over an action space, if it has an attribute for that."""
    for name, read in [("action_masks", from_mask), ("legal_actions", from_legal_actions)]:
        layer = env
        while not hasattr(layer, name) and isinstance(layer, gym.Wrapper):
            layer = layer.env
        if getattr(layer, name, None) is not None:
            return functools.partial(_ask, layer, name, read)
    return None


def _ask(env: Any, name: str, read: Callable[[Any, Any], Legal], space: Any) -> Legal:
    value = getattr(env, name)
    value = value() if callable(value) else value
    return None if value is None else read(value, space)


def in_observation(obs: Any) -> Any:
    return obs.get(KEY) if isinstance(obs, dict) else None


def from_mask(mask: Any, space: Any) -> NDArray[np.bool_]:
    """For several choices it is a mask for each, or all of those end to end."""
    if isinstance(space, spaces.Discrete):
        counts = [int(space.n)]
    elif isinstance(space, spaces.MultiDiscrete):
        counts = space.nvec.ravel().tolist()
    else:
        counts, mask = choice_counts(space), _end_to_end(mask, space)
    try:
        flat = np.concatenate([np.ravel(x) for x in mask]) if _is_ragged(mask) else np.ravel(mask)
    except ValueError:
        flat = np.zeros(0)
    legal = flat.astype(bool) if flat.dtype.kind in "biuf" else None
    if legal is None or len(flat) != sum(counts) or not (legal == flat).all():
        raise MisfitError(
            f"The action mask is {_show(mask)}; for {space}, give {sum(counts)} booleans, or "
            "zeros and ones, with 1 for a legal action."
        )
    if isinstance(space, spaces.Discrete):
        return legal
    table = np.zeros((len(counts), max(counts)), bool)
    table[np.arange(max(counts)) < np.array(counts)[:, None]] = legal
    return table


def from_legal_actions(value: Any, space: Any) -> NDArray[np.bool_]:
    """From a collection of actions, or a mask."""
    if not isinstance(space, spaces.Discrete):
        return from_mask(value, space)
    items = np.array(list(value) if isinstance(value, set | frozenset) else value)
    n, start = int(space.n), int(space.start)
    could_be_mask = items.shape == (n,) and bool(np.isin(items, (0, 1)).all())
    # Of up to two actions, [0, 1] names both, unless it has the dtype of Gymnasium's masks.
    has_mask_dtype = items.dtype.kind in "bf" or items.dtype == np.int8
    if could_be_mask and (has_mask_dtype or len(set(items.tolist())) < n):
        return from_mask(items, space)
    is_listed = items.ndim == 1 and (items.dtype.kind in "iu" or not items.size)
    if not is_listed or ((items < start) | (items >= start + n)).any():
        raise MisfitError(
            f"env.legal_actions is {_show(value)}; list actions of {space}, or give {n} booleans."
        )
    return np.isin(np.arange(start, start + n), items)


def _end_to_end(mask: Any, space: Any) -> Any:
    """Of hybrid actions. The mask may have the form of the space, with None for "all legal"."""
    counts, children = choice_counts(space), children_of(space)
    if mask is None:
        return np.ones(sum(counts), bool)
    if not counts:
        raise MisfitError(
            f"The action mask {_show(mask)} cannot limit actions of {space}. Give masks only for "
            "Discrete and MultiDiscrete parts."
        )
    if children is None:
        legal = from_mask(mask, space).reshape(len(counts), -1)
        return legal[np.arange(max(counts)) < np.array(counts)[:, None]]
    is_listed = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    if is_listed and isinstance(space, spaces.Tuple):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping):
        return mask
    if unknown := [key for key in mask if key not in children]:
        raise MisfitError(f"The action mask has the parts {unknown}; use only those of {space}.")
    return np.concatenate([_end_to_end(mask.get(key), x) for key, x in children.items()])


def _read(info: Mapping[str, Any] | None) -> Legal:
    mask = info.get(KEY) if info else None
    return None if mask is None else np.array(mask, bool)


def _is_ragged(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and any(np.ndim(x) for x in mask[:1])


def _show(value: Any) -> str:
    text = " ".join(str(value.tolist() if isinstance(value, np.ndarray) else value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."
