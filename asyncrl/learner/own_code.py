"""The settings that name code of the user's: a model, an encoder, a phi, an agent and hooks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from asyncrl import trust
from asyncrl.config.options import AGENT
from asyncrl.config.toml_file import Config
from asyncrl.named import find_named, folder_of, name_of

OF_THE_AGENT = ("model", "encoder", "phi", "agent_class")
Names = list[tuple[str, str]]  # Of a setting, and of its code.


class OwnCode:
    """Imports what the settings name, once it is sure that the user has named all of it.

    Args:
        changes: What the user has typed, on top of a `config` that came from `source`.
        with_hooks: Whether hooks are sure to be needed.

    Attributes:
        objects: The code for each of the agent's settings that has any.
        folder: Where modules are found from.
    """

    def __init__(
        self, config: Config, changes: Mapping[str, Any], source: Path | None, with_hooks: bool
    ) -> None:
        settings, hooks = config["agent"] | changes, changes.get("hook", config.get("hook", ()))
        self._source, self._given = source, _names(changes, changes.get("hook", ()))
        self.folder, stored = os.getcwd(), config.get("code_path")
        used = _names(settings, hooks if with_hooks else ())
        in_the_file = [x for x in _names(config["agent"], config.get("hook", ())) if x in used]
        is_trusted = [trust.is_trusted_code(name, stored) for _, name in in_the_file if stored]
        if stored and is_trusted and all(is_trusted):
            self.folder = stored
        self._require_trusted(in_the_file, stored)
        code = {key: settings[key] for key in OF_THE_AGENT if settings.get(key) is not None}
        for name in map(name_of, code.values() if not used else ()):
            if isinstance(name, str):  # An object is saved by its name, if it has one.
                self.folder = folder_of(name)
        self.objects = {key: self._resolved(value) for key, value in code.items()}
        self._stored = stored

    def find_hooks(self, names: Iterable[str], are_given: bool) -> list[Any]:
        hooks = _names({}, names)
        if hooks and self._stored and all(trust.is_trusted_code(x, self._stored) for _, x in hooks):
            self.folder = self._stored
        if not are_given:
            self._require_trusted(hooks, self._stored)
        return [self._resolved(name) for _, name in hooks]

    def _require_trusted(self, names: Names, stored: str | None) -> None:
        unknown = [x for x in names if not trust.is_trusted_code(x[1], self.folder)]
        if self._source and set(unknown) - set(self._given):
            place = f", from {stored!r}" if stored else ""
            code = " and ".join(repr(name) for _, name in unknown)
            raise trust.UntrustedError(f"{self._source} wants to run {code}{place}.", *names)

    def _resolved(self, value: Any) -> Any:
        code = find_named(value, self.folder) if isinstance(value, str) else value
        if isinstance(name := name_of(value), str):
            trust.trust_code(name, self.folder)
        return code


def lacking(names: Iterable[str]) -> ValueError:
    names = sorted(names)
    flags = (f"--{x} MODULE:NAME" if x in AGENT else f"--set {x}=..." for x in names)
    return ValueError(
        f"The run had its own {', '.join(names)}, which it could not save by name. Give that "
        f"again: pass it to Learner.load, or add {' '.join(flags)}."
    )


def _names(settings: Mapping[str, Any], hooks: Iterable[str]) -> Names:
    named = [(key, settings.get(key)) for key in OF_THE_AGENT] + [("hook", x) for x in hooks]
    return [(key, name) for key, name in named if isinstance(name, str)]
