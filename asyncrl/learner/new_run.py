"""From the settings that a user has typed, or named a file of, to a run that can begin."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.config.toml_file import RUN_FILE, Config, read_config
from asyncrl.experiments.store.run_folder import holds_run
from asyncrl.learner.experiment import Experiment, Source
from asyncrl.learner.policy_file import read_policy
from asyncrl.learner.stored_settings import gathered
from asyncrl.storage.saved_agent import find_saved_agent, read_weights


def new_experiment(
    config: Config,
    env: str | None = None,
    source: Source | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Experiment:
    """With the weights that `load` names, if it does."""
    # A `Learner` has no such default, since it cannot know which call is the last.
    if source is None and "preset" not in gathered(config)["agent"]:
        config = config | {"agent": {"anneal": True, **config.get("agent", {})}}
    if "load" not in config:
        return Experiment(config, env, source, changes)
    path = Path(config["load"]).expanduser().absolute()
    experiment = Experiment(config | {"load": str(path)}, env, source, changes)
    save = find_saved_agent(path) if path.is_dir() else None
    experiment.take_weights(read_weights(save) if save else read_policy(path).weights, path)
    return experiment


def read_named_config(path: Path) -> tuple[Config, Source | None]:
    config = read_config(path)
    if names := config.get("python_only"):
        raise ValueError(
            f"{path} lacks the run's {', '.join(names)}, which only Python can give. "
            "Use Learner.load(folder, env).learn(steps) there."
        )
    if is_a_runs_file(path, config):
        return config, Source(path)
    config.pop("format", None)
    return config, None


def is_a_runs_file(path: Path, fields: Mapping[str, Any]) -> bool:
    """A run's own file counts as that run, which may be a stranger's. Any other is the user's."""
    is_a_runs = holds_run(path.parent) or path.read_bytes().startswith(b"format = ")
    names = {name.replace("-", "_") for name in fields}
    return bool(names & {"env_path", "code_paths"}) or (path.name == RUN_FILE and is_a_runs)
