"""The shared memory through which a run's processes coordinate, without locks."""

from typing import Any

import torch

from asyncrl._backends.gradient_sum import GradientSum
from asyncrl._memory.counter import SharedCounter
from asyncrl.experiments._job import Settings
from asyncrl.experiments._shared_settings import SharedSettings

STARTING, RUNNING, STOPPING = range(3)
_CACHE_LINE = 8  # int64s. A line for each worker keeps their writes from slowing one another.
_VIEWS = ("phase", "turn", "heartbeats", "rounds")


class Board:
    """Counters and flags.

    Attributes:
        steps: Hands out global step numbers.
        phase: [1], one of STARTING, RUNNING and STOPPING.
        heartbeats: [workers], each raised by its worker at every step.
        rounds, turn, gradient_total: For synchronous training: how many rounds each worker has
            played, how many turns have been taken to hand gradients in, and their mean.
    """

    def __init__(self, settings: Settings, first_step: int, agent: Any) -> None:
        self.steps, self.first_step = SharedCounter(first_step), first_step
        self.settings = SharedSettings(settings.processes, agent)
        self.gradient_total = GradientSum.make_total(agent.model) if settings.synchronous else None
        self.round_length = agent.t_max if settings.synchronous else 0
        cells = torch.zeros(settings.processes + 1, _CACHE_LINE).long().share_memory_()
        self.__setstate__({"_cells": cells})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _VIEWS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        cells = memoryview(state["_cells"].numpy().reshape(-1))  # Quicker to index than NumPy.
        self.phase, self.heartbeats = cells[:1], cells[_CACHE_LINE::_CACHE_LINE]
        self.turn, self.rounds = cells[1:2], cells[_CACHE_LINE + 1 :: _CACHE_LINE]
