"""From a file, and the flags or keywords that go on top of it, to a plan and its folder."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl import trust
from asyncrl.config.options import KEYS, TABLES, TUNE
from asyncrl.config.toml_file import Config, read_toml
from asyncrl.credentials import hide
from asyncrl.learner.experiment import Experiment
from asyncrl.learner.new_run import is_a_runs_file, read_named_config
from asyncrl.learner.own_code import OF_THE_AGENT
from asyncrl.learner.stored_settings import gathered, plain
from asyncrl.named import name_of
from asyncrl.study.folder import folder_name
from asyncrl.study.plan import Plan, nested
from asyncrl.typed import is_plain

_NESTED = ("variants", "only")


def read_plan(file: str | os.PathLike[str] | None, flags: Mapping[str, Any], kind: str) -> Plan:
    """Its `outdir` is always the same for the same command, so that a second call goes on."""
    if file is None:
        plan = Plan.read({}, flags, "")
        plan.top, plan.flags = plan.flags, plan.top  # So that variants go on top of them.
        title = "-".join(x for names in plan.top.lists.values() for x in names)
    else:
        fields = read_toml(path := Path(file).expanduser())
        if is_a_runs_file(path, fields):
            fields = _of_a_run(path, Plan.read({}, flags, "").flags)
        plan, title = Plan.read(fields, flags, path), path.stem
    usual = Path("runs", folder_name(f"{kind}-{hide(title)}".rstrip("-")))
    plan.whole["outdir"] = Path(plan.whole.get("outdir", usual)).expanduser()
    return plan


def _of_a_run(path: Path, flags: Any) -> Config:
    """It may be a stranger's, so it is opened as `train --config` would open it."""
    config, source = read_named_config(path)
    for name in {"algorithm", "env"} - config.keys():
        raise ValueError(f"{path} names no {name}; add the run's own.")
    typed, envs = nested(flags.fixed), flags.lists.get("env", [None])
    env = config["env"] if config["env"] in envs else envs[0]
    code = {k: x for k, x in (typed | typed["agent"]).items() if k in (*OF_THE_AGENT, "hook")}
    config["env_args"] = config.get("env_args", {}) | typed["env_args"]
    config["hidden_env_args"] = sorted({*config.get("hidden_env_args", ())} - {*typed["env_args"]})
    if "mirror" not in typed:
        trust.require_trusted_address(path, "mirror", config.get("mirror"))
    trusted = gathered(plain(Experiment(config, env, source, code).config))
    left_out = ("outdir", "seed", "ray", "hidden_env_args", "format")
    return {name: value for name, value in trusted.items() if name not in left_out}


def as_in_a_file(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """In Python, the agent's settings need no table, and code need not be given by name."""
    fields: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in _NESTED and isinstance(value, Mapping):
            inner = value.items()
            fields[name] = {k: as_in_a_file(x) if isinstance(x, Mapping) else x for k, x in inner}
        elif name == "agent" and isinstance(value, Mapping):
            fields.setdefault(name, {}).update(_plain(name, value))
        elif name not in (*KEYS, *TUNE, *TABLES, *_NESTED, "vary", "space"):
            fields.setdefault("agent", {})[name] = _plain(name, value)
        elif value is not None:
            fields[name] = value if name == "seeds" else _plain(name, value)
    return fields


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [_plain(name, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if callable(value):
        attribute = getattr(value, "__qualname__", "")
        is_in_main = getattr(sys.modules["__main__"], attribute, None) is value
        value = f"__main__:{attribute}" if is_in_main else name_of(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not is_plain(value := value.tolist() if hasattr(value, "tolist") else value):
        raise ValueError(
            f"{name} is {value!r}, which a study cannot record. Give a plain value, or a function "
            "or a class that stands at the top level of its module."
        )
    return value
