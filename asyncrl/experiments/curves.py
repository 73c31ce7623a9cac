"""The rows of progress.csv: when they are due, and how workers gather their statistics."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.agents.statistics import Statistics
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared.messages import Measured, Updated

_COLUMNS = ("step", "elapsed", "steps_per_second", "learning_rate")
CPU_SECONDS = "cpu_seconds"
_OF_ROLLOUTS = ("policy_lag", "bytes_per_step")
_LEAST_ROWS = 50
_SHORTEST_GAP, _LONGEST_GAP = 0.1, 5.0
_SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_REPORTS = 0.01, 0.05


class RowSchedule:
    """Due after each fiftieth of the steps, and after a time that grows as the call goes on."""

    def __init__(self, step: int, last_step: int, seconds: float) -> None:
        self._stride, self._began = max((last_step - step) // _LEAST_ROWS, 1), seconds
        self.restart(step, seconds)

    def is_due(self, step: int, seconds: float) -> bool:
        return step >= self.next_step or seconds >= self._next_second

    def restart(self, step: int, seconds: float) -> None:
        gap = min(max((seconds - self._began) / 10, _SHORTEST_GAP), _LONGEST_GAP)
        self.next_step, self._next_second = step + self._stride, seconds + gap


class Sampler:
    """A worker's side. Call `sample` between updates, once `next_time` or `next_step` has come."""

    def __init__(
        self, agent: Agent, step: int, last_step: int, send: Callable[[Any], None]
    ) -> None:
        self._send, self._schedule = send, RowSchedule(step, last_step, time.monotonic())
        self._agent, self._made, self._dropped = agent, agent.updates_made, agent.updates_dropped
        self._statistics = agent.sampled_statistics = Statistics()
        self._statistics.is_wanted = True
        self.next_time, self.next_step = 0.0, self._schedule.next_step
        self._cpu_seconds, self._reported = time.process_time(), time.monotonic()

    def sample(self, step: int) -> None:
        now = time.monotonic()
        if self._schedule.is_due(step, now):
            self._schedule.restart(step, now)
            self.report()
        elif now >= self._reported + _SECONDS_BETWEEN_REPORTS:  # Keeps the CPU seconds current.
            self.report()
        self._statistics.is_wanted = True
        self.next_time, self.next_step = now + _SECONDS_BETWEEN_SAMPLES, self._schedule.next_step

    def report(self) -> None:
        earlier, self._cpu_seconds = self._cpu_seconds, time.process_time()
        self._reported = time.monotonic()
        self._send(Measured(self._statistics.take_means(), None, self._cpu_seconds - earlier))

    def count_updates(self) -> Updated:
        agent = self._agent
        made, dropped = agent.updates_made - self._made, agent.updates_dropped - self._dropped
        return Updated(made, dropped, agent.last_problem)


class Curves:
    """The supervisor's side. A statistic that nobody has reported anew keeps its last value."""

    def __init__(self, job: Job, step: int, elapsed: float) -> None:
        agent, last_step = job.agent, job.settings.steps
        names = [*agent.progress_columns, *(_OF_ROLLOUTS if job.sends_rollouts else ())]
        self.columns = [*_COLUMNS, *names, CPU_SECONDS]
        self._agent, self._last_step = agent, last_step
        self._schedule, self._previous = RowSchedule(step, last_step, elapsed), (step, elapsed)
        self._latest = dict.fromkeys(names, math.nan)
        self._statistics, self._games = Statistics(), Statistics()

    def add_statistics(self, means: dict[str, float]) -> None:
        self._statistics.add(**means)

    def add_games(self, scores: Sequence[float], lengths: Sequence[int]) -> None:
        for name, values in [("return", scores), ("length", lengths)]:
            self._games.note(name, sum(values) / len(values), weight=len(values))

    def is_due(self, step: int, elapsed: float, now: bool) -> bool:
        """The last step's row waits for the end, when all statistics are in."""
        if step <= self._previous[0]:
            return False
        return now or (step < self._last_step and self._schedule.is_due(step, elapsed))

    def take(self, step: int, elapsed: float) -> tuple[dict[str, float], dict[str, float]]:
        """A row, and the mean return and length of the games since the last one."""
        (earlier, then), self._previous = self._previous, (step, elapsed)
        self._schedule.restart(step, elapsed)
        self._latest |= self._statistics.take_means()
        speed = (step - earlier) / (elapsed - then) if elapsed > then else math.nan
        cells = step, round(elapsed, 3), round(speed, 1), _learning_rate(self._agent)
        means = {name: float(f"{value:.6g}") for name, value in self._latest.items()}
        return dict(zip(_COLUMNS, cells, strict=True)) | means, self._games.take_means()


def _learning_rate(agent: Agent) -> float:
    parts = [getattr(agent, name) for name in agent.saved_attributes]
    groups = [group for part in parts for group in getattr(part, "param_groups", [])]
    return float(groups[0].get("lr", math.nan)) if groups else math.nan
