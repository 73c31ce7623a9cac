"""Search for settings, recheck the best few on new seeds, and write the winner as a config."""

import contextlib
import dataclasses
import logging
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.checks import require_extra
from asyncrl.config.options import TUNE
from asyncrl.config.toml_file import Config, encode_config
from asyncrl.credentials import hide
from asyncrl.learner.learner import showing_progress
from asyncrl.learner.stored_settings import plain
from asyncrl.storage.folders import replace_files
from asyncrl.study import grid
from asyncrl.study.asked import as_in_a_file, read_plan
from asyncrl.study.folder import describe_change, folder_name, storable_settings
from asyncrl.study.one_run import Ended, Evaluated, Event
from asyncrl.study.plan import (
    Combination,
    Layer,
    Plan,
    Settings,
    describe,
    nested,
    require_few,
    short,
)
from asyncrl.study.runner import Runner, running
from asyncrl.study.spaces import Space, read_space, usual_space
from asyncrl.study.trials import Advisor, Trial, merits, read_trials

_logger = logging.getLogger(__name__)
RECHECK = "recheck"
# Apart from each other, and from the seeds that a study counts from 0.
_FIRST_SEED_OF_RECHECKS, _FIRST_SEED_OF_TRIALS = 1000, 1_000_000


class Tuned(NamedTuple):
    """What a search found.

    Attributes:
        name: Of the winning trial, or "defaults" if none beat those.
        settings: The values that it chose.
        configs: For each env, a file for `asyncrl train --config`.
        recheck: The runs of the finalists and of the defaults, on new seeds.
    """

    name: str
    settings: dict[str, Any]
    configs: dict[str, Path]
    recheck: list[grid.Result]


def tune(
    algorithm: Any = None,
    env: Any = None,
    *,
    space: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Tuned:
    """Search for an algorithm's settings, as `asyncrl tune` does. A second call goes on.

    Args:
        env: One, or a list of envs that one set of settings must serve.
        space: For each setting a list of values, or a range such as "1e-4..1e-2". None: the
            algorithm's own.
        config: A file of these settings, on top of which the keywords go.
        settings: `trials`, `finalists`, `prune`, and those of `run_study`.
    """
    given = {"algorithm": algorithm, "env": env, "space": space}
    with showing_progress():
        plan = read_plan(config, as_in_a_file(given | settings), "tune")
        return search(plan, "call tune again")


def search(plan: Plan, hint: str) -> Tuned:
    require_extra("optuna", "tune")
    whole = {name: x.default for name, x in TUNE.items() if x.default is not None} | plan.whole
    seeds, outdir = whole.get("seeds", grid.SEEDS), whole["outdir"].absolute()
    bases = {hide(x.settings["env"]): x for x in plan.combinations(1)}
    if any(x.name or x.varied for x in bases.values()) or len(bases) < len(plan.combinations(1)):
        raise ValueError("tune takes one algorithm, and no variants or vary; use space instead.")
    require_few(len(bases) * (whole["trials"] + (whole["finalists"] + 1) * len(seeds)))
    if isinstance(seeds, range):
        seeds = range(_FIRST_SEED_OF_RECHECKS, _FIRST_SEED_OF_RECHECKS + len(seeds))
    with grid.tidily_locked(outdir):
        searcher = _Search(outdir / "trials", bases, whole.get("space"), whole["prune"])
        with running(whole.get("cores"), whole.get("ray"), hint) as runner:
            searcher.run(runner, whole["trials"])
        finalists = searcher.finalists(whole["finalists"])
        _logger.info("Rechecking on new seeds:\n  %s", "\n  ".join(map(str, finalists.values())))
        kept = {k: x for k, x in whole.items() if k in ("cores", "ray")}
        recheck = dataclasses.replace(
            plan,
            whole=kept | {"seeds": seeds, "outdir": whole["outdir"] / RECHECK},
            variants={name: Layer({}, x.chosen, {}, {}) for name, x in finalists.items()},
        )
        results = grid.train_all(recheck, hint)
        best = finalists[_choose_winner(results, outdir)]
        configs = {}
        for env, base in bases.items():
            name = f"best-{searcher.folders[env]}.toml" if len(bases) > 1 else "best.toml"
            config = grid.check(_with(base, best.chosen), with_a_worker=False)[0]
            config.pop("mirror", None)  # That holds the search's runs.
            replace_files(outdir, {name: encode_config(plain(config))})
            configs[env] = whole["outdir"] / name
    return Tuned(best.name, {short(k): x for k, x in best.chosen.items()}, configs, results)


class _Search:
    def __init__(
        self, folder: Path, bases: dict[str, Combination], space: Any, prune: bool
    ) -> None:
        self._folder, self._bases, self._prune = folder, bases, prune
        self._fixed = {env: storable_settings(x.settings) for env, x in bases.items()}
        self._trials = read_trials(folder)
        self._owners: dict[Path, tuple[Trial, str]] = {}
        self.folders: dict[str, str] = {}
        for env in sorted(bases):
            self.folders[env] = folder_name(env, {x.lower() for x in self.folders.values()})
        for trial in list(self._trials.values())[:1]:
            self._require_no_change(trial.fixed)
        self._advisor = Advisor(self._checked_space(space), list(bases))

    def run(self, runner: Runner, count: int) -> None:
        trials = self._trials
        for trial in (x for x in trials.values() if x.state == "finished"):
            self._advisor.note_finished(trial)
        over = {number for number, x in trials.items() if x.state in ("finished", "pruned")}
        to_run = [number for number in reversed(range(count)) if number not in over]
        runner.total = len(to_run) * len(self._bases)
        while to_run or runner.is_busy:
            while to_run and runner.has_room:
                if (number := to_run.pop()) not in trials:
                    chosen = self._advisor.choose(number, trials) if number else {}
                    trials[number] = Trial(number, chosen, self._fixed)
                self._start(runner, trials[number])
            for folder, event in runner.poll():
                self._note(runner, *self._owners[folder], event)
        states = [trial.state for trial in trials.values()]
        counts = (f"{states.count(x)} {x}" for x in ("finished", "pruned", "failed"))
        _logger.info("Of %d trials, %s.", len(states), ", ".join(counts))

    def finalists(self, count: int) -> dict[str, Trial]:
        """The best trials that differ, and the defaults."""
        values = merits({k: x.scores for k, x in self._trials.items() if x.state == "finished"})
        if not values:
            raise ValueError(f"No trial finished. See failed.txt in the runs of {self._folder}.")
        best: list[Trial] = []
        for number in sorted(values.keys() - {0}, key=lambda x: (-values[x], x)):
            if len(best) < count and all(self._trials[number].chosen != x.chosen for x in best):
                best.append(self._trials[number])
        return {trial.name: trial for trial in [self._trials[0], *best]}

    def _start(self, runner: Runner, trial: Trial) -> None:
        trial.state = "running"
        trial.write(self._folder)
        for env, base in self._bases.items():
            combination = _with(base, trial.chosen)
            checked: tuple[Config, int] = nested(combination.settings), 1
            with contextlib.suppress(ValueError):  # Then its run fails, and records why.
                checked = grid.check(combination, with_a_worker=False)
            folder = self._folder / trial.name / self.folders[env]
            self._owners[folder] = trial, env
            task = grid.task_of(folder, _FIRST_SEED_OF_TRIALS + trial.number, *checked)
            runner.add(task, f"{trial} on {env}" if len(self._bases) > 1 else str(trial))

    def _note(self, runner: Runner, trial: Trial, env: str, event: Event) -> None:
        if trial.state != "running":
            return
        match event:
            case Evaluated(step, mean, share):
                is_hopeless = self._advisor.is_hopeless(trial, env, step, mean, share)
                trial.curves.setdefault(env, []).append([step, mean])
                trial.state = "pruned" if is_hopeless and self._prune else "running"
            case Ended(None):
                trial.state = "failed"
            case Ended(float(score)):
                trial.scores[env] = score
                trial.state = "finished" if len(trial.scores) == len(self._bases) else "running"
            case _:
                return
        trial.write(self._folder)
        if trial.state == "finished":
            self._advisor.note_finished(trial)
        elif trial.state != "running":
            for name in self.folders.values():
                runner.drop(self._folder / trial.name / name)

    def _require_no_change(self, old: Mapping[str, Settings]) -> None:
        changes = [f"the envs {', '.join(old)}"]
        if old.keys() == self._fixed.keys():
            changes = [describe_change(old[env], self._fixed[env]) for env in old]
        for change in filter(None, changes):
            raise ValueError(f"The trials in {self._folder} had {change}. Choose another outdir.")

    def _checked_space(self, fields: Any) -> Space:
        """The usual one loses what the user has set, and what these runs have no use for."""
        bases = self._bases.values()
        algorithm = next(iter(bases)).settings["algorithm"]
        for base in bases:
            grid.check(base)
        space = read_space(fields, algorithm) if fields else usual_space(algorithm)
        for key, dimension in list(space.items()):
            try:
                if any(key in base.settings for base in bases):
                    raise ValueError(f"{short(key)} is both set and searched; keep one of them.")
                for base in bases:
                    for value in dimension.values:
                        grid.check(_with(base, {key: value}), with_a_worker=bool(fields))
            except ValueError:
                if fields:
                    raise
                del space[key]
        if not space:
            raise ValueError("All the usual settings are set; name others, as in --space lr=A..B.")
        _logger.info("Searching %s.", ", ".join(map(short, space)))
        return space


def _with(base: Combination, chosen: Settings) -> Combination:
    label = " ".join([base.label, *(describe(key, value) for key, value in chosen.items())])
    return base._replace(label=label, settings=base.settings | chosen)


def _choose_winner(results: list[grid.Result], outdir: Path) -> str:
    """A tie goes to the defaults, which come first. One failed run rules a finalist out."""
    failed = {run.variant for run in results if run.score is None}
    scores: dict[str, dict[str, list[float]]] = {}
    for run in results:
        if run.variant not in failed and run.score is not None:
            scores.setdefault(run.variant, {}).setdefault(run.env, []).append(run.score)
    if not scores:
        raise ValueError(f"Each finalist had a run that failed; see {outdir / RECHECK}.")
    means = {k: {env: statistics.fmean(x) for env, x in own.items()} for k, own in scores.items()}
    values = merits(means)
    return max(values, key=values.__getitem__)
