"""What the gateway and an actor say to each other. Ray carries it."""

import io
import pickle
import socket
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import nn

from asyncrl.errors import MisfitError
from asyncrl.experiments.shared.messages import Files

Weights = list[tuple[list[int], Any]]  # Each tensor, with its axes in the order of its memory.
Stamped = tuple[Any, Any]  # The values that hooks have set, and the step at which each was.


class Task(NamedTuple):
    steps: range  # Global step numbers, which no other actor has.
    version: int  # The updates that the weights have had.
    settings: Stamped
    evaluations: dict[int, Files]  # Snapshots to play first.
    evaluate_last: bool  # For `eval_seconds`.


class Report(NamedTuple):
    payload: bytes | None  # Rollouts, for the learner.
    messages: list[Any]  # For the supervisor.
    step: int  # The last one that is finished.
    heartbeat: int
    settings: Stamped | None
    is_idle: bool


def read_weights(model: nn.Module) -> Weights:
    """In memory order, a tensor is copied many times faster."""
    found = []
    for tensor in _tensors(model):
        axes = np.argsort(tensor.stride())[::-1].tolist()
        found.append((axes, np.array(tensor.permute(axes).numpy(), order="C")))
    return found


def write_weights(model: nn.Module, weights: Weights) -> None:
    for tensor, (axes, array) in zip(_tensors(model), weights, strict=True):
        tensor.permute(axes).numpy()[...] = array
        torch.autograd.graph.increment_version(tensor)  # So that the backends read it again.


def pack(contents: Any) -> bytes:
    """Unlike a plain pickle, this holds a buffer once, however many tensors are views of it."""
    stream = io.BytesIO()
    try:
        torch.save(contents, stream, pickle_module=cloudpickle)
    except (TypeError, pickle.PicklingError) as error:
        raise MisfitError(
            f"The agent, make_env or a hook cannot be sent to another machine: {error}. "
            "Create such objects inside make_env."
        ) from error
    return stream.getvalue()


def unpack(pickled_job: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(pickled_job), weights_only=False)
    except ModuleNotFoundError as error:
        raise MisfitError(
            f"its node, {socket.gethostname()}, has no module {error.name!r}. Install that on "
            "every node, or move the code into your script, which travels whole."
        ) from None


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
