"""Measuring a network before any memory is taken for it."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from asyncrl.checks import whole_number
from asyncrl.errors import MisfitError
from asyncrl.memory.limit import memory_limit

_MOST_LAYERS = 256
_BYTES_A_WEIGHT = 20  # Itself, its gradient, Adam's two averages and one worker's copy.
_STORED: contextvars.ContextVar[tuple[Any, float]] = contextvars.ContextVar("stored")


def checked_sizes(hidden_sizes: Sequence[int]) -> list[int]:
    if len(hidden_sizes) > _MOST_LAYERS:
        raise ValueError(f"hidden_sizes has {len(hidden_sizes)} layers; use up to {_MOST_LAYERS}.")
    return [whole_number("A hidden size", size, 1, 2**16) for size in hidden_sizes]


@contextlib.contextmanager
def limited_to(
    source: object, weights: dict[str, torch.Tensor], spaces: tuple[Any, Any]
) -> Iterator[None]:
    """Refuse to build a network that is larger than the weights that it is to load."""
    # By their storage, since a view can claim any shape.
    tensors = filter(torch.is_tensor, weights.values())
    storages = {x.untyped_storage().data_ptr(): x for x in tensors}.values()
    count = sum(x.untyped_storage().nbytes() // x.element_size() for x in storages)
    token = _STORED.set((f"{source} does not fit an env with {spaces[0]} and {spaces[1]}", count))
    try:
        yield
    finally:
        _STORED.reset(token)


def build_if_it_fits(build: Callable[[], nn.Module], hidden_sizes: list[int]) -> nn.Module:
    with _WithoutWeights():
        count = sum(x.numel() for x in build().parameters())
    misfit, stored = _STORED.get((None, math.inf))
    if count > stored:
        raise MisfitError(
            f"{misfit}, and hidden_sizes of {hidden_sizes}: those take {count:,} weights, but it "
            f"holds {stored:,}. Use the algorithm, env and layers that it learned on."
        )
    if (needed := count * _BYTES_A_WEIGHT) > (limit := memory_limit()):
        raise ValueError(
            f"hidden_sizes is {hidden_sizes}, and training that network takes {needed / 1e9:,.1f} "
            f"GB, but there are {limit / 1e9:,.1f} GB of memory. Use smaller layers."
        )
    return build()


class _WithoutWeights(torch.overrides.TorchFunctionMode):
    """Layers get shapes and no data. torch.device("meta") would import torch's slow compiler."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **{**kwargs, "device": "meta"})
        first = args[0] if args else kwargs.get("tensor")
        is_in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        if is_in_place and isinstance(first, torch.Tensor) and first.is_meta:
            return first
        return func(*args, **kwargs)
