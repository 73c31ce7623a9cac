"""Run a plan on the kernels, forward and backward, and keep what each row computed."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np

from asyncrl.kernels import dense
from asyncrl.kernels import network as kernels
from asyncrl.kernels.jit import Floats, Ints
from asyncrl.kernels.layer import Layer
from asyncrl.network.graph import CONSTANT
from asyncrl.network.heads import empty_tables
from asyncrl.network.plan import Field, Plan
from asyncrl.network.program import Program, addresses

Memory = (
    tuple[Any, ...] | None
)  # Arrays, as torch's LSTMs and GRUs have their state. None is zeros.
_UNSTORED_SHARE = 6  # A gradient is not stored while its rows are this many times the record's.


class Record:
    """Up to `capacity` rows, on the flat weights `local`. Rows that are never used cost no memory.

    Attributes:
        steps: How many rows it has.
        tables: Their outputs, and gradients for the caller to fill before `backward`.
        noises: For each noisy layer, what draws its noise in each call, and where that goes.
    """

    def __init__(self, plan: Plan, capacity: int, local: Floats) -> None:
        self.plan, self.capacity, self.local, self.steps = plan, capacity, local, 0
        self._program = program = Program(plan, capacity, local)
        heads, widths = [x.head for x in plan.outputs], [x.op.size for x in plan.outputs]
        self.tables = empty_tables(heads, widths, plan.has_torch_heads)
        self.tables.values = [layer.nodes for layer in program.outputs]
        self.tables.grads = [layer.node_grads for layer in program.outputs]
        head = addresses(program.forward), program.image_passes, program.before
        self._run = functools.partial(entry_point(kernels.forward, *head, 0, 0), *head)
        self._states = [
            [table[:, :, None, : module.hidden_size] for table in tables]
            for module, tables in zip(plan.memories, program.states, strict=True)
        ]
        self.noises = [
            (op.source, x.nodes[0, : op.size])
            for op, x in program.constants
            if op.kind == CONSTANT and op.source
        ]
        self._first_memory: Memory = None
        self._constants: list[bytes] | None = None
        self._rows = 0  # Of the last `backward`, which chose the next two.
        self._stored = self.spans(program.trained)
        self._unstored: list[tuple[Layer, int]] = []

    def begin(self, memory: Memory = None) -> None:
        """Drop the rows, so that the next one starts a rollout."""
        self.steps, self._first_memory = 0, memory

    def memory(self) -> Memory:
        """The recurrent state after the last row."""
        t = self.steps
        if t == 0 or not self._states:
            return self._first_memory
        copies = ([table[:, t].copy() for table in tables] for tables in self._states)
        return tuple(tuple(x) if len(x) > 1 else x[0] for x in copies)

    def forward(self, features: Any) -> None:
        """Record one observation."""
        t = self.steps
        if t == self.capacity:
            raise RuntimeError(f"The rollout is full at {t} steps; call observe after each act.")
        for field, table in self._program.readers:
            array = _pick(features, field) if field.path else features
            if type(array) is not np.ndarray or array.shape != field.shape or table.itemsize == 1:
                array = _checked(array, field.shape, table)
            table[t] = array
        self._compute(t, t + 1)

    def append(self, features: Any) -> None:
        """Record a batch, such as one observation of each env. Not for recurrent models."""
        start, count = self.steps, 0
        assert not self._states
        for field, table in self._program.readers:
            array = _pick(features, field) if field.path else features
            count = count or len(array)
            if start + count > self.capacity:
                raise RuntimeError(f"The record is full: it takes {self.capacity} rows.")
            table[start : start + count] = _checked(array, (count, *field.shape), table)
        self._compute(start, start + count)

    def backward(self, rows: int) -> float:
        """Propagate `tables.grads`, and return the norm of the weights' gradient."""
        if rows != self._rows:
            self._choose_what_to_store(rows)
        squares = self._run_backward(rows, self._stored, self._program.gradient)
        for layer, _ in self._unstored:
            squares += dense.unstored_squared_norm(layer.address, rows)
        return math.sqrt(squares) if squares >= 0 else math.nan

    def add_gradient(self, rows: int, flat: Floats) -> None:
        """Add the gradient from `backward` to a buffer that is laid out like the weights."""
        gradient = self._program.gradient
        for start, stop in self._stored.tolist():
            flat[start:stop] += gradient[start:stop]
        for layer, offset in self._unstored:
            dense.add_unstored(layer.address, rows, offset, flat)

    def inputs_are_finite(self) -> bool:
        return all(np.isfinite(table[: self.steps]).all() for _, table in self._program.readers)

    def spans(self, parameters: Iterable[Any]) -> Ints:
        """Their starts and stops in the flat buffers, with neighbours joined."""
        ends = [end for parameter in parameters for end in self.plan.layout.span(parameter)]
        places, counts = np.unique(np.array(ends, np.int64), return_counts=True)
        return places[counts == 1].reshape(-1, 2)

    def _compute(self, start: int, stop: int) -> None:
        if start == 0:
            self._start()
        for draw, noise in self.noises:
            noise[:] = draw()
        self._run(start, stop)
        for layer in self._program.look_ups:
            if layer.listed[0]:
                layer.listed[0] = 0
                raise IndexError(f"An index is outside an Embedding of {layer.window[0]} entries.")
        self.steps = stop

    def _start(self) -> None:
        constants = [source.numpy().tobytes() for source in self.plan.sources]
        if constants != self._constants:
            rows = zip(self.plan.sources, constants, self._constants or constants, strict=True)
            changed = {source for source, new, old in rows if new != old}
            self._program.refresh(None if self._constants is None else changed)
            self._constants = constants
        for i, tables in enumerate(self._states):
            state = self._first_memory[i] if self._first_memory else None
            for j, table in enumerate(tables):
                table[:, 0] = 0 if state is None else state if len(tables) == 1 else state[j]

    @functools.cached_property
    def _run_backward(self) -> Callable[..., float]:
        program = addresses(self._program.backward)
        kernel = entry_point(kernels.backward, program, 0, self._stored, self.local)
        return functools.partial(kernel, program)

    def _choose_what_to_store(self, rows: int) -> None:
        program, layout, self._rows = self._program, self.plan.layout, rows
        unstored = {p: x for x, p in program.large if rows * _UNSTORED_SHARE <= min(p.shape)}
        if [*unstored.values()] != [layer for layer, _ in self._unstored]:
            for layer, p in program.large:
                layer.weight_grads = layout.matrix(program.gradient, p)[
                    : 0 if p in unstored else None
                ]
            self._stored = self.spans(p for p in program.trained if p not in unstored)
            self._unstored = [(layer, layout.span(p)[0]) for p, layer in unstored.items()]


def entry_point(kernel: Any, *example: Any) -> Any:
    """The kernel for arguments of exactly these types, which it does not check.

    Numba's own look-up of their types takes as long as a small network's whole pass.
    """
    return kernel.compile(tuple(map(numba.typeof, example)))


def _pick(features: Any, field: Field) -> Any:
    for key in field.path:
        features = features[key]
    return features


def _checked(features: Any, shape: tuple[int, ...], table: Any) -> Any:
    array = np.asarray(features)
    if array.shape != shape or (table.itemsize == 1 and array.dtype != np.uint8):
        raise ValueError(
            f"Observations changed to {array.dtype} {array.shape}, from the first one's {shape}. "
            "Give each the same dtype and shape, or use backend='torch'."
        )
    return array
