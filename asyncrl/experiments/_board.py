"""The shared memory through which a run's processes coordinate, without locks."""

from typing import Any

import torch

from asyncrl._memory.counter import SharedCounter
from asyncrl.agents import Agent
from asyncrl.experiments._shared_settings import SharedSettings

STARTING, RUNNING, STOPPING = range(3)
_CACHE_LINE = 8  # int64s. A line for each worker keeps their writes from slowing one another.


class Board:
    """Counters and flags.

    Attributes:
        steps: Hands out global step numbers.
        phase: [1], one of STARTING, RUNNING and STOPPING.
        heartbeats: [workers], each raised by its worker at every step.
    """

    def __init__(self, workers: int, first_step: int, agent: Agent) -> None:
        self.steps = SharedCounter(first_step)
        self.settings = SharedSettings(workers, agent)
        self.__setstate__({"_cells": torch.zeros(workers + 1, _CACHE_LINE).long().share_memory_()})

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("steps", "settings", "_cells")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        cells = memoryview(state["_cells"].numpy().reshape(-1))  # Quicker to index than NumPy.
        self.phase, self.heartbeats = cells[:1], cells[_CACHE_LINE::_CACHE_LINE]
