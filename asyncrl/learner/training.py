"""From a run's settings to a call of the trainer."""

import contextlib
import math
import os
from typing import Any

from asyncrl import experiments
from asyncrl.callbacks import Budget, Callback, EarlyStopping
from asyncrl.checks import MAX_WORKERS
from asyncrl.config.options import RUNNING, SPELLINGS
from asyncrl.config.run import FOR_WORKERS
from asyncrl.config.toml_file import Config
from asyncrl.learner.envs import EnvMaker
from asyncrl.utils import available_cores

OFF = "off"  # As the address of Ray.
_MOST_ACTORS = 4  # One learner seldom keeps up with more.
_USUAL = {"seed": 0, "steps": 200_000, "eval_episodes": 20, "mode": "async"}
_FOR_ATARI = {"steps": 10_000_000, "eval_episodes": 5}
_IN_PROCESS = {"workers": 1, "envs_per_worker": 1, "max_restarts": 0}
_LENGTHS = {"eval_episodes", "eval_steps"}  # Of an evaluation.
_ENVS, _ATARI_ENVS = 16, 8  # Without replay, an agent depends on variety between its envs.
_BATCH = 8


def moved(config: Config, changes: Config) -> Config:
    """With the changes, and without the counts of workers and envs that suited the old ones."""
    stale = set()
    if changes.get("ray", old := config.get("ray", OFF)) != old:
        stale = {"workers", "envs_per_worker"}
    elif changes.get("workers", config.get("workers")) != config.get("workers"):
        stale = {"envs_per_worker"}
    if changes.get("mode") == "in-process":
        stale = {SPELLINGS.get(name, name) for name in FOR_WORKERS} - {"ray"}
    stale |= _LENGTHS if changes.keys() & _LENGTHS else set()
    return {name: x for name, x in config.items() if name not in stale} | changes


def completed(config: Config, maker: EnvMaker, is_batched: bool) -> Config:
    """With the defaults filled in, so that a file of it repeats the run on any machine."""
    usual = _USUAL | (_FOR_ATARI if maker.is_atari else {})
    if "eval_steps" in config:
        usual = {name: value for name, value in usual.items() if name != "eval_episodes"}
    config = config | {name: config.get(name, value) for name, value in usual.items()}
    if "mirror" in config and "://" not in config["mirror"]:  # So that it holds from any folder.
        config["mirror"] = os.path.abspath(os.path.expanduser(config["mirror"]))
    if config["mode"] == "in-process":
        for name in (name for name, only in _IN_PROCESS.items() if config.get(name, only) != only):
            raise ValueError(
                f"{name} is {config[name]}, but mode in-process has one env and no workers; "
                "leave one of them out."
            )
        return config
    cores, is_dqn = min(available_cores(), MAX_WORKERS), config["algorithm"] == "dqn"
    workers = max(min(cores - 1, _MOST_ACTORS), 1) if is_dqn else cores
    if config.get("ray", OFF) == OFF:  # Or there is one for each of the cluster's CPUs.
        config.setdefault("workers", workers)
    envs = 1 if is_dqn or maker.is_vector else _ATARI_ENVS if maker.is_atari else _ENVS
    each = max(envs // config.get("workers", 2), 1)
    # The size of an update must not depend on the machine.
    config.setdefault("envs_per_worker", _BATCH if is_batched and envs == _ENVS else each)
    return config


def train(config: Config, make_env: EnvMaker, hooks: list[Any], **options: Any) -> None:
    fields = {spelling: name for name, spelling in SPELLINGS.items()}
    settings = {fields.get(k, k): config[k] for k in ["steps", *RUNNING] if k in config}
    mode = settings.pop("mode")
    # Never recorded, since a run that is extended needs a longer one.
    settings.setdefault("eval_interval", _round_tenth(config["steps"]))
    if settings.get("ray") == OFF:
        del settings["ray"]
    if "ray" in settings and mode != "async":
        raise ValueError(f"mode is {mode!r}, which is for one machine; leave it or ray out.")
    options |= {"callbacks": [*options["callbacks"], *_stoppers(config)]}
    settings = {"eval_n_steps": None, "eval_n_episodes": None, **settings}
    if mode == "in-process":
        for name in _IN_PROCESS:
            settings.pop(fields.get(name, name), None)
        with contextlib.closing(make_env()) as env, make_env(test=True) as eval_env:
            options |= {"env": env, "eval_env": eval_env, "step_hooks": hooks}
            experiments.train_agent_with_evaluation(**options, **settings)
    else:
        options |= {"make_env": make_env, "global_step_hooks": hooks, "synchronous": mode == "sync"}
        experiments.train_agent_async(**options, **settings)


def _stoppers(config: Config) -> list[Callback]:
    stoppers: list[Callback] = []
    if config.keys() & {"max_episodes", "max_seconds"}:
        stoppers.append(Budget(None, config.get("max_episodes"), config.get("max_seconds")))
    judged = {name: config[name] for name in ("metric", "min_steps") if name in config}
    if config.keys() & {"stop_at", "patience"}:
        stoppers.append(EarlyStopping(config.get("stop_at"), config.get("patience"), **judged))
    elif judged:
        raise ValueError(f"{next(iter(judged))} is for an early stop; add stop_at or patience.")
    return stoppers


def _round_tenth(steps: int) -> int:
    """1, 2 or 5 times a power of ten, for 10 to 25 evaluations."""
    unit = 10 ** int(math.log10(most := max(steps // 10, 1)))
    return max(unit * factor for factor in (1, 2, 5) if unit * factor <= most)
