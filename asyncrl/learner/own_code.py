"""The settings that name code of the user's: a model, an encoder, a phi, an agent and hooks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from asyncrl import trust
from asyncrl.config.toml_file import Config
from asyncrl.named import find_named, folder_of, name_of

OF_THE_AGENT = ("model", "encoder", "phi", "agent_class")
_REMEDIES = {"model": "--model MODULE:NAME", "encoder": "--encoder MODULE:NAME"}
_REMEDIES |= {name: f"--set {name}=MODULE:NAME" for name in ("phi", "agent_class")}
Names = list[tuple[str, str]]  # Of a setting, and of its code.


class OwnCode:
    """Imports what the settings name, once it is sure that the user has named all of it.

    Args:
        changes: What the user has typed, on top of a `config` that came from `source`.
        with_hooks: Whether hooks are sure to be needed.

    Attributes:
        objects: The code for each of the agent's settings that has any.
        folders: Where its modules are found from.
    """

    def __init__(
        self, config: Config, changes: Mapping[str, Any], source: Path | None, with_hooks: bool
    ) -> None:
        settings, hooks = config["agent"] | changes, changes.get("hook", config.get("hook", ()))
        self._source, self._given = source, _names(changes, changes.get("hook", ()))
        self.folders: list[str] = list(config.get("code_paths", ()))
        self._require_trusted(_names(settings, hooks if with_hooks else ()))
        code = {key: settings[key] for key in OF_THE_AGENT if settings.get(key) is not None}
        self.objects = {key: self._resolved(value) for key, value in code.items()}

    def find_hooks(self, names: Iterable[str], are_given: bool) -> list[Any]:
        if not are_given:
            self._require_trusted(_names({}, names))
        return list(map(self._resolved, names))

    def _trusted_folder(self, name: str) -> str | None:
        """A file cannot say where a name is found, unless the user has named it there."""
        folders = [*self.folders, os.getcwd()]
        return next((x for x in folders if trust.is_trusted_code(name, x)), None)

    def _require_trusted(self, names: Names) -> None:
        unknown = [x for x in names if x not in self._given and not self._trusted_folder(x[1])]
        if self._source and unknown:
            code = " and ".join(repr(name) for _, name in unknown)
            place = f", from {' or '.join(map(repr, self.folders))}" if self.folders else ""
            raise trust.UntrustedError(f"{self._source} wants to run {code}{place}.", *names)

    def _resolved(self, value: Any) -> Any:
        """An object is saved by its name too, if it has one."""
        if not isinstance(name := name_of(value), str):
            return value
        if isinstance(value, str):
            folder = self._trusted_folder(name) or os.getcwd()
            value = find_named(name, folder)
        else:
            folder = folder_of(name)
        trust.trust_code(name, folder)
        self.folders += [folder] * (folder not in self.folders)
        return value


def lacking(names: Iterable[str]) -> ValueError:
    names = sorted(names)
    flags = " ".join(_REMEDIES.get(name, f"--set {name}=VALUE") for name in names)
    return ValueError(
        f"The run had its own {', '.join(names)}, which it could not save. Give that again: pass "
        f"it to Learner.load or, if it is no object that you must build, add {flags}."
    )


def _names(settings: Mapping[str, Any], hooks: Iterable[str]) -> Names:
    named = [(key, settings.get(key)) for key in OF_THE_AGENT] + [("hook", x) for x in hooks]
    return [(key, name) for key, name in named if isinstance(name, str)]
