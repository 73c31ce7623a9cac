"""Sharing and loading the modules and optimizers that an agent declares."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from asyncrl.errors import MisfitError
from asyncrl.storage.saved_agent import all_finite, read_state, read_weights


def share_part(name: str, part: Any) -> None:
    """Move a module's or an optimizer's tensors to shared memory. Gradients stay private."""
    if isinstance(part, torch.nn.Module):
        part.zero_grad()
        tensors = [*part.parameters(), *part.buffers()]
    elif isinstance(part, torch.optim.Optimizer):
        stateless = type(part) is torch.optim.SGD and not any(
            group["momentum"] for group in part.param_groups
        )
        if not part.state and not stateless:
            raise ValueError(
                f"{type(part).__name__} creates its state at its first step, so workers could not "
                "share it. Use SharedRMSprop or SharedAdam from asyncrl.optimizers."
            )
        tensors = [x for state in part.state.values() for x in state.values() if torch.is_tensor(x)]
    else:
        raise TypeError(f"Saved attribute {name} is {part!r}; use a torch module or optimizer.")
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has lazy parameters; call it once before training.")
        if tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {tensor.device}; workers need it on the CPU.")
        tensor.share_memory_()


def load_parts(parts: Mapping[str, Any], folder: Path, like_model: Sequence[str] = ()) -> None:
    """Load every part, or raise ValueError and leave all as they were.

    The parts in `like_model` are read from the model's file.
    """
    paths = {name: folder / f"{name}.pt" for name in parts}
    if not (folder / "model.pt").exists():
        paths = {"model": folder / "model.safetensors"}
    paths |= dict.fromkeys(like_model, paths["model"])
    states = {
        name: read_state(path) if path.suffix == ".pt" else read_weights(folder)
        for name, path in paths.items()
    }
    rehearsal = copy.deepcopy(dict(parts))
    for name, state in states.items():
        path = paths[name]
        if not all_finite(state):
            raise ValueError(f"{path} holds NaN or infinity. Load an earlier save.")
        try:
            _load_or_explain(rehearsal[name], copy.deepcopy(state))
        except Exception as error:
            cause = " ".join(str(error).split())
            raise MisfitError(
                f"{path} does not fit this agent: {cause}. "
                "Build the agent with the game and settings that it was trained with."
            ) from error
    for name, state in states.items():
        parts[name].load_state_dict(state)


def _load_or_explain(part: Any, state: Mapping[str, Any]) -> None:
    try:
        part.load_state_dict(state)
    except RuntimeError:
        if isinstance(part, torch.nn.Module):  # Not before, since a module may fill in a key.
            _check_shapes(part.state_dict(), state)
        raise


def _check_shapes(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Name the first difference, where torch would list them all."""
    for key, tensor in own.items():
        if key not in saved:
            raise ValueError(f"it has no {key}")
        if torch.is_tensor(tensor) and tensor.shape != saved[key].shape:
            raise ValueError(f"{key} is {list(saved[key].shape)}, not {list(tensor.shape)}")
