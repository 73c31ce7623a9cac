"""Heads for Box actions: a normal distribution for each dimension."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.nn.functional import softplus

from asyncrl.bounds import Bounds
from asyncrl.checks import real_number
from asyncrl.nn.constants import HeadWithConstants


class GaussianHeadWithStateIndependentCovariance(nn.Module):
    """Means [B, D] to a distribution whose variance, `var_func(var_param)`, is learned.

    Args:
        var_type: "spherical" has one variance, and "diagonal" one for each dimension.
    """

    def __init__(
        self,
        action_size: int,
        var_type: Literal["spherical", "diagonal"] = "spherical",
        var_func: Callable[[Tensor], Tensor] = softplus,
        var_param_init: float = 0,
    ) -> None:
        super().__init__()
        if var_type not in ("spherical", "diagonal"):
            raise ValueError(f"var_type is {var_type!r}; use 'spherical' or 'diagonal'.")
        size = int(action_size) if var_type == "diagonal" else 1
        self.var_func = var_func
        self.var_param = nn.Parameter(torch.full([size], float(var_param_init)))

    def forward(self, mean: Tensor) -> Distribution:
        return _gaussian(mean, self.var_func(self.var_param).sqrt())


class GaussianHeadWithDiagonalCovariance(nn.Module):
    """[B, 2 D] to a distribution: the means, then what `var_func` makes into variances."""

    def __init__(self, var_func: Callable[[Tensor], Tensor] = softplus) -> None:
        super().__init__()
        self.var_func = var_func

    def forward(self, mean_and_var: Tensor) -> Distribution:
        mean, var_input = mean_and_var.chunk(2, dim=1)
        return _gaussian(mean, self.var_func(var_input).sqrt())


class BoundedGaussianHead(HeadWithConstants):
    """[B, 2 D] to a distribution whose mean stays within an action space's bounds.

    Beyond them all actions are clipped alike, so a mean that strayed there would stop learning.
    In units of half the range, the mean is tanh(first half), and the variance is
    softplus(second half) + `min_variance`. A dimension that lacks a bound has no tanh and a unit
    of 1, and starts at least 1 inside any bound that it has.
    """

    constants: Tensor  # [4, D]: the centre, the unit, 1 where tanh applies, and min_variance

    def __init__(self, low: ArrayLike, high: ArrayLike, min_variance: float = 1e-3) -> None:
        super().__init__()
        bounds = Bounds.of(low, high)
        squashed = bounds.on_both_sides & (bounds.span > 0)
        unit = np.where(squashed, bounds.span / 2, 1)
        floor = np.full_like(unit, real_number("min_variance", min_variance))
        self._set_constants(
            [bounds.centre, unit, squashed, floor],
            if_not_saved=[bounds.centre * squashed, unit, squashed, floor],
        )

    def forward(self, mean_and_var: Tensor) -> Distribution:
        centre, unit, bounded, floor = self.constants
        mean, var_input = mean_and_var.chunk(2, dim=1)
        mean = mean.lerp(mean.tanh(), bounded)
        return _gaussian(centre + unit * mean, unit * (softplus(var_input) + floor).sqrt())


class GaussianHeadWithFixedCovariance(nn.Module):
    """Means [B, D] to a distribution whose standard deviation is `scale`."""

    def __init__(self, scale: float | Tensor = 1) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, mean: Tensor) -> Distribution:
        return _gaussian(mean, self.scale)


def _gaussian(mean: Tensor, scale: float | Tensor) -> Distribution:
    return Independent(Normal(mean, scale, validate_args=False), 1, validate_args=False)
