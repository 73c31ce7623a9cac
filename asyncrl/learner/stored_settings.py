"""A learner's settings, on their way to a file and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.config.options import AGENT, DQN
from asyncrl.config.toml_file import RUN_FILE, Config, merged, read_config
from asyncrl.credentials import hide, secrets_in
from asyncrl.experiments.store.checkpoints import SCORES
from asyncrl.learner.own_code import OF_THE_AGENT
from asyncrl.learner.saved_runs import config_of_save
from asyncrl.named import name_of
from asyncrl.storage.saved_agent import MANIFEST, numbered_saves
from asyncrl.typed import is_plain


def plain(whole: Config) -> Config:
    """What a file can hold. `python_only` and `hidden_env_args` name the rest."""
    config = {"env_args": {}, **whole}
    left_out = [name for name in ("env", "env_args") if not is_plain(config.get(name, ""))]
    left_out += ["env"] * (left_out == ["env_args"])
    named = {k: name_of(x) if k in OF_THE_AGENT else x for k, x in config["agent"].items()}
    objects = [k for k, x in named.items() if not is_plain(x) or secrets_in(x, k)]
    settings = {k: x for k, x in named.items() if k not in objects}
    agent = {k: list(x) if isinstance(x, tuple) else x for k, x in settings.items()}
    names = sorted({*left_out, *objects, *config.pop("python_only", ())})
    kept = {k: x for k, x in config.items() if k not in left_out and x is not None}
    if secret := [k for k, x in kept.get("env_args", {}).items() if secrets_in(x, k)]:
        kept["env_args"] = kept["env_args"] | hide({k: kept["env_args"][k] for k in secret})
    if hidden := sorted({*secret, *kept.pop("hidden_env_args", ())}):
        kept["hidden_env_args"] = hidden
    kept |= {"mirror": hide(kept["mirror"])} if "mirror" in kept else {}
    return kept | {"agent": agent} | ({"python_only": names} if names else {})


def with_credentials(config: Config, env_args: Mapping[str, Any]) -> Config:
    """With those of the env's arguments that a file does not record."""
    for name in env_args.keys() - set(config.get("hidden_env_args", ())):
        if not secrets_in(config.get("env_args", {}).get(name), name):
            raise ValueError(
                f"{name} is no credential of this run's env, and a run keeps its other arguments. "
                "To change one, train a new run with --load RUN."
            )
    return merged(config, {"env_args": env_args})


def gathered(config: Config) -> Config:
    """With the agent's settings all in its table, those that have flags of their own too."""
    flagged = {name: config[name] for name in (*AGENT, *DQN) if name in config}
    rest = {name: value for name, value in config.items() if name not in flagged}
    return rest | {"agent": flagged | config.get("agent", {})}


def find_run(source: Path) -> tuple[Path, Config]:
    """The run's folder, given that or one of its saves, and its settings."""
    for folder in (source, source.absolute().parent):
        if (folder / RUN_FILE).is_file():
            if "algorithm" not in (config := read_config(folder / RUN_FILE)):
                raise ValueError(f"{folder / RUN_FILE} names no algorithm; add the run's own.")
            return folder, config
    if (source / MANIFEST).is_file():
        parent = source.absolute().parent
        return parent if (parent / SCORES).is_file() else source, config_of_save(source)
    saves = [path for _, path in numbered_saves(source)] + [source / "successful", source / "best"]
    for save in saves:
        if (save / MANIFEST).is_file():
            return source, config_of_save(save)
    runs = sorted(source.glob("*/scores.txt"))
    example = f", such as {runs[-1].parent}" if runs else ""
    problem = f"{source} has no save" if source.exists() else f"There is no {source}"
    raise ValueError(f"{problem}; name the folder of a run that has saved{example}.")
