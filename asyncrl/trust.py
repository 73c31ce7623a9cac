"""A stored run names code, such as its env. That runs only if this user has named it too.

Each thing that the user names gets a small file in their own data folder. So a run can be
moved, and nothing inside one can vouch for it.
"""

import hashlib
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from asyncrl.credentials import HIDDEN, hide, secrets_in

_logger = logging.getLogger(__name__)
_CODE_OR_FILE = re.compile(r"[:/\\]|\w\.[A-Za-z_]")
_ONLY_BY_SET = ("phi", "agent_class")
UNNAMED = "You have not named that on this machine, so nothing was run."
_OWN_CLUSTERS = ("off", "local", "auto")


class UntrustedError(ValueError):
    """A file wants something run, or reached, that its reader has never named.

    Attributes:
        flags: What to add to the command, to name it.
    """

    def __init__(self, wish: str, *named: tuple[str, str]) -> None:
        self.wish, self.named = wish, named
        pairs = [
            [f"--{k}", x] if k not in _ONLY_BY_SET else ["--set", f"{k}={x}"] for k, x in named
        ]
        self.flags = [word for pair in pairs for word in pair]
        keywords = ", ".join(f"{key}={name!r}" for key, name in named)
        super().__init__(
            f"{wish} {UNNAMED} If you trust it, name it: {keywords} in Python, or "
            f"{shlex.join(self.flags)} in a command."
        )


def trust_code(name: str, folder: str) -> None:
    """Note that the user has named this function or class, whose module is found from `folder`."""
    _record("code", name, folder)


def is_trusted_code(name: str, folder: str) -> bool:
    return _path("code", name, folder).exists()


def trust_env(name: str, arguments: Mapping[str, Any], folder: str | None) -> None:
    """Note that the user has named this env, whose module is found from `folder`."""
    if _may_run_code(name, arguments):
        _record("env", name, arguments, folder)


def is_trusted_env(name: str, arguments: Mapping[str, Any], folder: str | None) -> bool:
    return not _may_run_code(name, arguments) or _path("env", name, arguments, folder).exists()


def require_trusted_env(
    source: object, name: str, arguments: Mapping[str, Any], folder: str | None
) -> str | None:
    """Returns the folder to find its module from: `folder`, or else the current one."""
    for place in (folder, os.getcwd() if ":" in name else None):
        if is_trusted_env(name, arguments, place):
            return place
    place = f", from {folder!r}" if folder else ""
    deed = f"import and run {name!r}{place}" if ":" in name else f"make {name!r}"
    raise UntrustedError(f"{source} wants to {deed}{describe_arguments(arguments)}.", ("env", name))


def trust_address(setting: str, address: str | None) -> None:
    """Note that the user has named this cluster or mirror."""
    if address and address not in _OWN_CLUSTERS:
        _record(setting, address)


def require_trusted_address(source: object, setting: str, address: str | None) -> None:
    """A cluster's replies can run code here, and a mirror is sent the run."""
    if address and HIDDEN in address:
        raise ValueError(f"{source} does not record the password in {address}; give --{setting}.")
    if address and address not in _OWN_CLUSTERS and not _path(setting, address).exists():
        wish = f"{source} wants to connect to {address!r}."
        raise UntrustedError(wish, (setting, address))


def describe_arguments(arguments: Mapping[str, Any]) -> str:
    arguments = {
        key: hide(x, name=key) if secrets_in(x, key) else x for key, x in arguments.items()
    }
    pairs = (f"{key if key.isidentifier() else repr(key)}={x!r}" for key, x in arguments.items())
    return f", with {', '.join(pairs)}" if arguments else ""


def _may_run_code(name: str, arguments: Mapping[str, Any]) -> bool:
    return ":" in name or any(map(_names_code_or_file, arguments.values()))


def _names_code_or_file(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return any(map(_names_code_or_file, value))
    return isinstance(value, str) and bool(_CODE_OR_FILE.search(value))


def _record(*named: Any) -> None:
    path = _path(*named)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        _logger.warning("Cannot write %s: %s. You will have to name this again.", path, error)


def _path(*named: Any) -> Path:
    """By a digest, since arguments and addresses may hold secrets."""
    parts = [sorted(map(repr, x.items())) if isinstance(x, Mapping) else x for x in named]
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return platformdirs.user_data_path("asyncrl") / "trusted" / digest
