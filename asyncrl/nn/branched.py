from typing import Any

from torch import nn


class Branched(nn.Module):
    """Give one input to several modules, and return their outputs as a tuple."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.child_modules = nn.ModuleList(modules)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(module(*args, **kwargs) for module in self.child_modules)
