"""A search's trials: their records on disk, and what Optuna makes of them."""

import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from asyncrl.checks import import_extra
from asyncrl.config.toml_file import decoded, encoded
from asyncrl.storage.folders import replace_files
from asyncrl.study.plan import Settings, describe
from asyncrl.study.spaces import Space

FORMAT = 1
_TRIAL_FILE = "trial.json"
_TRIALS_BEFORE_PRUNING = 5
_SHARE_BEFORE_PRUNING = 0.3


@dataclasses.dataclass
class Trial:
    """Number 0 has the defaults.

    Attributes:
        fixed: For each env, the settings that are not searched.
        scores, curves: For each env, the last weights' score, and each evaluation's step and mean.
    """

    number: int
    chosen: Settings
    fixed: dict[str, Settings]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    curves: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"trial{self.number}" if self.number else "defaults"

    def __str__(self) -> str:
        return " ".join([self.name, *itertools.starmap(describe, self.chosen.items())])

    def write(self, folder: Path) -> None:
        chosen = {key: encoded(value) for key, value in self.chosen.items()}
        content = json.dumps({"format": FORMAT, **vars(self), "chosen": chosen})
        replace_files(folder / self.name, {_TRIAL_FILE: f"{content}\n".encode()})


def read_trials(folder: Path) -> dict[int, Trial]:
    trials = {}
    for path in folder.glob(f"[!.]*/{_TRIAL_FILE}"):
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) <= FORMAT:
                chosen = {key: decoded(key, x) for key, x in fields["chosen"].items()}
                trials[int(fields["number"])] = Trial(**fields | {"chosen": chosen})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged; remove its folder.") from error
        if version > FORMAT:
            raise ValueError(f"{path} has format {version}, newer than {FORMAT}; upgrade asyncrl.")
    return dict(sorted(trials.items()))


def merits(scores: Mapping[Any, Mapping[str, float]]) -> dict[Any, float]:
    """The mean over envs, where each env's scores are scaled to run from 0 to 1."""
    envs = next(iter(scores.values()), {})
    ends = {env: [f(x[env] for x in scores.values()) for f in (min, max)] for env in envs}
    return {
        key: statistics.fmean(
            (own[env] - low) / (high - low or 1) for env, (low, high) in ends.items()
        )
        for key, own in scores.items()
    }


class Advisor:
    """Optuna's sampler and pruner. Their studies live in memory, and are filled from the trials."""

    def __init__(self, space: Space, envs: Sequence[str]) -> None:
        self._optuna = optuna = import_extra("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space = space
        self._distributions = {key: x.distribution(optuna) for key, x in space.items()}
        # Any env may prune a trial, so with more of them each must be more lenient.
        pruner = optuna.pruners.PercentilePruner(100 - 50 / len(envs), _TRIALS_BEFORE_PRUNING)
        self._curves = {x: optuna.create_study(direction="maximize", pruner=pruner) for x in envs}
        self._live: dict[tuple[int, str], Any] = {}

    def choose(self, number: int, trials: Mapping[int, Trial]) -> Settings:
        """Each finished trial changes the scale of several envs, so the study is made anew."""
        optuna, states = self._optuna, self._optuna.trial.TrialState
        sampler = optuna.samplers.TPESampler(seed=number)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        values = merits({k: x.scores for k, x in trials.items() if x.state == "finished"})
        for key, trial in trials.items():
            if trial.chosen.keys() != self._space.keys():
                continue
            drawn = {name: self._space[name].drawn_for(x) for name, x in trial.chosen.items()}
            if None not in drawn.values():
                ended = states.COMPLETE if key in values else states.PRUNED
                past = optuna.trial.create_trial(
                    state=states.RUNNING if trial.state == "running" else ended,
                    value=values.get(key),
                    params=drawn,
                    distributions=self._distributions,
                )
                study.add_trial(past)
        drawn = study.ask(self._distributions).params
        return {key: dimension.value_of(drawn[key]) for key, dimension in self._space.items()}

    def note_finished(self, trial: Trial) -> None:
        for env, study in self._curves.items():
            curve = {int(step): mean for step, mean in trial.curves.get(env, ())}
            study.add_trial(self._optuna.trial.create_trial(value=0, intermediate_values=curve))

    def is_hopeless(self, trial: Trial, env: str, step: int, mean: float, share: float) -> bool:
        """Whether its best evaluation so far is below those of finished trials at this step."""
        if (key := (trial.number, env)) not in self._live:
            self._live[key] = self._curves[env].ask()
            for earlier, then in trial.curves.get(env, ()):
                if earlier < step:
                    self._live[key].report(then, int(earlier))
        self._live[key].report(mean if math.isfinite(mean) else math.nan, step)
        may_prune = trial.number and _SHARE_BEFORE_PRUNING <= share < 1
        return bool(may_prune and self._live[key].should_prune())
