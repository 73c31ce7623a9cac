"""Runs that differ only by seed, and labels that say what sets them apart from the others."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from asyncrl.study.folder import PlannedRun
from asyncrl.study.plan import describe, flat
from asyncrl.study.reporting.runs import FINISHED, REPEATED, Run, Settings, name_of_setting

_OF_THE_ENV = ("env", "max_episode_len")
_Item = TypeVar("_Item")


@dataclasses.dataclass
class Group:
    settings: Settings
    runs: list[Run]
    env: str = ""
    variant: str = ""

    @property
    def stated(self) -> Settings:
        return {name: x for run in self.runs for name, x in run.stated.items()}

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if run.state != REPEATED]


def group_runs(runs: list[Run]) -> list[Group]:
    """In the order of their envs. Marks the runs whose seed their group has already."""
    saved = {key: run.settings for run in runs if run.settings for key in _kin(run)}
    unsaved = {key: x.stated for x in sorted(runs, key=lambda x: len(x.stated)) for key in _kin(x)}
    found: dict[Any, Group] = {}
    for run in runs:
        settings = run.settings or next((saved[x] for x in _kin(run) if x in saved), {})
        settings = settings or max(map(unsaved.__getitem__, _kin(run)), key=len)
        found.setdefault(frozenset(settings.items()), Group(settings, [])).runs.append(run)
    groups = list(found.values())
    for group in groups:
        _mark_repeats(group.runs)
    for same_name in split(groups, lambda x: x.settings.get("env")).values():
        names = [name for name in differing(same_name) if _is_of_the_env(name)]
        for group in same_name:
            group.env = _label(group.settings.get("env", "unnamed env"), group.settings, names)
    for same_algorithm in split(groups, lambda x: x.settings.get("algorithm")).values():
        _name_variants(same_algorithm)
    if len({run.plan and run.folder.parents[2] for run in runs}) == 1:
        for group in groups:
            if plan := group.runs[0].plan:  # One study's own labels, which may be its user's.
                group.variant = _without_the_env(plan)
    for alike in split(groups, lambda x: (x.env, x.variant)).values():
        for group in alike:
            group.variant = _label(group.variant, group.settings, differing(alike))
    return [group for same_env in split(groups, lambda x: x.env).values() for group in same_env]


def split(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    parts = collections.defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)


def differing(groups: list[Group]) -> list[str]:
    """Only a save shows that a setting which is missing was not set."""
    saved = [group for group in groups if any(run.settings for run in group.runs)]

    def values(name: str) -> set[str | None]:
        known = [*saved, *(group for group in groups if name in group.settings)]
        return {group.settings.get(name) for group in known}

    return sorted(x for x in {x for group in groups for x in group.settings} if len(values(x)) > 1)


def differing_between_envs(groups: list[Group]) -> list[str]:
    """Of those settings that somebody chose, or that a config records."""
    chosen = {name for group in groups for name in group.stated}
    return [name for name in differing(groups) if name in chosen and not _is_of_the_env(name)]


def _is_of_the_env(name: str) -> bool:
    return name.partition(".")[0] in _OF_THE_ENV


def _without_the_env(plan: PlannedRun) -> str:
    """The env's label has those settings, so the variant has one name on all envs."""
    label = f"{plan.variant} "
    for key, value in flat(plan.config).items():
        if _is_of_the_env(name_of_setting(key)):
            text = re.escape(describe(key, value).removesuffix(".0"))  # 3 and 3.0 are one run.
            label = re.sub(rf" {text}(\.0)? ", " ", label, count=1)
    return label[:-1]


def _kin(run: Run) -> list[Any]:
    """What a run without a save shares with those that it belongs with."""
    return [run.folder.parent] if run.plan else [frozenset(run.stated.items())]


def _mark_repeats(runs: list[Run]) -> None:
    first: dict[int, Run] = {}
    for run in (x for x in runs if x.state == FINISHED):
        if run.seed is not None and (other := first.setdefault(run.seed, run)) is not run:
            run.state, run.problem = REPEATED, f"Its seed counts once, in {other.folder}."


def _name_variants(groups: list[Group]) -> None:
    """A default may depend on the env. It goes unsaid, so that a variant has one name on all."""
    by_env = split(groups, lambda x: x.env).values()
    names = sorted({name for same_env in by_env for name in differing(same_env)})
    for group in groups:
        group.variant = _label(group.settings.get("algorithm", "unknown"), group.stated, names)


def _label(subject: str, settings: Settings, names: list[str]) -> str:
    pairs = [f"{name.removeprefix('env.')}={settings[name]}" for name in names if name in settings]
    return " ".join([subject, *pairs])
