"""Reading and writing config files. docs/formats.md describes them."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from asyncrl.config.options import CHECKS, TABLES, did_you_mean

FORMAT = 1
RUN_FILE = "run.toml"
Config = dict[str, Any]
_MOST_BYTES = 1 << 20


def read_config(path: Path) -> Config:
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
        fields = tomllib.loads(lines.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as that.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f'{path} is not TOML: {error}. Its lines look like steps = 1e6 and env = "Pong".'
        ) from None
    try:
        return checked(fields)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def checked(fields: Mapping[str, Any]) -> Config:
    config = _with_underscores(fields)
    version = config.pop("format", FORMAT)
    if type(version) is not int or version < 1:
        raise ValueError(f"format is {version!r}; use {FORMAT}, or leave it out.")
    if version > FORMAT:
        raise ValueError(f"format is {version}, newer than {FORMAT}; upgrade asyncrl.")
    for key, value in config.items():
        if key in TABLES:
            if not isinstance(value, Mapping):
                raise ValueError(f"{key} is {value!r}; make it a table, under a line [{key}].")
            config[key] = _with_underscores(value)
        elif key in CHECKS:
            config[key] = CHECKS[key](key, value)
        else:
            raise ValueError(_explain_unknown(key, value))
    for key in config.keys() & config.get("agent", {}).keys() - set(TABLES):
        raise ValueError(f"{key} is set at the top and under [agent]; keep one of them.")
    return config


def _explain_unknown(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        advice = did_you_mean(key, TABLES, "Put its keys at the top, or under [agent].")
        return f"There is no table {key!r}. {advice}"
    advice = did_you_mean(key, [*CHECKS, *TABLES], "See asyncrl train --help.")
    return f"There is no setting {key!r}. {advice} The agent's other settings go under [agent]."


def merged(below: Config, above: Config) -> Config:
    tables = {name: {**below.get(name, {}), **above.get(name, {})} for name in TABLES}
    for name in above.keys() - above.get("agent", {}).keys():  # A flag beats the agent's table.
        if name not in TABLES:
            tables["agent"].pop(name, None)
    return below | above | tables


def encode_config(config: Config) -> bytes:
    fields = {key: value for key, value in config.items() if value not in (None, {})}
    return tomli_w.dumps({"format": FORMAT, **fields}).encode()


def is_plain(value: Any) -> bool:
    """Whether TOML and JSON can both hold it."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return type(value) in (bool, int, float, str)


def read_value(words: str) -> Any:
    """The right side of a flag's NAME=VALUE: as TOML, or else as text."""
    if words.lower() in ("true", "false"):
        return words.lower() == "true"
    try:
        value = tomllib.loads(f"value = {words}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return words
    return value if is_plain(value) else words


def _with_underscores(fields: Mapping[str, Any]) -> Config:
    spellings: dict[str, str] = {}
    for key in fields:
        if (first := spellings.setdefault(key.replace("-", "_"), key)) != key:
            raise ValueError(f"{first} and {key} are one setting; keep one of them.")
    return {name: fields[key] for name, key in spellings.items()}
