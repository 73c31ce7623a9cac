"""What a set of runs shows: each env's scores, and how the variants compare across envs."""

import itertools
import logging
import math
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.checks import real_number, whole_number
from asyncrl.config.options import did_you_mean
from asyncrl.credentials import hide, secrets_in
from asyncrl.experiments.curves import CPU_SECONDS
from asyncrl.storage.folders import PathLike
from asyncrl.study.reporting import atari, statistics
from asyncrl.study.reporting.groups import Group, differing_between_envs, group_runs, split
from asyncrl.study.reporting.logs import read_curve
from asyncrl.study.reporting.runs import FAILED, FINISHED, RECHECK, STATES, Run, find_runs, quietly
from asyncrl.study.reporting.scoring import score_run, stored_score
from asyncrl.study.reporting.tables import Report, Row
from asyncrl.trust import UntrustedError

_logger = logging.getLogger(__name__)
_MOST_FOR_ALL_PAIRS = 5
Scores = dict[str, statistics.Array]  # By env.


def report(
    paths: PathLike | Iterable[PathLike],
    *,
    target: float | Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    episodes: int | None = None,
    env: Any = None,
    env_args: Mapping[str, Any] | None = None,
    model: Any = None,
) -> Report:
    """Score the finished runs under these folders, and compare them over seeds.

    Args:
        target: The score to give steps and CPU seconds to: one for all, or by env. Without one,
            an env has its `reward_threshold`.
        bounds: By env, the scores that count as 0 and 1.
        episodes: The fresh games of each run. None: those that it has stored, or else 100, or 10
            for Atari.
        env, model: For the runs that have no name for theirs, as for `Learner.load`.
        env_args: The envs' credentials, which no run stores.
    """
    runs = find_runs([paths] if isinstance(paths, str | os.PathLike) else paths)
    groups = group_runs(runs)
    if target is not None and not isinstance(target, Mapping):
        target = {group.env: target for group in groups}
    targets = {k: _finite("target", x) for k, x in _by_env("target", target, groups).items()}
    ranges = {k: _checked_bounds(k, x) for k, x in _by_env("bounds", bounds, groups).items()}
    if episodes is not None:
        episodes = whole_number("episodes", episodes)
    if env is not None and all(x.settings.get("env", env) != env for x in groups):
        raise ValueError(f"env is {env!r}, but each run names another of its own; leave it out.")
    if model is not None and not any(_takes_a_model(x, model) for x in groups):
        raise ValueError(f"model is {model!r}, but no run lacks its own; leave it out.")
    for name in {*(env_args or ())} - {x for run in runs for x in run.credentials}:
        raise ValueError(
            f"env_args has {name}, which is no run's credential. Leave it out, since a run is "
            "scored with the arguments that it trained with."
        )
    _score([run for run in runs if run.state == FINISHED], episodes, env, env_args or {}, model)

    results = [_result(x, targets.get(x.env, _threshold(x))) for x in groups]
    scores: dict[str, Scores] = {}
    for group in groups:
        if len(found := _scores(group)):
            scores.setdefault(group.variant, {})[group.env] = found
    envs = split([x for x in groups if len(_scores(x))], lambda x: x.env)
    scales = [_scale(same_env, ranges.get(name)) for name, same_env in envs.items()]
    whole = {name: x for name, x in scores.items() if len(x) == len(envs) > 1}
    aggregates = [_aggregate(name, x, scales) for name, x in whole.items()]
    aggregates.sort(key=lambda row: -row["iqm"])
    notes = [
        f"{name} has no IQM, since it has scores on only {len(x)} of the {len(envs)} envs."
        for name, x in scores.items()
        if whole and name not in whole
    ]
    for name, same in split(groups, lambda x: x.variant).items():
        if name in whole and (names := differing_between_envs(same)):
            notes.append(f"The settings of {name} differ between envs: {', '.join(names)}.")
    if any(run.stated.get("tune") == RECHECK for run in runs):
        notes.append(
            "A search is shown by its recheck; name its folder trials to see those. These seeds "
            "chose the winner, so cite a study of its config on others."
        )
    listed = [_describe(run, group) for group in groups for run in group.runs]
    return Report(results, aggregates, _comparisons(scores), scales, listed, notes, groups)


def _by_env(setting: str, given: Mapping[str, Any] | None, groups: list[Group]) -> dict[str, Any]:
    """By label. An env's name stands for all of its labels."""
    given, names = given or {}, {x.env: x.settings.get("env", x.env) for x in groups}
    for name in given.keys() - {*names, *names.values()}:
        advice = did_you_mean(name, names, f"There are {', '.join(names)}.")
        raise ValueError(f"{setting} names {name!r}, which is the env of no run. {advice}")
    values = {label: given.get(label, given.get(name)) for label, name in names.items()}
    return {label: x for label, x in values.items() if x is not None}


def _takes_a_model(group: Group, model: Any) -> bool:
    return "folder" in group.settings or group.settings.get("model") == model


def _finite(name: str, value: Any) -> float:
    return real_number(name, value, -math.inf)


def _checked_bounds(env: str, pair: Any) -> tuple[float, float]:
    ends = [_finite("Each of bounds", x) for x in pair] if np.shape(pair) == (2,) else [0, 0]
    if ends[0] >= ends[1]:
        raise ValueError(f"The bounds of {env} are {pair!r}; give a low score, then a higher one.")
    return ends[0], ends[1]


def _score(
    runs: list[Run], episodes: int | None, env: Any, env_args: Mapping[str, Any], model: Any
) -> None:
    if new := sum(stored_score(run.folder, episodes) is None for run in runs):
        _logger.info("Playing fresh games of %d run%s.", new, "s" * (new > 1))
    for run in runs:
        try:
            with quietly():
                run.score = score_run(run.folder, episodes, env, env_args, model)
            run.problem = ""
        except UntrustedError as error:
            problem = str(error).partition(" If you trust it")[0].replace(str(run.folder), "It")
            flags = shlex.join(error.flags)
            run.problem = f"{problem} If you trust it, run once: asyncrl eval RUN {flags}"
        except Exception as error:  # The env's own code may raise anything.
            problem = str(error) if isinstance(error, ValueError) else repr(error)
            run.problem = hide(f"It cannot be scored: {problem}", secrets_in(env_args))


def _scores(group: Group) -> statistics.Array:
    return np.array([run.score for run in group.runs if not math.isnan(run.score)])


def _threshold(group: Group) -> float:
    """It was set for the env as it is registered."""
    spec = gym.registry.get(group.settings.get("env", "").rpartition(":")[2])
    is_changed = any(x.startswith(("env.", "max_episode_len")) for x in group.settings)
    return (
        math.nan
        if is_changed or not spec or spec.reward_threshold is None
        else spec.reward_threshold
    )


def _result(group: Group, target: float) -> Row:
    mean = statistics.mean_interval(scores := _scores(group))
    counts = {state: sum(run.state == state for run in group.runs) for state in STATES}
    steps = [run.steps for run in group.runs if run.state == FINISHED]
    ended = [run for run in group.runs if run.state in (FINISHED, FAILED)]
    costs = [_cost(run, target) for run in ended] if not math.isnan(target) else []
    # A seed that never gets there counts as infinite, which a median can bear.
    to_target = np.median(costs, 0).tolist() if costs else [math.nan] * 2
    return {
        "env": group.env,
        "variant": group.variant,
        "seeds": len(scores),
        "mean": mean.value,
        "low": mean.low,
        "high": mean.high,
        "steps": round(np.median(steps)) if steps else math.nan,
        "target": target,
        "reached": sum(math.isfinite(step) for step, _ in costs) if costs else math.nan,
        "steps_to_target": to_target[0],
        "cpu_seconds_to_target": to_target[1],
        **counts,
    }


def _cost(run: Run, target: float) -> tuple[float, float]:
    """The step of the first evaluation that reached the target, and the CPU seconds by then."""
    scores = read_curve(run.folder, "steps", "score")
    steps = [] if scores is None else scores.x[scores.y >= target].tolist()
    steps += [run.steps] * (run.score >= target)  # A run may have had no evaluation at its end.
    if not steps:
        return math.inf, math.inf
    spent = read_curve(run.folder, "steps", CPU_SECONDS)
    return steps[0], float(np.interp(steps[0], [0, *spent.x], [0, *spent.y])) if spent else math.nan


def _scale(groups: list[Group], bounds: tuple[float, float] | None) -> Row:
    source, game = "given", atari.game_of(groups[0].settings.get("env", ""))
    if bounds is None and game in atari.SCORES:
        source, bounds = "human", atari.SCORES[game]
    elif bounds is None:
        curves = [read_curve(run.folder, "steps", "score") for x in groups for run in x.counted]
        seen = np.concatenate([*map(_scores, groups), *(curve.y for curve in curves if curve)])
        source, bounds = "observed", (float(seen.min()), float(seen.max()))
    ends = {"zero": bounds[0], "one": bounds[1]}
    return {"env": groups[0].env, **ends, "source": source, "atari_game": game or None}


def _aggregate(variant: str, scores: Scores, scales: list[Row]) -> Row:
    strata = [(scores[x["env"]] - x["zero"]) / (x["one"] - x["zero"] or 1) for x in scales]
    iqm, low, high = statistics.iqm_interval(strata)
    index = atari.atari_5({x["atari_game"]: scores[x["env"]].mean() for x in scales})
    return {"variant": variant, "iqm": iqm, "low": low, "high": high, "atari_5": float(index)}


def _comparisons(scores: dict[str, Scores]) -> list[Row]:
    """Of each pair that shares an env. With many variants, only of the one that wins most."""
    pairs = [(a, b) for a, b in itertools.combinations(scores, 2) if scores[a].keys() & scores[b]]
    if len(scores) > _MOST_FOR_ALL_PAIRS and pairs:
        leader = pairs[0][0]
        for other in scores:
            if scores[leader].keys() & scores[other]:
                leader = _compare(leader, other, scores)["variant"]
        pairs = [pair for pair in pairs if leader in pair]
    return [_compare(first, second, scores) for first, second in pairs]


def _compare(first: str, second: str, scores: dict[str, Scores]) -> Row:
    """With the likelier winner first."""
    envs = [env for env in scores[first] if env in scores[second]]
    strata = ([scores[name][env] for env in envs] for name in (first, second))
    chance, low, high = statistics.improvement_interval(*strata)
    if chance < 0.5:
        first, second, chance, low, high = second, first, 1 - chance, 1 - high, 1 - low
    names = {"variant": first, "other": second, "envs": len(envs)}
    return names | {"probability": chance, "low": low, "high": high, "is_clear": low > 0.5}


def _describe(run: Run, group: Group) -> Row:
    place = {"folder": str(run.folder), "env": group.env, "variant": group.variant}
    facts = {name: getattr(run, name) for name in ("seed", "state", "steps", "score", "problem")}
    return place | facts
