"""Notice what a user has done to a model, beyond what the types of its modules show."""

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class NotCompilableError(ValueError):
    """The kernels cannot do exactly what torch would. The message says why."""


def find_customisation(model: nn.Module) -> str | None:
    """Describe a hook or a replaced `forward`, if the model has one."""
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a global module hook is registered"
    for module in model.modules():
        if "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS):
            return f"{type(module).__name__} has a hook or a replaced forward"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()):
        return "a parameter has a hook"
    return None


class ModelWatch:
    """Notices cheaply, once per rollout, that a user has hooked, frozen or swapped a part."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        registries = [getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS] + [
            getattr(module, name)
            for module in model.modules()
            for name in (*_HOOKS, "_modules", "_parameters", "_buffers")
        ]
        self._empty = [registry for registry in registries if not registry]
        self._registries = [registry for registry in registries if registry]
        self._entries = [dict(registry) for registry in self._registries]
        self._flags = self._parameter_flags()

    def changed(self) -> bool:
        try:  # Dicts compare by identity first, so only a swapped tensor reaches its own ==.
            is_altered = any(self._empty) or self._registries != self._entries
            return is_altered or self._parameter_flags() != self._flags
        except RuntimeError:
            return True

    def _parameter_flags(self) -> list[tuple[bool, bool, int]]:
        return [(p.requires_grad, not p._backward_hooks, p.data_ptr()) for p in self._parameters]
