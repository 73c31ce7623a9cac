"""Watch the Python values that a model's `forward` may read, which a trace takes as constants.

They are found by name: every attribute, global and closure variable that its code mentions.
"""

import collections
import copy
import ctypes
import dis
import enum
import functools
import numbers
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.network.watch import NotCompilableError

_STEADY_PACKAGES = {"torch", "numpy", "gymnasium", "builtins", "math", "typing", "abc"}
_STEADY_PACKAGES |= {"operator", "_operator", "functools", "_functools", "itertools", "collections"}
_IMMUTABLE = (numbers.Number, str, bytes, slice, range, enum.Enum, types.NoneType, np.generic)
_REFUSED = {
    "training": "reads self.training",
    "is_grad_enabled": "asks whether gradients are on",
    "random": "draws random numbers",
    "sample": "draws random numbers",
    "print": "prints",
    "breakpoint": "has a breakpoint",
}
_MISSING = object()


class AttributeWatch:
    """For the code of `modules`, which may also read the attributes of `others`.

    Raises NotCompilableError if it reads what cannot be watched.
    """

    def __init__(self, modules: list[nn.Module], others: list[nn.Module]) -> None:
        self._names, count = {"forward"}, 0
        while count < len(self._names):  # Code that is found names more.
            count, self._seen = len(self._names), dict[Any, Any]()
            self._places: list[tuple[Any, str]] = []
            self._containers: list[tuple[str, Any, Any]] = []
            for module in modules:
                if _is_steady(type(module)):
                    self._places += [
                        (vars(module), x) for x in getattr(module, "__constants__", ())
                    ]
                else:
                    self._visit_fields(module)
            for fields in map(vars, [*modules, *others]):
                for name in sorted(self._names & fields.keys()):
                    self._watch(fields, name)
        for name in sorted(self._names & _REFUSED.keys()):
            raise NotCompilableError(f"the model's forward {_REFUSED[name]}")
        if {"weight", "view"} <= self._names:  # The kernels' layout would break it.
            raise NotCompilableError("the model's forward may take a view of a layer's weight")
        self._values = self._read()

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if not _equal(now := self._read(), self._values):
            rows = zip(self._places, now, self._values, strict=True)
            return next(name for (_, name), new, old in rows if not _equal([new], [old]))
        for name, container, old in self._containers:
            is_array = isinstance(container, np.ndarray)
            if container.tobytes() != old.tobytes() if is_array else not _equal(container, old):
                return name
        return None

    def undo(self) -> None:
        for (place, name), new, old in zip(self._places, self._read(), self._values, strict=True):
            if new is not old:
                _restore(place, name, old)
        for _, container, old in self._containers:
            if isinstance(container, np.ndarray):
                if container.flags.writeable:
                    container[...] = old
            elif not _equal(container, old):
                container.clear()
                getattr(container, "extend" if hasattr(container, "extend") else "update")(old)

    def _read(self) -> list[Any]:
        return [place.get(name, _MISSING) for place, name in self._places]

    def _visit_fields(self, owner: Any) -> None:
        """Those of an object, a class or a Python module, and those that it inherits."""
        kind = owner if isinstance(owner, type) else type(owner)
        classes = [x for x in kind.__mro__ if not _is_steady(x)]
        for name in sorted(self._names):
            if owner is not kind:
                self._watch(vars(owner), name)
            for base in classes:
                if name in vars(base):
                    self._watch(_ClassFields(base), name)

    def _watch(self, place: Any, name: str) -> None:
        if (id(place), name) not in self._seen:
            self._seen[id(place), name] = place
            self._places.append((place, name))
            self._visit(place.get(name), name)

    def _visit(self, value: Any, name: str) -> None:
        if id(value) in self._seen or isinstance(value, (*_IMMUTABLE, Tensor, types.EllipsisType)):
            return
        self._seen[id(value)] = value  # Kept alive, so that its id stays its own.
        if isinstance(value, list | dict | set | collections.deque | np.ndarray):
            self._containers.append((name, value, copy.copy(value)))
        if (parts := _parts_of(value)) is not None:
            for part in parts:
                self._visit(part, name)
        elif _is_steady(value):
            return
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif _has_hidden_state(value):
            raise NotCompilableError(f"the model's forward uses {name}, which may change unseen")
        elif hasattr(value, "__dict__"):
            self._names |= {"__call__", "__getitem__"}
            self._visit_fields(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        for code in _codes_in(function.__code__):
            texts = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
            self._names.update(code.co_names, texts)
            for step in dis.get_instructions(code):
                if step.opname.endswith("_GLOBAL"):
                    self._watch(function.__globals__, step.argval)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":
                self._watch(_Cell(cell), name)
        self._visit((function.__defaults__, function.__kwdefaults__), function.__name__)


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def get(self, name: str, default: Any = None) -> Any:
        return self.cell.cell_contents if self.cell != types.CellType() else default


class _ClassFields:
    def __init__(self, kind: type) -> None:
        self.kind, self.get = kind, vars(kind).get


def _restore(place: Any, name: str, value: Any) -> None:
    if isinstance(place, _Cell):
        place.cell.cell_contents = value
    elif isinstance(place, _ClassFields):
        setattr(place.kind, name, value)
    elif value is _MISSING:
        del place[name]
    else:
        place[name] = value


def _parts_of(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset | collections.deque | Mapping):
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget] if isinstance(value, property) else None


def _is_steady(value: Any) -> bool:
    """Whether it is a library's module, class or function, whose results do not change."""
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        home = value.__module__ or getattr(getattr(value, "__self__", None), "__module__", "")
    else:
        return isinstance(value, np.ufunc | types.MethodDescriptorType)
    return home.partition(".")[0] in _STEADY_PACKAGES and "random" not in home


def _has_hidden_state(value: Any) -> bool:
    """Such as a generator of random numbers, a counter, or a clock."""
    if isinstance(value, np.ndarray | np.dtype | torch.dtype | torch.device):
        return False
    is_opaque = isinstance(value, Iterator | random.Random | ctypes._SimpleCData)
    return is_opaque or not hasattr(value, "__dict__")


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _equal(new: Any, old: Any) -> bool:
    try:  # Containers compare by identity first, so only a swapped array reaches its own ==.
        return bool(new == old)
    except (RuntimeError, ValueError):
        return False
