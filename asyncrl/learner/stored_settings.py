"""A learner's settings, on their way to a file and back."""

from pathlib import Path

from asyncrl.config.toml_file import RUN_FILE, Config, is_plain, merged, read_config


def plain(whole: Config) -> Config:
    """What a file can hold. `python_only` names the rest."""
    config = {"env_args": {}, **whole}
    left_out = [name for name in ("env", "env_args") if not is_plain(config.get(name, ""))]
    left_out += ["env"] * (left_out == ["env_args"])
    objects = [k for k, x in config["agent"].items() if x is not None and not is_plain(x)]
    agent = {k: x for k, x in config["agent"].items() if is_plain(x)}
    names = sorted({*left_out, *objects, *config.pop("python_only", ())})
    kept = {k: x for k, x in config.items() if k not in left_out and x is not None}
    return kept | {"agent": agent} | ({"python_only": names} if names else {})


def with_settings(config: Config, settings: Config) -> Config:
    lacking = set(config.get("python_only", ())) - {"env", "env_args", *settings}
    return merged(config, {"agent": settings, "python_only": sorted(lacking)})


def find_run(source: Path) -> tuple[Path, Config]:
    """The run's folder, given that or one of its saves, and its settings."""
    for folder in (source, source.absolute().parent):
        if (folder / RUN_FILE).is_file():
            if "algorithm" not in (config := read_config(folder / RUN_FILE)):
                raise ValueError(f"{folder / RUN_FILE} names no algorithm; add the run's own.")
            return folder, config
    runs = sorted(source.glob(f"*/{RUN_FILE}"))
    example = f", such as {runs[-1].parent}" if runs else ""
    problem = f"{source} has no {RUN_FILE}" if source.exists() else f"There is no {source}"
    raise ValueError(f"{problem}; name a folder that asyncrl train or a Learner wrote{example}.")
