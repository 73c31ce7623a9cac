"""Settings, converted to the types that they are declared with, or refused."""

import ast
import contextlib
import functools
import inspect
import math
import tomllib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

_Declared = TypeVar("_Declared", bound=Callable[..., Any])
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_WANTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_WANTED[types.NoneType] = "None"
_LISTS = (Sequence, list, tuple)


def typed(declared: _Declared) -> _Declared:
    """Convert each plain argument of a function or a class, so that "no" is never true."""
    if isinstance(declared, type):
        declared.__init__ = typed(declared.__init__)  # type: ignore[misc]
        return declared
    kinds = kinds_of(declared)

    @functools.wraps(declared)
    def converting(*args: Any, **kwargs: Any) -> Any:
        by_place = zip(kinds.items(), args, strict=False)
        return declared(
            *(convert(name, value, kind) for (name, kind), value in by_place),
            *args[len(kinds) :],
            **converted(kwargs, kinds),
        )

    return typing.cast(_Declared, converting)


def kinds_of(*declared: Callable[..., Any]) -> dict[str, Any]:
    """The types of their arguments. Of two with one name, the last holds."""
    parameters = [x for each in declared for x in inspect.signature(each).parameters.values()]
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return {x.name: _kind_of(x) for x in parameters if x.kind not in starred}


def _kind_of(parameter: inspect.Parameter) -> Any:
    is_untyped = parameter.annotation is parameter.empty or isinstance(parameter.annotation, str)
    return bool if is_untyped and type(parameter.default) is bool else parameter.annotation


def converted(settings: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: convert(name, value, kinds.get(name)) for name, value in settings.items()}


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, if that is made of switches, numbers and text. Or else as it is."""
    leaves = set(_leaves(kind))
    is_number = type(value) is int and kind is float
    if type(value) is kind or is_number or not leaves <= _WANTED.keys():
        return value
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, str) and str not in leaves:
        plain = read_value(plain)
    if _fits(plain, kind):
        return _validator(kind)(plain)
    if isinstance(plain, int | float) and _fits([plain], kind):
        raise ValueError(f"{name} is {value!r}; give a list, such as [{plain}].")
    raise ValueError(f"{name} is {value!r}; use {_describe(kind)}.")


def read_value(words: str) -> Any:
    """What a user typed, as the TOML or the Python literal that it is, or else as text."""
    with contextlib.suppress(ValueError, RecursionError):
        if is_plain(value := tomllib.loads(f"value = {words}")["value"]):  # A date stays text.
            return value
    try:
        return _literal(ast.parse(words.strip(), mode="eval").body)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return words


def is_plain(value: Any) -> bool:
    """Whether it is made of switches, numbers, text and None, so that a file can hold it."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if type(value) in (list, tuple) else type(value) in _WANTED


def _literal(node: ast.expr) -> Any:
    """true, false and inf count too, in any case."""
    if isinstance(node, ast.Name | ast.UnaryOp) and (word := ast.unparse(node).lower()) in _WORDS:
        return _WORDS[word]
    match node:
        case ast.List(items):
            return list(map(_literal, items))
        case ast.Tuple(items):
            return tuple(map(_literal, items))
        case ast.Dict(keys, values) if all(keys):
            return {_literal(k): _literal(x) for k, x in zip(keys, values, strict=True) if k}
    if not is_plain(value := ast.literal_eval(node)):
        raise ValueError("no setting is of this type")
    return value


def _fits(value: Any, kind: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    try:
        _validator(kind)(value)
    except ValueError:
        return False
    return bool in _leaves(kind) or bool not in map(type, items)  # True is no number.


@functools.cache
def _validator(kind: Any) -> Callable[[Any], Any]:
    import pydantic  # Slow to import, and --help needs none of it.

    return pydantic.TypeAdapter(kind).validate_python


def _leaves(kind: Any) -> Iterator[Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        yield from map(type, parts)
    elif origin in (typing.Union, types.UnionType, *_LISTS):
        yield from (leaf for part in parts if part is not ... for leaf in _leaves(part))
    else:
        yield origin or kind


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in _LISTS:
        count = f" of {len(parts)}" * (origin is tuple and ... not in parts)
        return f"a list{count} in brackets, each {_describe(parts[0])}"
    if origin is None:
        return _WANTED[kind]
    return " or ".join(map(repr if origin is Literal else _describe, parts))
