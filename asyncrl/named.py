"""Code that a user names as "module:attribute", or as "path/to/file.py:attribute"."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl import trust
from asyncrl.checks import require_step_hook
from asyncrl.config.options import did_you_mean


def module_of(name: str, folder: str) -> tuple[str, str]:
    """The module's name, and the folder to look in."""
    source = name.rpartition(":")[0]
    if source.endswith(".py") or os.sep in source:
        path = Path(folder, os.path.expanduser(source))
        return path.name.removesuffix(".py"), str(path.parent)
    return source, folder


def import_module_of(name: str, folder: str) -> ModuleType:
    """From `folder`, the current folder or Python's path."""
    source, folder = module_of(name, folder)
    if not all(part.isidentifier() or "-" in part for part in source.split(".")):
        raise ValueError(f"{name!r} names no module; write it as in my_file:make.")
    for place in (os.getcwd(), folder):
        if place not in sys.path:
            sys.path.insert(0, place)
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"There is no {source}.py in {folder}, and no such module is installed. "
            "Run this in the folder that holds it."
        ) from None


def find_named(name: str, folder: str | None = None) -> Any:
    """The function or the class."""
    module, attribute = import_module_of(name, folder or os.getcwd()), name.rpartition(":")[2]
    if not callable(found := getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        advice = did_you_mean(attribute, known, "Name one that it has.")
        place = getattr(module, "__file__", module.__name__)
        raise ValueError(f"{place} has no function or class {attribute!r}. {advice}")
    return found


def find_hooks(names: Sequence[str] | None, source: object = None) -> list[Any]:
    """A script's step hooks. With a `source`, it is that run which names them, and not the user."""
    here, hooks = os.getcwd(), []
    if new := [x for x in names or () if source and not trust.is_trusted_code(x, here)]:
        wish = f"{source} wants to import and run {' and '.join(map(repr, new))}."
        raise trust.UntrustedError(wish, *(("hook", name) for name in names or ()))
    for name in names or ():
        require_step_hook(hook := find_named(name))
        trust.trust_code(name, here)
        hooks.append(hook)
    return hooks


def name_of(code: Any) -> Any:
    """Its name, if another program could find it by that. Or else itself."""
    module, attribute = (getattr(code, x, None) or "" for x in ("__module__", "__qualname__"))
    is_found = module != "__main__" and getattr(sys.modules.get(module), attribute, ...) is code
    return f"{module}:{attribute}" if is_found else code


def folder_of(name: str) -> str:
    """The folder from which the module of a `name_of` was imported."""
    module = sys.modules[name.rpartition(":")[0]]
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    return str(Path(module.__file__).parents[depth]) if module.__file__ else os.getcwd()
