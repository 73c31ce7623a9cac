"""The members' parts of one name, such as their models, as one part of the whole."""

import io
from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.storage.saved_agent import encode_state


class Bundle:
    """Its state dict holds each member's, under that member's label."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of all the optimizers, so that one hook can set every learning rate."""
        return [x for part in self._parts.values() for x in getattr(part, "param_groups", [])]

    def state_dict(self) -> dict[str, Any]:
        return {label: part.state_dict() for label, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for label, part in self._parts.items():
            if label not in state:
                raise ValueError(f"it has no {label}")
            part.load_state_dict(state[label])


class ModuleBundle(Bundle, torch.nn.Module):  # type: ignore[misc]
    """For networks, which callbacks tell from optimizers by their type."""

    def __init__(self, parts: dict[str, Any]) -> None:
        torch.nn.Module.__init__(self)
        Bundle.__init__(self, parts)


def bundle(parts: dict[str, Any]) -> Bundle:
    are_modules = all(isinstance(part, torch.nn.Module) for part in parts.values())
    return (ModuleBundle if are_modules else Bundle)(parts)


def unbundle(files: Mapping[str, bytes], label: str) -> dict[str, bytes]:
    """One member's files, from those of the whole."""
    states = {name: torch.load(io.BytesIO(x), weights_only=True) for name, x in files.items()}
    return {name: encode_state(name, x[label]) for name, x in states.items() if label in x}
