import inspect
from collections.abc import Callable
from typing import Any

import torch

from asyncrl.memory.flat import pack


class _QuickToStart(torch.optim.Optimizer):
    """Torch wraps these methods to hide them from its compiler, which is slow to import."""

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)


class _SharedState(_QuickToStart):
    """Creates state along with each parameter group, and never lets it leave shared memory."""

    def _averages(self, group: dict[str, Any]) -> list[str]:
        """Names of the state tensors that are shaped like their parameter."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._create_state(self.param_groups[-1])

    def _create_state(self, group: dict[str, Any]) -> None:
        for parameter in group["params"]:
            self.state[parameter] = {
                # A float32 count, as torch keeps, stops growing at 2**24 updates.
                "step": torch.tensor(0),
                **{name: torch.zeros_like(parameter) for name in self._averages(group)},
            }
        for name in ["step", *self._averages(group)]:
            tensors = [self.state[parameter][name] for parameter in group["params"]]
            for dtype in {tensor.dtype for tensor in tensors}:
                pack([tensor for tensor in tensors if tensor.dtype == dtype])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load into the existing tensors, where torch would replace them with private ones."""
        shared, groups = self.state, self.param_groups
        try:
            super().load_state_dict(state_dict)
            loaded, loaded_groups = self.state, self.param_groups
        finally:
            self.state, self.param_groups = shared, groups
        copies = []
        for parameter, tensors in shared.items():
            saved = loaded.get(parameter)
            for name, tensor in tensors.items():
                value = saved.get(name) if saved else torch.zeros_like(tensor)
                if value is None or value.shape != tensor.shape:
                    raise ValueError(
                        f"the saved state has no {name!r} of shape {list(tensor.shape)}, "
                        f"which this {type(self).__name__} needs"
                    )
                copies.append((tensor, value))
        for tensor, value in copies:
            tensor.copy_(value)
        for group, loaded_group in zip(groups, loaded_groups, strict=True):
            group.update(loaded_group)


class SharedRMSprop(_SharedState, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with its arguments, for Hogwild training."""

    def _averages(self, group: dict[str, Any]) -> list[str]:
        optional = {"momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return ["square_avg", *(name for name, needed in optional.items() if needed)]


class SharedRMSpropEpsInsideSqrt(SharedRMSprop):
    """RMSprop that divides by sqrt(s + eps), as Mnih et al. 2016 do (eq. S2 and S3)."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_parameter(parameter, parameter.grad, group)
        return loss

    def _step_parameter(
        self, parameter: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]
    ) -> None:
        state, alpha = self.state[parameter], group["alpha"]
        state["step"] += 1
        if group["maximize"]:
            grad = -grad
        if group["weight_decay"]:
            grad = grad.add(parameter, alpha=group["weight_decay"])
        variance = state["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        if group["centered"]:
            variance = variance - state["grad_avg"].lerp_(grad, 1 - alpha).square()
        correction = self.correction(alpha, int(state["step"]))
        direction = grad / (correction * variance + group["eps"]).sqrt_()
        if group["momentum"] > 0:
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        parameter.sub_(direction, alpha=group["lr"])

    def correction(self, alpha: float, step: int) -> float:
        """The factor on s in update number `step`."""
        return 1.0


class SharedRMSpropDebiased(SharedRMSpropEpsInsideSqrt):
    """RMSprop with Adam's correction for s starting at 0 (Kingma and Ba 2015, section 3).

    Without it, the first steps are up to 1 / sqrt(1 - alpha) times too large: 32 at alpha 0.999.
    """

    def correction(self, alpha: float, step: int) -> float:
        return 1 / (1 - alpha**step)


class SharedAdam(_SharedState, torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments, for Hogwild training."""

    def _averages(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


def make_shared(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Turn a plain Adam or RMSprop into its shared subclass, in place. Others stay as they are."""
    kinds: dict[type, Any] = {torch.optim.Adam: SharedAdam, torch.optim.RMSprop: SharedRMSprop}
    if kind := kinds.get(type(optimizer)):
        saved = optimizer.state_dict()
        optimizer.__class__ = kind
        optimizer._patch_step_function()
        for group in optimizer.param_groups:
            kind._create_state(optimizer, group)
        optimizer.load_state_dict(saved)
    return optimizer


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Torch's schedulers count too: they wrap `step`."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(hooks) or "step" in vars(optimizer)


BY_NAME: dict[str, Any] = {
    "adam": SharedAdam,
    "rmsprop": SharedRMSprop,
    "rmsprop-eps-inside-sqrt": SharedRMSpropEpsInsideSqrt,
    "rmsprop-debiased": SharedRMSpropDebiased,
}
