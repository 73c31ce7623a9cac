"""A model as a list of operations that the kernels have, parents first.

Every number that an operation makes has an id. A traced tensor stands for a tensor of ids, so
torch itself works out what slicing, joining and reshaping do. They cost an operation only if a
layer then reads the numbers in another order than they were made in.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from asyncrl.kernels.jit import Floats, Ints
from asyncrl.network.watch import NotCompilableError

INPUT, PIXELS, PARAMETER, CONSTANT, STATE = "input", "pixels", "parameter", "constant", "state"
DENSE, CONV, POOL, FLATTEN, MIX = "dense", "conv", "pool", "flatten", "mix"
ACTIVATION, ARITHMETIC, LAYER_NORM, EMBEDDING = "activation", "arithmetic", "norm", "embedding"
LSTM, GRU = "lstm", "gru"
SHARED = PARAMETER, CONSTANT  # They have one value for all rows.


@dataclasses.dataclass(eq=False)
class Op:
    """Its ids run from `first`, in the order of `shape`: (width,) or (channels, height, width).

    Attributes:
        name: Of an activation or of arithmetic.
        fields: For its kernel's `Layer`.
        source: Where a leaf's numbers come from: a field of the observation, a state's place, or
            a function that draws noise.
        value: Gives a constant as it is now, or the normalisation of pixels.
        reads: The buffers that `value` depends on.
    """

    kind: str
    shape: tuple[int, ...]
    inputs: tuple["Op", ...] = ()
    name: str = ""
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    weight: Tensor | None = None
    bias: Tensor | None = None
    source: Any = None
    value: Callable[[], Floats] | None = None
    reads: set[Tensor] = dataclasses.field(default_factory=set)
    needs_grad: bool = False
    first: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def ids(self) -> Ints:
        return np.arange(self.first, self.first + self.size)

    @property
    def parameters(self) -> list[Tensor]:
        return [p for p in (self.weight, self.bias) if p is not None]


class Graph:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.flattened: dict[Op, Op] = {}

    def add(self, kind: str, shape: Any, *inputs: Op, **details: Any) -> Op:
        op = Op(kind, tuple(shape), inputs, **details)
        op.first = self.ops[-1].first + self.ops[-1].size if self.ops else 0
        op.needs_grad = any(x.needs_grad for x in inputs)
        op.needs_grad |= any(p.requires_grad for p in op.parameters)
        if not op.size:
            raise NotCompilableError("a tensor is empty")
        self.ops.append(op)
        return op

    def whole(self, ids: Ints) -> Op | None:
        """The operation that makes just these numbers, in this order."""
        op = self.ops[self._owners(ids[:1])[0]]
        return op if np.array_equal(ids, op.ids) else None

    def vector(self, ids: Ints) -> Op:
        """An operation with these numbers in each row."""
        op = self.whole(ids)
        return self.mix(ids[:, None]) if op is None or op.kind in SHARED else self._flat(op)

    def mix(self, ids: Ints, factor: float = 1) -> Op:
        """`factor` times the sums of ids [width, terms]."""
        owners, mixed = self._owners(ids), None
        for owner in np.unique(owners):
            op, is_own = self.ops[owner], owners == owner
            index = np.stack([np.nonzero(is_own)[0], ids[is_own] - op.first], 1).astype(np.int32)
            fields = {"index": index, "number": factor, "mode": mixed is not None}
            mixed = self.add(MIX, [len(ids)], self._flat(op), *filter(None, [mixed]), fields=fields)
        assert mixed
        return mixed

    def image(self, ids: Ints, shape: Any) -> Op:
        """An operation with these numbers as an image: a layer's, or the observation's."""
        op = self.whole(ids)
        if len(shape) != 3:
            raise NotCompilableError("a convolution or a pooling gets no batch of images")
        return op if op and op.shape == tuple(shape) else self._pixels(ids, shape)

    def follows(self, ids: Ints, *kinds: str) -> bool:
        """Whether any of these numbers comes after an operation of such a kind."""
        after: set[Op] = set()
        for op in self.ops:
            if op.kind in kinds or after.intersection(op.inputs):
                after.add(op)
        return any(self.ops[owner] in after for owner in np.unique(self._owners(ids)))

    def _owners(self, ids: Ints) -> Ints:
        return np.searchsorted([op.first for op in self.ops], ids, "right") - 1

    def _flat(self, op: Op) -> Op:
        if op.is_image and op not in self.flattened:
            self.flattened[op] = self.add(FLATTEN, [op.size], op)
        return self.flattened.get(op, op)

    def _pixels(self, ids: Ints, shape: Any) -> Op:
        """Whatever came between the observation and an image becomes part of reading it."""
        steps: list[tuple[Op, Ints]] = []
        while True:
            op = self.ops[self._owners(ids[:1])[0]]
            places, index = ids - op.first, op.fields.get("index", ())
            is_own = places.min() >= 0 and places.max() < op.size
            is_clipped = all(x.name.startswith("clamp") for x, _ in steps)
            if is_own and op.kind == INPUT and np.bincount(places).max() == 1:
                break
            if is_own and op.kind == MIX and len(op.inputs) == 1 and len(index) == op.size:
                ids = op.inputs[0].first + index[places, 1].astype(np.int64)
            elif (
                is_own
                and op.kind == ARITHMETIC
                and op.inputs[1].kind == CONSTANT
                and not op.inputs[1].source
                and (is_clipped or not op.name.startswith("clamp"))
            ):
                steps.insert(0, (op, places))
                ids = op.inputs[0].first + places
            else:
                raise NotCompilableError(
                    "an image is neither a layer's whole output, nor the observation, scaled"
                )
        positions, size = shape[1] * shape[2], op.size
        index = np.full((size, 2), [positions, 0], np.int32)  # What is left out has a spare place.
        index[places] = np.stack(np.divmod(np.arange(len(places)), positions)[::-1], 1)
        return self.add(
            PIXELS,
            shape,
            fields={"index": index},
            source=op.source,
            value=lambda: _normalization(steps, places, size),
            reads={x for step, _ in steps for x in step.inputs[1].reads},
        )


@np.errstate(all="ignore")
def _normalization(steps: list[tuple[Op, Ints]], places: Ints, size: int) -> Floats:
    """The mean, scale, lowest and highest value for each number of an observation, or for all."""
    mean, scale, low, high = np.repeat([[0.0], [1], [-np.inf], [np.inf]], len(places), 1)
    for step, own in steps:
        name, value = step.name, step.inputs[1].value
        assert value
        constant = value()[own]
        if name in ("add", "sub"):
            mean += (constant if name == "sub" else -constant) / scale
        elif name in ("mul", "div"):
            scale *= constant if name == "mul" else 1 / constant.astype(float)
        else:
            low, high = (
                (np.maximum if name == "clamp_min" else np.minimum)(x, constant)
                for x in (low, high)
            )
    table = np.zeros((size, 4), np.float32)
    table[places] = rows = np.stack([mean, scale, low, high], 1)
    return table[places[:1]] if (rows == rows[0]).all() else table
