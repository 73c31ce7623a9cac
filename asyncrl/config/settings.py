"""Declare a setting once, as a field of a dataclass: its type, default, help and range."""

import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from asyncrl.checks import one_of, real_number, whole_number
from asyncrl.typed import convert, read_value

_Function = TypeVar("_Function", bound=Callable[..., Any])
ANY = -math.inf  # As the lowest of a float.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What flags, config files and keywords all need to know of a setting.

    Attributes:
        lowest, highest: For a number, or each of a list. An int starts at 1, and a float at 0.
        metavar: What --help calls the value.
        shown: What --help calls the default, where the value does not say it.
        flag: "--" for an option, "" for a positional argument, and None for Python only.
        words: Text that stands for a number, such as "auto".
        is_repeated: A list's flag takes one value, and may be given again.
        kind: The field's type, without any `| None`.
    """

    help: str
    lowest: float | None = None
    highest: float | None = None
    metavar: str | tuple[str, ...] | None = None
    shown: str | None = None
    flag: str | None = "--"
    words: Mapping[str, float] = dataclasses.field(default_factory=dict)
    is_repeated: bool = False
    kind: Any = str
    default: Any = None
    is_optional: bool = False

    def check(self, name: str, value: Any) -> Any:
        """`value` as the declared type. Text such as "1e6" is read first. Raises ValueError."""
        origin, parts = typing.get_origin(self.kind), typing.get_args(self.kind)
        if origin not in (Sequence, tuple):
            return self._check_one(name, value, self.kind)
        items = read_value(value) if isinstance(value, str) else value
        items = items.tolist() if hasattr(items, "tolist") else items
        if isinstance(items, str) or not isinstance(items, Sequence):
            raise ValueError(f"{name} is {value!r}; give a list, such as [{items!r}].")
        if origin is tuple and len(items) != len(parts):
            raise ValueError(f"{name} is {value!r}; give a list of {len(parts)}.")
        return [self._check_one(f"Each of {name}", item, parts[0]) for item in items]

    def describe(self) -> str:
        default = self.shown
        if default is None and type(self.default) in (int, float, str):
            default = f"{self.default:,}" if type(self.default) is int else str(self.default)
        return f"{self.help} (default: {default})" if default else self.help

    def _check_one(self, name: str, value: Any, kind: Any) -> Any:
        if kind in (int, float):
            number = self.words.get(value, read_value(value)) if isinstance(value, str) else value
            check: Any = whole_number if kind is int else real_number
            bounds = {"lowest": self.lowest, "highest": self.highest}
            return check(name, number, **{k: x for k, x in bounds.items() if x is not None})
        usual = value.lower().replace("_", "-") if isinstance(value, str) else value
        if typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            return one_of(name, usual if usual in choices else value, *choices)
        return check_text(name, value) if kind is str else convert(name, value, kind)


def setting(default: Any, help: str, *bounds: float, **details: Any) -> Any:
    """A field for a subclass of `ScriptFlags`. Its annotation gives its type.

    Args:
        help: What --help says of it.
        bounds: The lowest and the highest number. Without them, ints start at 1 and floats at 0.
        details: Attributes of `Setting`, such as `metavar`, `shown` for what --help calls the
            default, and `flag=None` for no flag.
    """
    declaration = Setting(help, *bounds, **details)  # type: ignore[arg-type]
    return dataclasses.field(default=default, metadata={Setting: declaration})


def declared(cls: type) -> dict[str, Setting]:
    """A dataclass's settings. A subclass may give one a new default, and keep the rest."""
    found: dict[str, Setting] = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for field in dataclasses.fields(base):
            if declaration := field.metadata.get(Setting):
                is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
                kind = typing.get_args(field.type)[0] if is_union else field.type
                found[field.name] = dataclasses.replace(
                    declaration, kind=kind, default=field.default, is_optional=is_union
                )
            elif field.name in found:
                inherited = found[field.name]
                found[field.name] = dataclasses.replace(
                    inherited, default=field.default, shown=None
                )
    return found


def documents(settings: Mapping[str, Setting], *left_out: str) -> Callable[[_Function], _Function]:
    """A decorator that lists a function's keywords at the end of its docstring, for `help`."""

    def document(function: _Function) -> _Function:
        lines = [f"    {k}: {x.describe()}." for k, x in settings.items() if k not in left_out]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])
        return function

    return document


def check_text(name: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} is {value!r}; give some text, in quotes.")
    if re.search(r"[\0-\x1f\x7f-\x9f]", value):
        raise ValueError(
            f"{name} is {value!r}, with a control character. In double quotes, backslashes make "
            "those: use single quotes, or forward slashes."
        )
    return value
