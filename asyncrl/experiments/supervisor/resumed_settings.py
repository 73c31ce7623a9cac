"""Which value of a setting holds after a resume: the checkpoint's, or the caller's."""

from pathlib import Path
from typing import Any

from asyncrl.agents import Agent
from asyncrl.experiments.shared.hyperparameters import find_numbers
from asyncrl.experiments.store.checkpoints import RunState
from asyncrl.storage.saved_agent import read_manifest


def given_settings(agent: Agent) -> dict[str, Any]:
    """The numbers of the agent and its optimizers, by name."""
    return {place.name: place.get(agent) for place in find_numbers(agent)}


def load_for_resume(agent: Agent, save: Path, state: RunState) -> None:
    """What the caller has changed since the last call holds. The rest goes on as it was saved.

    So a hook's change survives, and so does the recipe of a run whose defaults have changed.
    """
    given = {place: place.get(agent) for place in find_numbers(agent)}
    defaulted = {x.key for x in given if agent.defaulted.get(x.key, ...) == x.holder(agent)[x.key]}
    agent.load(save)
    saved = read_manifest(save)["settings"]
    for name in defaulted.intersection(agent.hyperparameters) - saved.keys():
        if getattr(agent, name) is True:  # A switch that is younger than the save was off.
            saved[name] = False
    last = given_settings(agent) | saved
    for name in saved.keys() & agent.hyperparameters & {*defaulted, *state.set_by_hooks}:
        setattr(agent, name, saved[name])
    for place, value in given.items():
        is_new = value not in (state.given.setdefault(place.name, value), last[place.name])
        if place.key in agent.overridden or (is_new and place.key not in defaulted):
            place.put(agent, value)
            state.given[place.name] = value
    agent.overridden = frozenset()
