"""Follow the calls to torch that a `forward` makes on a real batch, and build their graph."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncrl.kernels.jit import Floats, Ints
from asyncrl.network.graph import CONSTANT, PARAMETER, Graph, Op
from asyncrl.network.layout import Layout
from asyncrl.network.watch import NotCompilableError

_ROW = 1 << 40  # An id in the batch's row b has (b + 1) times this added. A parameter's has none.
_METADATA = {"size", "shape", "dim", "ndim", "numel", "len", "dtype", "device", "is_floating_point"}
_READS = {"bool", "item", "tolist", "numpy", "array", "int", "index", "gt", "lt", "ge", "le", "eq"}
_RANDOM = re.compile(r"rand|normal$|uniform|bernoulli|nomial|poisson|_gamma|sample|dropout|gumbel")
_ALIASES = {"truediv": "div", "multiply": "mul", "subtract": "sub", "clip": "clamp"}
_IN_PLACE = re.compile(r"__i(add|sub|mul|\w*div|pow|mod|and|x?or)__|__setitem__|[a-z]\w*_")


class Tracer(TorchFunctionMode):
    """Each call runs as usual, and then its rule says what it did. It raises NotCompilableError.

    A rule takes the tracer, the call's result and the call's arguments. It returns the operation
    that makes the result, or tensors of ids that are shaped like it.

    Attributes:
        read_only: Tensors whose memory must not change.
        error: The first that a call raised, even if `forward` caught it.
        distributions: The arguments that each of torch's distributions was made with.
        softmaxes: The logits of each softmax, and whether it gave logarithms. Only a Categorical
            may take one.
    """

    def __init__(
        self,
        layout: Layout,
        rules: dict[str, Callable[..., Any]],
        rows: int,
        still: dict[Tensor, Tensor],
    ) -> None:
        """Calls get the tensors in `still` in place of its keys, for as long as it has them."""
        super().__init__()
        self.graph, self.layout, self.rows, self._rules = Graph(), layout, rows, rules
        self.still, self.read_only = still, [*layout.slots, *still.values()]
        self.error: Exception | None = None
        self.distributions: dict[Any, dict[str, Any]] = {}
        self.softmaxes: dict[Tensor, tuple[Tensor, bool]] = {}
        self.function: Any = None  # Of the call whose rule is running.
        self._ids: dict[Tensor, Tensor] = {}
        self._constants: dict[Tensor, Callable[[], Tensor]] = {}
        self._reads: dict[Tensor, set[Tensor]] = {}
        self._is_batch = True  # Whether the last `columns` were those of each row.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, dict(kwargs or {}))
        except Exception as error:
            self.error = self.error or error
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        called = getattr(func, "__name__", "")
        called = func.__self__.__name__ if called == "__get__" else called
        in_place = bool(_IN_PLACE.fullmatch(called) or kwargs.get("inplace"))
        name = (called.removeprefix("__i") if in_place else called).strip("_")
        name = _ALIASES.get(name, name)
        if self._is_making_distribution() or name in _METADATA:
            return func(*args, **kwargs)
        if not args and (first := next((x for x in ("input", "tensors") if x in kwargs), None)):
            args = (kwargs.pop(first),)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if _RANDOM.search(name):
            raise NotCompilableError("the model's forward draws random numbers")
        if "out" in kwargs or (in_place and not self._is_own(args[0])):
            raise NotCompilableError("the model's forward changes a buffer or a shared tensor")
        if in_place and args[0].requires_grad and not torch.is_grad_enabled():
            raise NotCompilableError("there is no kernel for a change in place under no_grad")
        is_traced = any(map(self.is_traced, tensors)) and not re.match("new_|(ones|zeros)_l", name)
        if is_traced and name not in self._rules:
            if name in _READS:
                raise NotCompilableError("the model's forward branches on data, or reads it")
            raise NotCompilableError(f"there is no kernel for {name}")
        values, options = tree_map_only(Tensor, lambda x: self.still.get(x, x), (args, kwargs))
        result = func(*values, **options)
        if is_traced:
            self.function, count = func, len(self.graph.ops)
            try:
                made = self._rules[name](self, result, *args, **kwargs)
            except TypeError:
                raise NotCompilableError(
                    f"there is no kernel for {name} with such arguments"
                ) from None
            self._note(result, made, count, in_place)
        elif all(isinstance(x, Tensor) for x in tree_leaves(result)):
            self._note_constant(result, func, (args, kwargs))
        elif tensors:
            raise NotCompilableError("the model's forward branches on a buffer, or reads it")
        return result

    def is_traced(self, x: Any) -> bool:
        """Whether it depends on the observation or on a parameter."""
        if not isinstance(x, Tensor):
            return False
        if x in self._ids or x in self.layout.slots:
            return True
        if x.requires_grad or x in self.softmaxes:
            unknown = "softmax" if x in self.softmaxes else "a tensor from outside the model"
            raise NotCompilableError(f"there is no kernel for {unknown}")
        return False

    def ids(self, x: Tensor) -> Tensor:
        if x not in self._ids and x in self.layout.slots:
            strides = self.layout.slots[x].strides
            size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
            op = self.graph.add(PARAMETER, [size], weight=x)
            op.needs_grad = x.requires_grad
            self._ids[x] = torch.from_numpy(op.ids).as_strided(x.shape, strides)
        if not self.is_traced(x):
            return torch.from_numpy(self.constant(x, x.shape).ids).view(x.shape[1:]).expand(x.shape)
        return self._ids[x]

    def columns(self, *tensors: Tensor) -> list[Ints]:
        """The ids of one row of each tensor of ids, or all of them if none depends on the row."""
        arrays = [x.numpy() for x in tensors]
        self._is_batch = all(map(self._has_equal_rows, arrays))
        if self._is_batch:
            return [x.reshape(self.rows, -1)[0] % _ROW for x in arrays]
        if any(x.max() >= _ROW for x in arrays):
            raise NotCompilableError("the model's forward mixes the rows of a batch")
        return [x.ravel() for x in arrays]

    def vector(self, x: Tensor) -> Op:
        return self.graph.vector(*self.columns(self.ids(x)))

    def constant(self, x: Any, shape: Any, channels_only: bool = False) -> Op:
        """A number or a tensor, broadcast to the shape of what the last `columns` took."""
        now, rows = self._recomputed(x), self.rows if self._is_batch else 1

        def table() -> Floats:
            values = np.empty(shape, np.float32)
            values[...] = value.numpy() if isinstance(value := now(), Tensor) else value
            return values.reshape(rows, -1)

        if not np.array_equal(table()[1:], table()[:-1], equal_nan=True):
            raise NotCompilableError("the model's forward mixes the rows of a batch")
        step = shape[2] * shape[3] if channels_only else 1
        return self.graph.add(
            CONSTANT,
            [table().shape[1] // step],
            value=lambda: table()[0, ::step],
            reads=self._reads[x] if isinstance(x, Tensor) else set(),
        )

    def bind(self, tensor: Tensor, op: Op, is_batch: bool = True) -> None:
        """Say that the tensor is what `op` makes for each row, or for all."""
        self._is_batch = is_batch
        self._note(tensor, op, len(self.graph.ops), False)

    def _note(self, result: Any, made: Any, count: int, in_place: bool) -> None:
        for op in self.graph.ops[count:]:
            if op.inputs and op not in self.graph.flattened.values() and made is not None:
                op.needs_grad &= tree_leaves(result)[0].requires_grad
        if isinstance(made, Op):
            rows = np.arange(1, self.rows + 1)[:, None] if self._is_batch else 0
            ids = torch.from_numpy(made.ids + rows * _ROW).view(result.shape)
            # With the same strides, ids share their memory wherever the real tensors do.
            target = self._ids[result] if in_place else torch.empty_like(result, dtype=torch.int64)
            self._ids[result] = target.copy_(ids)
        elif made is not None:
            self._ids.update(zip(tree_leaves(result), tree_leaves(made), strict=True))

    def _note_constant(self, result: Any, func: Any, arguments: Any) -> None:
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        inputs = {x: self._recomputed(x) for x in tensors if not self.is_traced(x)}

        def compute(i: int) -> Tensor:
            args, kwargs = tree_map_only(Tensor, lambda x: inputs.get(x, lambda: x)(), arguments)
            return tree_leaves(func(*args, **kwargs))[i]

        for i, tensor in enumerate(tree_leaves(result)):
            if tensor not in inputs:
                self._constants[tensor] = functools.partial(compute, i)
                self._reads[tensor] = set().union(*map(self._reads.__getitem__, inputs))

    def _recomputed(self, x: Any) -> Callable[[], Any]:
        if isinstance(x, Tensor) and x not in self._constants:
            still = self.still
            self._constants[x], self._reads[x] = lambda: still.get(x, x), {x}
        return self._constants[x] if isinstance(x, Tensor) else lambda: x

    def _is_own(self, x: Tensor) -> bool:
        """Whether changing it changes no state, and nothing that the ids would miss."""
        storages = {other.untyped_storage().data_ptr() for other in self.read_only}
        return x in self._ids and x.untyped_storage().data_ptr() not in storages

    def _has_equal_rows(self, ids: Ints) -> bool:
        if self.rows == 1 or ids.shape[:1] != (self.rows,):
            return self.rows == 1
        table = ids.reshape(self.rows, -1)
        shifts = np.arange(self.rows)[:, None] * _ROW * (table[0] >= _ROW)
        return table[0].max() < 2 * _ROW and np.array_equal(table, table[0] + shifts)

    def _is_making_distribution(self) -> bool:
        """Its own checks and arithmetic are not traced. The outermost one's arguments are kept."""
        frame: Any = sys._getframe(3)
        outermost = None
        while frame and frame.f_globals.get("__name__", "").startswith("torch."):
            is_inside = frame.f_globals["__name__"].startswith("torch.distributions")
            outermost = frame if is_inside and frame.f_code.co_name == "__init__" else outermost
            frame = frame.f_back
        if outermost:
            self.distributions.setdefault(outermost.f_locals["self"], dict(outermost.f_locals))
        return outermost is not None
