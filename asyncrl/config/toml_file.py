"""Reading and writing config files. docs/formats.md describes them."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from asyncrl.config.options import KEYS, TABLES, checked_value, did_you_mean
from asyncrl.config.settings import check_text
from asyncrl.typed import read_value

FORMAT = 2
RUN_FILE = "run.toml"
Config = dict[str, Any]
_LITERAL = "python"
_MOST_BYTES = 1 << 20


def read_config(path: Path) -> Config:
    fields = read_toml(path)
    try:
        return checked(fields)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Checked, with underscores in its keys. Raises ValueError, which names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Name a .toml file.") from error
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path} is over 1 MB, which no config is. Name a .toml file.")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        lines = content.decode("utf-16" if is_wide else "utf-8-sig")
        return tomllib.loads(lines.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as that.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = 'Its lines look like steps = 1e6 and env = "Pong".'
        if "\\" in lines:
            advice += " Put a path with backslashes in single quotes."
        raise ValueError(f"{path} is not TOML: {error}. {advice}") from None


def checked(fields: Mapping[str, Any]) -> Config:
    """Keeps `format` only if it is an earlier one."""
    config = with_underscores(fields)
    version = config.pop("format", FORMAT)
    if type(version) is not int or version < 1:
        raise ValueError(f"format is {version!r}; use {FORMAT}, or leave it out.")
    if version > FORMAT:
        raise ValueError(f"format is {version}, newer than {FORMAT}; upgrade asyncrl.")
    for key, value in config.items():
        if key in TABLES:
            if not isinstance(value, Mapping):
                raise ValueError(f"{key} is {value!r}; make it a table, under a line [{key}].")
            table = with_underscores(value).items()
            config[key] = {k: decoded(k, x) if version > 1 else x for k, x in table}
        elif key in KEYS:
            config[key] = checked_value(key, value)
        else:
            raise ValueError(_explain_unknown(key, value))
    for key in config.keys() & config.get("agent", {}).keys() - set(TABLES):
        raise ValueError(f"{key} is set at the top and under [agent]; keep one of them.")
    if version == 1 and config.get("mode") == "in-process":  # It recorded these, and used neither.
        config = {k: x for k, x in config.items() if k not in ("workers", "envs_per_worker")}
    if isinstance(path := config.get("agent", {}).get("demonstrations"), str):
        check_text("demonstrations", path)
    return config | ({"format": version} if version < FORMAT else {})


def _explain_unknown(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        advice = did_you_mean(key, TABLES, "Put its keys at the top, or under [agent].")
        return f"There is no table {key!r}. {advice}"
    advice = did_you_mean(key, [*KEYS, *TABLES], "See asyncrl train --help.")
    return f"There is no setting {key!r}. {advice} The agent's other settings go under [agent]."


def merged(below: Config, above: Config) -> Config:
    tables = {name: {**below.get(name, {}), **above.get(name, {})} for name in TABLES}
    for name in above.keys() - above.get("agent", {}).keys():  # A flag beats the agent's table.
        if name not in TABLES:
            tables["agent"].pop(name, None)
    hidden = [x for x in below.get("hidden_env_args", ()) if x not in above.get("env_args", {})]
    return below | above | tables | {"hidden_env_args": hidden}


def encode_config(config: Config) -> bytes:
    return tomli_w.dumps({"format": FORMAT, **storable(config)}).encode()


def storable(config: Config) -> Config:
    """For TOML or JSON. What they would lose, such as None or a tuple, is a Python literal."""
    fields = {key: value for key, value in config.items() if value not in (None, {})}
    tables = fields.keys() & set(TABLES)
    return fields | {key: {k: encoded(x) for k, x in fields[key].items()} for key in tables}


def encoded(value: Any) -> Any:
    return value if _survives(value) else {_LITERAL: repr(value)}


def _survives(value: Any) -> bool:
    if isinstance(value, dict):
        is_table = all(isinstance(key, str) for key in value) and value.keys() != {_LITERAL}
        return is_table and all(map(_survives, value.values()))
    if isinstance(value, list):
        return all(map(_survives, value))
    return value is not None and not isinstance(value, tuple)


def decoded(name: str, value: Any) -> Any:
    if not (isinstance(value, dict) and value.keys() == {_LITERAL}):
        return value
    if (literal := read_value(words := check_text(name, value[_LITERAL]))) == words:
        raise ValueError(f"{name} is {value!r}; give a Python literal, such as None or (1, 2).")
    return literal


def with_underscores(fields: Mapping[str, Any]) -> Config:
    spellings: dict[str, str] = {}
    for key in fields:
        if (first := spellings.setdefault(key.replace("-", "_"), key)) != key:
            raise ValueError(f"{first} and {key} are one setting; keep one of them.")
    return {name: fields[key] for name, key in spellings.items()}
