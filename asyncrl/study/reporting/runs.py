"""Finding the runs under some folders, and what state each is in."""

import contextlib
import dataclasses
import logging
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asyncrl.config.options import RUNNING
from asyncrl.config.toml_file import RUN_FILE, read_config
from asyncrl.credentials import hide
from asyncrl.experiments.store.checkpoints import SCORES
from asyncrl.learner.envs import OF_A_VECTOR
from asyncrl.learner.saved_runs import config_of_save
from asyncrl.learner.stored_settings import gathered
from asyncrl.storage.folders import PathLike
from asyncrl.storage.saved_agent import MANIFEST, read_manifest
from asyncrl.study.folder import STUDY_FILE, PlannedRun, planned_runs
from asyncrl.study.reporting.logs import read_curve
from asyncrl.study.reporting.scoring import is_finished, last_save, seed_of

FINISHED, UNFINISHED, FAILED, REPEATED = "finished", "unfinished", "failed", "repeated"
STATES = FINISHED, UNFINISHED, FAILED, REPEATED
_CHANGE_LEARNING = {"mode", "workers", "envs_per_worker", "ray"}
_STOPS = {"max_seconds", "max_episodes", "max_updates", "stop_at", "patience", "successful_score"}
_BESIDE_THE_POINT = {"seed", "outdir", "env_path", "code_paths", "hidden_env_args", "python_only"}
_BESIDE_THE_POINT |= RUNNING.keys() - _CHANGE_LEARNING - _STOPS
_PARTS_OF_A_RUN = {"members", "replay"}
_TRIALS, RECHECK = "trials", "recheck"  # The parts of a search.
Settings = dict[str, str]


@dataclasses.dataclass
class Run:
    """A run's folder, which need not exist if a study has only planned it.

    Attributes:
        stated: The settings that its config has. The env's arguments begin with "env.".
        settings: Those, and the defaults that it trained with. Empty if it has no save.
        plan: What a study has planned for it.
        problem: Why it has no score.
        credentials: The env's arguments that it did not store.
    """

    folder: Path
    state: str = UNFINISHED
    seed: int | None = None
    steps: int = 0
    stated: Settings = dataclasses.field(default_factory=dict)
    settings: Settings = dataclasses.field(default_factory=dict)
    plan: PlannedRun | None = None
    score: float = math.nan
    problem: str = ""
    credentials: list[str] = dataclasses.field(default_factory=list)


def find_runs(paths: Iterable[PathLike]) -> list[Run]:
    """At any depth, each once. Runs no code of theirs."""
    runs: dict[Path, Run] = {}
    for path in (Path(x).expanduser() for x in paths):
        if not (found := list(_walk(path, set()))):
            problem = f"{path} holds no run" if path.exists() else f"There is no {path}"
            raise ValueError(f"{problem}; name a folder that has {SCORES}, or one above such.")
        for run in found:
            if run.plan or run.folder.resolve() not in runs:
                runs[run.folder.resolve()] = run
    for run in runs.values():
        try:
            with quietly():
                _read(run)
        except (ValueError, OSError, LookupError, TypeError, AttributeError) as error:
            run.state, run.problem = FAILED, f"It cannot be read: {error}"
    return list(runs.values())


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What loading says of one run would come for each of them."""
    logger = logging.getLogger("asyncrl")
    with contextlib.ExitStack() as restore:
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def name_of_setting(key: str) -> str:
    """How many envs train at once is a matter of the variant, since one is scored."""
    name = key.removeprefix("env_args.")
    return key if name == key or name in OF_A_VECTOR else f"env.{name}"


def _walk(folder: Path, seen: set[Path]) -> Iterator[Run]:
    if not os.path.isdir(folder) or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        names = sorted(os.listdir(folder))
        for x in planned_runs(folder):
            state = UNFINISHED if x.error is None else FAILED
            yield Run(x.folder, state, x.seed, plan=x, problem=x.error or "")
    except PermissionError as error:
        yield Run(folder, FAILED, problem=f"It cannot be read: {error.strerror}.")
        return
    if SCORES in names and MANIFEST not in names:
        yield Run(folder)
        names = [name for name in names if name not in _PARTS_OF_A_RUN]
    if (folder / RECHECK / STUDY_FILE).exists() and _is_a_search(folder):
        names.remove(_TRIALS)  # The finalists were picked by their luck there.
    for name in names:
        if not name.startswith("."):
            yield from _walk(folder / name, seen)


def _is_a_search(folder: Path) -> bool:
    return any((folder / _TRIALS).glob("*/trial.json"))


def _part_of_a_search(run: Run) -> Settings:
    """Runs that chose a winner must not be pooled with those that measure it."""
    for part in run.folder.resolve().parents[1:3]:
        if part.name == (RECHECK if run.plan else _TRIALS) and _is_a_search(part.parent):
            return {"tune": part.name}
    return {}


def _read(run: Run) -> None:
    folder, save = run.folder, last_save(run.folder)
    manifest = read_manifest(save) if save else {}
    config = dict(run.plan.config) if run.plan else {}
    if (folder / RUN_FILE).exists():
        config = read_config(folder / RUN_FILE)
    elif save and "multiagent" not in manifest:
        config = config_of_save(save)
    elif save:
        config = {"algorithm": manifest["agent"], "steps": manifest["run"]["settings"]["steps"]}
    run.seed = seed_of(config, save) if config else run.seed
    run.steps = int(manifest.get("step") or 0)
    logged = read_curve(folder, "steps", "elapsed")
    is_extended = logged is not None and run.steps < logged.x[-1] <= config.get("steps", 0)
    if save and is_finished(folder) and (save.name == "successful" or not is_extended):
        run.state = FINISHED
        if not config.keys() & _STOPS:  # Under a rule for stopping, seeds differ in length.
            config["steps"] = run.steps
    elif run.state != FAILED:
        run.problem = f"It has not ended; its last save is of step {run.steps:,}."
        run.problem = run.problem if save else "It has saved nothing yet."

    config = gathered(config)
    if not run.plan and ("env" not in config or config.get("python_only")):
        config["folder"] = folder.absolute().parent  # Only that tells a program's objects apart.
    arguments = {name_of_setting(f"env_args.{k}"): x for k, x in config.pop("env_args", {}).items()}
    run.credentials = list(config.get("hidden_env_args", ()))
    run.stated = _as_text(config.pop("agent") | config | arguments) | _part_of_a_search(run)
    if save:
        run.settings = _as_text(_hyperparameters(manifest)) | run.stated
    if save and "env" not in config:  # Other spaces show that it is another env.
        run.settings["env.spaces"] = f"{zlib.crc32(str(manifest['spaces']).encode()):08x}"


def _hyperparameters(manifest: dict[str, Any]) -> dict[str, Any]:
    """As they were before any hook ran."""
    run = manifest["run"]
    steady = {k: x for k, x in manifest["settings"].items() if k not in run["set_by_hooks"]}
    given = {k.removeprefix("optimizer/0/"): x for k, x in run.get("given", {}).items()}
    return manifest.get("recipe", {}) | steady | given


def _as_text(settings: dict[str, Any]) -> Settings:
    """So that 1 equals 1.0, and a tuple its list."""

    def show(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(show, value))}]"
        if isinstance(value, dict):
            return f"{{{','.join(sorted(f'{k}={show(x)}' for k, x in value.items()))}}}"
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)

    return {k: show(x) for k, x in hide(settings).items() if k not in _BESIDE_THE_POINT}
