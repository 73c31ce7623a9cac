"""Observations and model outputs: arrays, or dicts and tuples of them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same dicts and tuples, with `function` applied to everything else."""
    if isinstance(tree, np.ndarray | PackedSequence):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(map_leaves(function, item) for item in tree)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def copied(tree: Any) -> Any:
    """Safe from an env that reuses its arrays."""
    return map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else copy.deepcopy(x), tree)


def is_finite(trees: list[Any]) -> bool:
    """Whether every float in a list of trees is."""
    arrays = map(np.asarray, leaves(tuple(trees)))
    floats = [array.ravel() for array in arrays if array.dtype.kind == "f"]
    return not floats or bool(np.isfinite(np.concatenate(floats)).all())
