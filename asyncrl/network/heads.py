"""Describe a model's heads to the kernels, as tables and the parts of a policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import softplus

from asyncrl import policies
from asyncrl.errors import MisfitError
from asyncrl.kernels import policy as kernels
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.policy import CHOICE, COLUMN, GAUSSIAN, KIND, NEVER, SIZE, SWITCH, Doubles
from asyncrl.losses.outputs import OTHER_POLICY, PLAIN, SOFTMAX, Tables
from asyncrl.masks import require_width

_POLICY_HEADS = {
    *(policies.SoftmaxCategoricalHead, policies.MultiCategoricalHead, policies.BernoulliHead),
    *(policies.BoundedGaussianHead, policies.GaussianHeadWithDiagonalCovariance),
    *(policies.GaussianHeadWithFixedCovariance, policies.HybridHead),
}
_NO_NOISE = np.zeros((0, 0))


class _UnknownHeadError(Exception):
    """Only torch can apply this head, or say what is wrong with it."""


def is_policy_head(module: nn.Module | None) -> bool:
    """Whether it is one of ours, which makes a distribution of one table and has no parameter."""
    return type(module) in _POLICY_HEADS


def empty_tables(heads: Sequence[Any], widths: list[int], has_torch_heads: bool) -> Tables:
    """For outputs that end in these modules, or in None."""
    kinds = tuple(map(_kind_of, heads))
    if has_torch_heads or kinds[0] == PLAIN:
        return Tables(() if has_torch_heads else kinds, widths)
    try:
        return Tables(kinds, widths, CompiledHead(heads[0], widths[0]).parts)
    except _UnknownHeadError:
        return Tables((), widths)


class CompiledHead:
    """A policy head that acts on rows of a table.

    Attributes:
        parts: As `kernels.policy` describes them.
    """

    def __init__(self, head: nn.Module, width: int, parts: Doubles | None = None) -> None:
        """It keeps the given `parts` up to date."""
        self._head, self._width = head, width
        self.parts = np.array([*_parts_of(head, 0, width)], float) if parts is None else parts
        self._adjustable = [x for x in head.modules() if _setting_of(x) is not None]
        self._settings: list[Any] = []
        self._is_softmax = _kind_of(head) == SOFTMAX
        self._gives_ints = self._is_softmax or type(head) is policies.MultiCategoricalHead
        choices = self.parts[self.parts[:, KIND] == CHOICE][:, [COLUMN, SIZE]].astype(int).tolist()
        most = max((size for _, size in choices), default=0)
        self._mask_shape = [most] if self._is_softmax else [len(choices), most]
        self._cells = np.full(width, -1)  # Each column's place in a flat mask, if it has one.
        for i, (column, size) in enumerate(choices):
            self._cells[column : column + size] = i * most + np.arange(size)

    def refresh(self) -> None:
        """Take over bounds that were loaded, or a fixed deviation that was set anew."""
        if self._adjustable and (now := [*map(_setting_of, self._adjustable)]) != self._settings:
            self._settings, self.parts[:] = now, [*_parts_of(self._head, 0, self._width)]

    def mask(self, table: Floats, first: int, legal: NDArray[np.bool_]) -> None:
        """`legal` has a mask for each row from `first` on. The gradient is masked with them."""
        if not self._mask_shape[-1]:
            raise MisfitError(
                f"The env gives an action mask, which cannot limit a {type(self._head).__name__}. "
                "Use SoftmaxCategoricalHead or MultiCategoricalHead."
            )
        require_width(legal[0], self._mask_shape)
        illegal = ~legal.reshape(len(legal), -1)
        if not self._is_softmax:
            illegal = illegal[:, self._cells] & (self._cells >= 0)
        table[first : first + len(legal), : self._width][illegal] = NEVER

    def draw(
        self, table: Floats, first: int, rows: int, noise: Callable[..., Doubles] | None
    ) -> NDArray[Any]:
        """Actions as torch's distribution has them. With no normal `noise`, the likeliest."""
        actions = np.empty((rows, len(self.parts)), np.float32)
        drawn = _NO_NOISE if noise is None else noise(actions.shape)
        kernels.draw_actions(table, first, self.parts, drawn, actions)
        if not self._gives_ints:
            return actions
        return (actions[:, 0] if self._is_softmax else actions).astype(np.int64)


def _kind_of(head: nn.Module | None) -> str:
    if type(head) is policies.SoftmaxCategoricalHead:
        return SOFTMAX
    return OTHER_POLICY if is_policy_head(head) else PLAIN


def _setting_of(head: Any) -> Any:
    if type(head) is policies.GaussianHeadWithFixedCovariance:
        return head.scale.tolist() if isinstance(head.scale, Tensor) else head.scale
    return head.constants._version if type(head) is policies.BoundedGaussianHead else None


def _parts_of(head: Any, start: int, width: int) -> Iterator[Sequence[float]]:
    """Of a head that reads `width` columns from `start` on."""
    kind, half = type(head), width // 2
    if kind is policies.HybridHead and width == head.in_features:
        for part, size in zip(head.heads, head.widths, strict=True):
            yield from _parts_of(part, start, size)
            start += size
    elif kind is policies.SoftmaxCategoricalHead:
        yield CHOICE, start, width, 0, 0, 0, 0, 0
    elif kind is policies.MultiCategoricalHead and width == sum(head.counts):
        for count in head.counts:
            yield CHOICE, start, count, 0, 0, 0, 0, 0
            start += count
    elif kind is policies.BernoulliHead:
        yield from ((SWITCH, start + d, 0, 0, 0, 0, 0, 0) for d in range(width))
    elif kind is policies.BoundedGaussianHead and width == 2 * head.constants.shape[1]:
        for d, constants in enumerate(head.constants.T.tolist()):
            yield GAUSSIAN, start + d, half, *constants, 0
    elif kind is policies.GaussianHeadWithDiagonalCovariance and width == 2 * half:
        rate = _rate_of(head.var_func)
        yield from ((GAUSSIAN, start + d, half, 0, 1, 0, 0, rate) for d in range(half))
    elif kind is policies.GaussianHeadWithFixedCovariance:
        scale = torch.as_tensor(head.scale)
        if scale.requires_grad or scale.shape not in [(), (1,), (width,)]:
            raise _UnknownHeadError
        for d, deviation in enumerate(scale.expand(width).tolist()):
            yield GAUSSIAN, start + d, 0, 0, 1, 0, deviation**2, 0
    else:
        raise _UnknownHeadError


def _rate_of(var_func: Any) -> float:
    """0 for softplus, and k for exp(k x), such as `lambda x: torch.exp(2 * x)`."""
    if var_func is softplus or var_func is torch.exp:
        return float(var_func is torch.exp)
    code = getattr(var_func, "__code__", None)
    # One that names nothing else has no limits and no state, so a few points tell what it is.
    if code and not code.co_freevars and {"exp"} <= set(code.co_names) <= {"torch", "exp"}:
        x = torch.linspace(-20, 20, 41, dtype=torch.float64)
        logs = var_func(x).log()
        rate = logs[21].item()
        if rate and math.isfinite(rate) and torch.allclose(logs, rate * x, 1e-9, 1e-9):
            return rate
    raise _UnknownHeadError
