"""Carry what a hook sets in one worker, such as the learning rate, to every other process."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncrl.agents import Agent


class _Place(NamedTuple):
    """Where a number lives: on the agent, or in a group of one of its optimizers."""

    key: str
    optimizer: str | None = None
    group: int = 0
    item: int | None = None  # of a tuple, such as Adam's betas

    @property
    def name(self) -> str:
        if self.optimizer is None:
            return self.key
        return f"{self.optimizer}/{self.group}/{self.key}{'' if self.item is None else self.item}"

    def holder(self, agent: Agent) -> dict[str, Any]:
        if self.optimizer is None:
            return vars(agent)
        return getattr(agent, self.optimizer).param_groups[self.group]

    def get(self, agent: Agent) -> Any:
        value = self.holder(agent)[self.key]
        return value if self.item is None else value[self.item]

    def set(self, agent: Agent, number: float) -> None:
        value = None if math.isnan(number) else number
        if isinstance(old := self.get(agent), int) and number.is_integer():
            value = type(old)(number)
        self.put(agent, value)

    def put(self, agent: Agent, value: Any) -> None:
        holder = self.holder(agent)
        if self.item is None:
            holder[self.key] = value
        else:
            old = holder[self.key]
            holder[self.key] = (*old[: self.item], value, *old[self.item + 1 :])


class SharedSettings:
    """Each worker notes the values that it changed, and when. The latest change holds.

    The table's last column is the supervisor's.
    """

    def __init__(self, workers: int, agent: Agent) -> None:
        self.places = find_numbers(agent)
        self.table = torch.zeros(2, len(self.places), workers + 1).double().share_memory_()

    # For processes on other machines. Each gives or takes the values, and the steps of those.

    def of_process(self, process: int) -> tuple[Any, Any]:
        values, steps = self.table.numpy()[:, :, process].copy()
        return values, steps

    def latest(self) -> tuple[Any, Any]:
        values, steps = self.table.numpy().copy()
        newest = np.arange(len(steps)), steps.argmax(1)
        return values[newest], steps[newest]

    def merge(self, process: int, values: Any, steps: Any) -> None:
        own_values, own_steps = self.table.numpy()[:, :, process]
        is_later = steps > own_steps
        own_values[is_later], own_steps[is_later] = values[is_later], steps[is_later]


class SettingsView:
    """One process's side of SharedSettings."""

    def __init__(self, shared: SharedSettings, agent: Agent) -> None:
        self._places, self._agent = shared.places, agent
        self._values, self._steps = shared.table.numpy()
        self._known = [place.get(agent) for place in self._places]
        self._known_steps = [0.0] * len(self._places)
        self._stamp = 0.0

    def exchange_as_supervisor(self, step: int) -> None:
        # Several changes may fall on one step, and only a later stamp is taken up. The number
        # next to 0 would not do, since workers flush such small ones to 0.
        self._stamp = math.nextafter(max(self._stamp, step, 0.5), math.inf)
        self.exchange(-1, self._stamp)

    def exchange(self, worker: int, step: float) -> None:
        """Publish what changed here since the last call, and take up other changes."""
        changed = []
        for i, place in enumerate(self._places):
            value = place.get(self._agent)
            if value != self._known[i] and value == value:  # NaN stays here; it encodes None.
                self._values[i, worker] = math.nan if value is None else value
                self._steps[i, worker] = self._known_steps[i] = step
                self._known[i] = value
                changed.append(i)
        self.adopt(keep=changed)

    def adopt(self, keep: list[int] | None = None) -> None:
        for i, step in enumerate(self._steps.max(axis=1).tolist()):
            if step > self._known_steps[i] and i not in (keep or ()):
                place = self._places[i]
                place.set(self._agent, self._values.item(i, self._steps[i].argmax()))
                self._known[i], self._known_steps[i] = place.get(self._agent), step


def find_numbers(agent: Agent) -> list[_Place]:
    own = {key: vars(agent)[key] for key in agent.hyperparameters if key in vars(agent)}
    places = [_Place(k) for k, x in own.items() if isinstance(x, bool | None) or _is_number(x)]
    for name, part in agent.saved_parts().items():
        for index, group in enumerate(getattr(part, "param_groups", [])):
            for key, value in group.items():
                if _is_number(value):
                    places.append(_Place(key, name, index))
                elif isinstance(value, tuple) and all(map(_is_number, value)):
                    places += [_Place(key, name, index, i) for i in range(len(value))]
    return places


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
