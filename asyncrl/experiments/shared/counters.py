"""The shared memory through which a run's processes coordinate, without locks."""

import copy
from typing import Any

import torch

from asyncrl.experiments.job import Job
from asyncrl.experiments.shared.hyperparameters import SharedSettings
from asyncrl.experiments.shared.rollout_queue import RolloutQueue
from asyncrl.memory.counter import SharedCounter

STARTING, RUNNING, STOPPING = range(3)
_CACHE_LINE = 8  # int64s. A line for each worker keeps their writes from slowing one another.
_SECONDS_TO_START = 120  # At least, since starting may mean importing and compiling.
_VIEWS = ("phase", "turn", "heartbeats", "rounds", "actors_ended", "hooked")


class SharedCounters:
    """Counters and flags.

    Attributes:
        steps: Hands out global step numbers.
        phase: [1], one of STARTING, RUNNING and STOPPING.
        heartbeats: [workers], each raised by its worker at every step.
        rounds, turn, gradient_total: For synchronous training: how many rounds each worker has
            played, how many turns have been taken to hand gradients in, and their mean.
        actors_ended, hooked: For a learner: [1] each, whether no more steps will come, and the
            last update whose hooks have run.
    """

    def __init__(self, job: Job, first_step: int) -> None:
        settings, agent = job.settings, job.agent
        self.steps, self.first_step = SharedCounter(first_step), first_step
        self.settings = SharedSettings(job.process_count, agent)
        self.gradient_total = agent.make_gradient_total() if settings.synchronous else None
        self.round_length = _round_length(job) if settings.synchronous else 0
        self.rollout_queue = RolloutQueue(settings.workers) if job.sends_rollouts else None
        cells = torch.zeros(job.process_count + 1, _CACHE_LINE).long().share_memory_()
        self.__setstate__({"_cells": cells})
        self.hooked[0] = 2**62  # Until there are hooks to wait for.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _VIEWS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        cells = memoryview(state["_cells"].numpy().reshape(-1))  # Quicker to index than NumPy.
        self.phase, self.heartbeats = cells[:1], cells[_CACHE_LINE::_CACHE_LINE]
        self.turn, self.rounds = cells[1:2], cells[_CACHE_LINE + 1 :: _CACHE_LINE]
        self.actors_ended, self.hooked = cells[2:3], cells[3:4]


def _round_length(job: Job) -> int:
    """The steps of one worker, over all its envs."""
    agent, settings = copy.copy(job.agent), job.settings
    agent.worker_count = settings.workers
    agent.env_count = agent.batched_envs(settings.envs_per_worker)
    return agent.round_length() * agent.env_count


def stall_seconds(job: Job, is_ready: bool) -> float:
    """How long a worker's or an actor's heartbeat may stand still."""
    timeout = job.settings.stall_timeout or float("inf")
    return timeout if is_ready else max(timeout, _SECONDS_TO_START)
