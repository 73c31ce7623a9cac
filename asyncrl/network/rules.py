"""Describe a shared optimizer's next step to the fused kernel."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from asyncrl.kernels.optimizer import ADAM, RMSPROP, RMSPROP_EPS_INSIDE_SQRT, Rule
from asyncrl.optimizers import (
    SharedAdam,
    SharedRMSprop,
    SharedRMSpropDebiased,
    SharedRMSpropEpsInsideSqrt,
)
from asyncrl.optimizers.shared import has_step_hooks

_KINDS: dict[type, int] = {
    SharedRMSprop: RMSPROP,
    SharedRMSpropEpsInsideSqrt: RMSPROP_EPS_INSIDE_SQRT,
    SharedRMSpropDebiased: RMSPROP_EPS_INSIDE_SQRT,
    SharedAdam: ADAM,
}
_UNFUSED_OPTIONS = ("momentum", "centered", "amsgrad", "maximize", "decoupled_weight_decay")


def why_not_fused(optimizer: Optimizer) -> str | None:
    """Why only the optimizer's own `step` will do, if so."""
    name = type(optimizer).__name__
    if type(optimizer) not in _KINDS:
        return f"there is no kernel for {name}"
    if has_step_hooks(optimizer):
        return f"{name} has a step hook or a scheduler"
    for group in optimizer.param_groups:
        for option in _UNFUSED_OPTIONS:
            if group.get(option):
                return f"there is no kernel for {name} with {option}"
        if not group["eps"] > 0:
            return f"there is no kernel for {name} with eps=0"
    return None


def moving_averages(optimizer: Optimizer, parameter: torch.Tensor) -> list[torch.Tensor]:
    """The kernel's `squares` and `means`. RMSprop has no means, and repeats its squares."""
    state = optimizer.state[parameter]
    if "exp_avg" in state:
        return [state["exp_avg_sq"], state["exp_avg"]]
    return [state["square_avg"]] * 2


def make_rule(
    optimizer: Optimizer, group: dict[str, Any], count: int, grad_scale: float, l2: float = 0
) -> Rule:
    """The rule for update number `count`, from the group's settings as they are now."""
    kind, lr = _KINDS[type(optimizer)], float(group["lr"])
    if kind == ADAM:
        mean_decay, square_decay = map(float, group["betas"])
        lr /= 1 - mean_decay**count
        correction = 1 / (1 - square_decay**count)
    else:
        mean_decay, square_decay, correction = 0.0, float(group["alpha"]), 1.0
        if isinstance(optimizer, SharedRMSpropDebiased):
            correction = optimizer.correction(square_decay, count)
    eps, weight_decay = float(group["eps"]), float(group["weight_decay"]) + l2
    return Rule(kind, lr, eps, weight_decay, square_decay, mean_decay, correction, grad_scale)


def rates_are_finite(optimizer: Optimizer) -> bool:
    return all(math.isfinite(group.get("lr", 0)) for group in optimizer.param_groups)


def clip_scale(norm: float, max_norm: float | None) -> float:
    """The factor that `torch.nn.utils.clip_grad_norm_` applies."""
    return 1.0 if max_norm is None else min(1.0, float(max_norm) / (norm + 1e-6))
