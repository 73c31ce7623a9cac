"""Train every combination of a plan, on every seed."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asyncrl.config.options import STUDY
from asyncrl.config.toml_file import Config
from asyncrl.credentials import hide, secrets_in
from asyncrl.errors import explain
from asyncrl.learner.learner import showing_progress
from asyncrl.study import one_run
from asyncrl.study.asked import as_in_a_file, read_plan
from asyncrl.study.folder import Ledger, locked
from asyncrl.study.one_run import Ended, Task
from asyncrl.study.plan import Combination, Plan, nested
from asyncrl.study.runner import running

_logger = logging.getLogger(__name__)
SEEDS = range(5)
_CHECKED_AT_ONCE = 50


class Result(NamedTuple):
    """One run of a study.

    Attributes:
        variant: Its algorithm or its variant's name, and the values that were varied.
        score: The mean of new games of its last weights. None if it did not finish.
        error: Why it failed, if it did.
    """

    folder: Path
    env: str
    variant: str
    seed: int
    score: float | None
    error: str | None = None


def run_study(
    algorithm: Any = None,
    env: Any = None,
    *,
    seeds: int | Sequence[int] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[Result]:
    """Train each combination of algorithms, envs and values on each seed, as `asyncrl study` does.

    A second call with the same `outdir` trains only what is missing. A run that fails raises
    nothing: its result has the error.

    Args:
        algorithm, env: One, or a list. Each is a name, or a class or a function of a module.
        seeds: How many, or which. The default is 5.
        vary: For each setting, the values to try.
        variants: For each name, settings that go together.
        config: A study file, on top of which the keywords go.
        settings: `outdir`, `cores`, `ray`, `only`, `env_args`, and any of the run or the agent.
    """
    given = {"algorithm": algorithm, "env": env, "seeds": seeds, "vary": vary, "variants": variants}
    for axis in ("algorithm", "env"):
        given[axis] = [given[axis]] if callable(given[axis]) else given[axis]
    with showing_progress():
        plan = read_plan(config, as_in_a_file(given | settings), "study")
        return train_all(plan, "call run_study again")


def train_all(plan: Plan, hint: str) -> list[Result]:
    """`hint` says how to go on after a signal."""
    whole = plan.whole
    for name in whole.keys() - STUDY.keys():
        raise ValueError(f"{name} is for asyncrl tune. In a study, list values under [vary].")
    seeds, outdir = whole.get("seeds", SEEDS), whole["outdir"].absolute()
    combinations = plan.combinations(len(seeds))
    results: dict[Path, Result] = {}
    with tidily_locked(outdir):
        if len(combinations) > _CHECKED_AT_ONCE:
            _logger.info("Checking %s combinations.", f"{len(combinations):,}")
        ledger, tasks = Ledger(outdir), []
        folders = [ledger.add(combination, seeds) for combination in combinations]
        for combination, own in zip(combinations, folders, strict=True):
            names = hide(combination.settings["env"]), combination.label
            for seed, folder in zip(seeds, own, strict=True):
                results[folder] = Result(folder, *names, seed, one_run.final_score(folder))
            if missing := [results[x] for x in own if results[x].score is None]:
                checked = check(combination)
                tasks += [task_of(x.folder, x.seed, *checked) for x in missing]
        ledger.write()
        counts = f"{len(results) - len(tasks):,} of {len(results):,}"
        _logger.info("The study in %s has %s runs done.", whole["outdir"], counts)
        with running(whole.get("cores"), whole.get("ray") if tasks else None, hint) as runner:
            runner.total = len(tasks)
            # Seed by seed, so that a study which is cut short can still compare all its variants.
            for task in sorted(tasks, key=lambda x: x.config["seed"]):
                run = results[task.folder]
                runner.add(task, f"{run.variant} on {run.env}, seed {run.seed}")
            while runner.is_busy:
                for folder, event in runner.poll():
                    if isinstance(event, Ended):
                        results[folder] = results[folder]._replace(**event._asdict())
    return list(results.values())


def check(combination: Combination, with_a_worker: bool = True) -> tuple[Config, int]:
    config, threads = nested(combination.settings), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return one_run.check(config, with_a_worker)
    except Exception as error:
        reason = hide(explain(error), secrets_in(config))
        raise ValueError(f"In {combination}: {reason}") from error
    finally:
        torch.set_num_threads(threads)


def task_of(folder: Path, seed: int, config: Config, cores: int) -> Task:
    own: Config = {"seed": seed}
    if "mirror" in config:
        own["mirror"] = "/".join([config["mirror"].rstrip("/"), *folder.parts[-3:]])
    return Task(folder, config | own, cores)


@contextlib.contextmanager
def tidily_locked(outdir: Path) -> Iterator[None]:
    """A new folder that a mistake has left empty is removed."""
    is_new = not outdir.exists()
    try:
        with locked(outdir):
            yield
    finally:
        if is_new and outdir.is_dir() and set(os.listdir(outdir)) <= {".lock"}:
            (outdir / ".lock").unlink(missing_ok=True)
            outdir.rmdir()
