"""Observations and model outputs: arrays, or dicts and tuples of them."""

import copy
from collections.abc import Callable, Mapping, Sequence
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


def stack(trees: Sequence[Any]) -> Any:
    """One tree, whose arrays have a row from each."""
    return _joined(np.array, trees)


def concatenated(batches: Sequence[Any]) -> Any:
    return _joined(np.concatenate, batches)


def rows_of(batch: Any, rows: Any) -> Any:
    return map_leaves(lambda x: x[rows], batch)


def put_row(batch: Any, row: int, tree: Any) -> None:
    _joined(lambda pair: pair[0].__setitem__(row, pair[1]), [batch, tree])


def _joined(join: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    first = trees[0]
    if isinstance(first, dict):
        return {key: _joined(join, [tree[key] for tree in trees]) for key in first}
    if isinstance(first, tuple):
        parts = (_joined(join, items) for items in zip(*trees, strict=True))
        return getattr(first, "_make", tuple)(parts)
    return join(trees)


def copied(tree: Any) -> Any:
    """Safe from an env that reuses its arrays."""
    return map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else copy.deepcopy(x), tree)


def is_finite(trees: list[Any]) -> bool:
    """Whether every float in a list of trees is."""
    arrays = map(np.asarray, leaves(tuple(trees)))
    floats = [array.ravel() for array in arrays if array.dtype.kind == "f"]
    return not floats or bool(np.isfinite(np.concatenate(floats)).all())
