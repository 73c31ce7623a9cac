"""Heads for Box actions: a normal distribution for each dimension."""

from collections.abc import Callable
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal
from torch.nn.functional import softplus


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
    """[B, 2 D] to a distribution: the means, then what `var_func` makes into variances.

    This is the head of Mnih et al. 2016, and the one that A3C's compiled backend runs.

    Args:
        centre, radius: Numbers or [D]. The distribution is scaled by `radius` and moved to
            `centre`, so that means of -1 to 1 can span the env's bounds. They are not saved.
    """

    centre: Tensor
    radius: Tensor

    def __init__(
        self,
        var_func: Callable[[Tensor], Tensor] = softplus,
        *,
        centre: ArrayLike = 0,
        radius: ArrayLike = 1,
    ) -> None:
        super().__init__()
        self.var_func = var_func
        for name, value in [("centre", centre), ("radius", radius)]:
            self.register_buffer(name, torch.as_tensor(value).float().clone(), persistent=False)
        if not (self.radius > 0).all():
            raise ValueError(f"radius is {radius!r}; use positive numbers.")

    def forward(self, mean_and_var: Tensor) -> Distribution:
        mean, var_input = mean_and_var.chunk(2, dim=1)
        scale = self.radius * self.var_func(var_input).sqrt()
        return _gaussian(self.centre + self.radius * mean, scale)


class GaussianHeadWithFixedCovariance(nn.Module):
    """Means [B, D] to a distribution whose standard deviation is `scale`."""

    def __init__(self, scale: float | Tensor = 1) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, mean: Tensor) -> Distribution:
        return _gaussian(mean, self.scale)


def _gaussian(mean: Tensor, scale: float | Tensor) -> Distribution:
    return Independent(Normal(mean, scale, validate_args=False), 1, validate_args=False)
