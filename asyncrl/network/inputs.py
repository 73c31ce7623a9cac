"""From observations, sequences of them, or replay's batches, to a model's output on torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.nn.recurrent import pack, unpack
from asyncrl.q_functions import DiscreteActionValue
from asyncrl.replay_buffers.episode import in_order
from asyncrl.trees import leaves, map_leaves
from asyncrl.utils.batch import batch_states, identity

CPU = torch.device("cpu")


class Reader(Protocol):
    """A model, and how it reads observations: an agent, or a network's `Setup`."""

    @property
    def model(self) -> nn.Module: ...
    @property
    def phi(self) -> Callable[[Any], Any]: ...
    @property
    def batch_states(self) -> Callable[..., Any]: ...
    @property
    def recurrent(self) -> bool: ...


class Inputs(NamedTuple):
    """A model's input. Histories are packed, and `ends` has the row of each one's last step."""

    tensors: Any
    ends: Tensor | None = None

    def run(self, model: Callable[..., Any]) -> Any:
        if self.ends is None:
            return as_action_value(model(self.tensors))
        return as_action_value(unpack(model(self.tensors, None)[0]))[self.ends]


def make_inputs(reader: Reader, states: Any, device: torch.device) -> Inputs:
    """`states` are batched field by field, before `phi`."""
    if not reader.recurrent:
        return Inputs(_tensors(reader, states, device))
    observations, lengths = states
    window, longest_first = leaves(observations)[0].shape[1], np.argsort(-lengths, kind="stable")
    times, ranks = np.nonzero(np.arange(window)[:, None] < lengths[longest_first])
    rows = longest_first[ranks]
    steps = map_leaves(lambda x: x[rows, window - lengths[rows] + times], observations)
    is_end, ends = times + 1 == lengths[rows], np.empty(len(lengths), np.int64)
    ends[rows[is_end]] = np.flatnonzero(is_end)
    packed = pack(_tensors(reader, steps, device), torch.from_numpy(np.bincount(times)))
    return Inputs(packed, torch.from_numpy(ends).to(device))


def features_of(phi: Callable[[Any], Any], states: Any) -> Any:
    """`phi` of a whole batch, or None if it takes only one observation at a time."""
    if phi is identity:
        return states
    return phi._of_batch(states) if hasattr(phi, "_of_batch") else None


def takes_batches(reader: Reader) -> bool:
    """If not, the user's code reads each observation, and they need not have one shape."""
    is_usual = reader.phi is identity or hasattr(reader.phi, "_of_batch")
    return is_usual and reader.batch_states is batch_states


@torch.no_grad()
def evaluate(reader: Reader, states: list[Any], weights: dict[str, Tensor] | None = None) -> Any:
    """The model's action values, perhaps with some `weights` in place of its own."""
    model = reader.model
    if reader.recurrent:
        inputs = make_inputs(reader, _stack(states), CPU)
    else:
        inputs = Inputs(reader.batch_states(states, CPU, reader.phi))
    with evaluating(model):
        if weights:
            return inputs.run(lambda *x: torch.func.functional_call(model, weights, x))
        return inputs.run(model)


def run_sequence(model: nn.Module, batch: Any, memory: Any, steps: int) -> tuple[Any, Any]:
    """A recurrent model's output and new state, for a batch of consecutive steps."""
    output, memory = model(pack(batch, torch.ones(steps, dtype=torch.int64)), memory)
    return unpack(output), memory


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [vars(module) for module in model.modules() if module.training]
    for fields in training:
        fields["training"] = False  # Module.eval is far slower.
    try:
        yield
    finally:
        for fields in training:
            fields["training"] = True


def as_action_value(output: Any) -> Any:
    """A model may end in a bare table of values."""
    return DiscreteActionValue(output) if isinstance(output, Tensor) else output


def unbatch(states: Any) -> list[Any]:
    if isinstance(states, np.ndarray):
        return list(states)
    rows = range(len(leaves(states)[0]))
    return [map_leaves(lambda x, row=row: x[row], states) for row in rows]  # type: ignore[misc]


def _stack(states: list[Any]) -> Any:
    structure = map_leaves(lambda _: 0, states[0])
    fields = zip(*(in_order(structure, state) for state in states), strict=True)
    return map_leaves(lambda _: np.array(next(fields)), structure)


def _tensors(reader: Reader, states: Any, device: torch.device) -> Any:
    features = features_of(reader.phi, states) if reader.batch_states is batch_states else None
    if features is None:
        return reader.batch_states(unbatch(states), device, reader.phi)

    def as_tensor(array: Any) -> Tensor:
        dtype = torch.get_default_dtype() if array.dtype == np.float64 else None
        return torch.from_numpy(array).to(device, dtype)

    return map_leaves(as_tensor, features)
