"""Checks of user input, whose errors name the value and the remedy."""

import importlib
import importlib.util
import inspect
import math
import numbers
import sys
from types import ModuleType
from typing import Any

MAX_WORKERS = 512
MAX_ACTORS = 4096  # On a cluster.


def whole_number(name: str, value: object, lowest: int = 1, highest: int = 2**62) -> int:
    """Return `value` as an int. Floats such as 1e6 count."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number: float = value  # type: ignore[assignment]
        if lowest <= number <= highest and number == int(number):
            return int(number)
        unbounded = highest == 2**62 and number < highest
    else:
        unbounded = highest == 2**62
    wanted = f"of {lowest} or more" if unbounded else f"from {lowest} to {highest}"
    raise ValueError(f"{name} is {value!r}; use a whole number {wanted}.")


def real_number(name: str, value: object, lowest: float = 0, highest: float = math.inf) -> float:
    """Return `value` as a finite float."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and lowest <= number <= highest:
            return number
    wanted = f" from {lowest} to {highest}" if highest < math.inf else f" of {lowest} or more"
    raise ValueError(f"{name} is {value!r}; use a finite number{wanted * (lowest > -math.inf)}.")


def check_length(
    steps_name: str, steps: int | None, episodes_name: str, episodes: int | None
) -> tuple[int | None, int | None]:
    if (steps is None) == (episodes is None):
        raise ValueError(
            f"{steps_name} is {steps} and {episodes_name} is {episodes}; set exactly one to None."
        )
    if steps is None:
        return None, whole_number(episodes_name, episodes)
    return whole_number(steps_name, steps), None


def nearest_count(value: float) -> int:
    """A count that a hook may have set to a fraction, such as a schedule's."""
    return max(round(value), 1)


def one_of(name: str, value: object, *choices: str) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise ValueError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        direct = f"pip install {packages}, or " if (packages := _packages_of(extra)) else ""
        raise ImportError(
            f'{module} is missing; run {direct}pip install ".[{extra}]" in the asyncrl checkout.'
        ) from error


def require_extra(module: str, extra: str) -> None:
    """The same check, without the import."""
    if sys.modules.get(module, ...) is None or not importlib.util.find_spec(module):
        import_extra(module, extra)


def _packages_of(extra: str) -> str:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        lines = [line.partition(";") for line in metadata.requires("asyncrl") or ()]
    except metadata.PackageNotFoundError:
        return ""
    return " ".join(f'"{name.strip()}"' for name, _, when in lines if f'== "{extra}"' in when)


def require_env_maker(make_env: Any) -> None:
    require_function("make_env", make_env, "index", "test")


def require_step_hook(hook: Any) -> None:
    require_function("A step hook", hook, "env", "agent", "step")


def require_function(name: str, function: Any, *arguments: str) -> Any:
    """Return `function`, if it can be called with as many arguments as are named."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        wanted = ", ".join(arguments)
        raise TypeError(f"{name} is {function!r}; pass a function of ({wanted}).") from None
    except ValueError:  # Native code may have no signature.
        pass
    return function
