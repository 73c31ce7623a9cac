"""Gymnasium ids, and the packages that register them."""

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from types import ModuleType
from typing import Any

import gymnasium as gym

from asyncrl.config.options import did_you_mean
from asyncrl.wrappers import atari_wrappers

_PLUGINS = "gymnasium.envs"  # Gymnasium 0.x called these entry points, and 1.x does not.
_REGISTERS = re.compile(r"register(_\w*(env|environment|all|gym|gymnasium)s?)?")


def ids_without_atari() -> list[str]:
    return [key for key, spec in gym.registry.items() if "ale_py" not in str(spec.entry_point)]


def is_among(name: str, ids: Any) -> bool:
    """An id without its version means the latest."""
    return any(name in (key, key.rpartition("-v")[0]) for key in ids)


def is_atari(name: str) -> bool:
    """Raises ValueError if it names no env at all. Imports nothing."""
    if is_among(name, ids := ids_without_atari()):
        return False
    try:
        return bool(atari_wrappers.game_name(name))
    except ValueError:
        raise ValueError(f"There is no env {name!r}. {_advice(name, ids)}") from None


def register_from(module: ModuleType, name: str) -> bool:
    """Whether `name` is an id, once the module's registering functions have been called."""
    functions = _registering_functions(module)
    while not is_among(name, gym.registry):
        if (register := next(functions, None)) is None:
            return False
        register()
    return True


def is_registering(function: Any) -> bool:
    """Whether it is named as such functions are, and needs no arguments."""
    if not inspect.isfunction(function) or not _REGISTERS.fullmatch(function.__name__):
        return False
    with contextlib.suppress(TypeError):
        inspect.signature(function).bind()
        return True
    return False


def _registering_functions(module: ModuleType) -> Iterator[Callable[[], Any]]:
    package = module.__name__.partition(".")[0]
    for plugin in metadata.entry_points(group=_PLUGINS):
        if plugin.module.partition(".")[0] == package and callable(function := plugin.load()):
            yield function
            return
    yield from filter(is_registering, list(vars(module).values()))


def _advice(name: str, ids: list[str]) -> str:
    module = name.removesuffix(".py").partition(".")[0]
    if os.path.isfile(f"{module}.py"):
        return f"For a class or a function in {module}.py, write {module}:NAME."
    prefix = re.split(r"[/-]", name)[0].lower()
    packages = {x.lower(): x for x in metadata.packages_distributions()}
    near = [packages[x] for x in (prefix, f"{prefix}_env", f"gym_{prefix}") if x in packages]
    if near:
        return f"If {near[0]} registers it, write {near[0]}:{name}, as package:Id."
    games = {spec.name for spec in gym.registry.values() if spec.namespace == "ALE"}
    return (
        f"{did_you_mean(name, [*sorted(ids), *games], 'Try CartPole-v1 or Pong.')} Name an id that "
        f"another package registers as package:Id, here package:{name}, and your own env as "
        "module:factory."
    )
