"""Calls a run's callbacks, and keeps what they save."""

import collections
import dataclasses
import difflib
import inspect
import io
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch

from asyncrl.callbacks import Budget, Callback, Run, StopRun
from asyncrl.checks import real_number, whole_number
from asyncrl.experiments.job import Job
from asyncrl.experiments.store.checkpoints import RunState
from asyncrl.storage.saved_agent import encode_state

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


class Totals(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def episodes(self) -> int: ...
    @property
    def elapsed(self) -> float: ...


@dataclasses.dataclass
class _Entry:
    callback: Callback
    key: str  # Of its saved state.
    run: Run
    every_steps: int | None
    every_seconds: float | None
    next_step: int = 0
    next_second: float = 0.0
    has_failed: bool = False


class Dispatcher:
    """What a callback raises is noted here, so that the run can end in good order.

    Attributes:
        last_step: The lowest of the budgets' steps.
        failure: The first exception.
    """

    def __init__(
        self, callbacks: Iterable[Callback], job: Job, outdir: Path, logger: logging.Logger
    ) -> None:
        self._logger = logger
        self._entries: list[_Entry] = []
        self._saved: dict[str, dict[str, Any]] = {}
        self._totals: Totals | None = None
        self.stop_reason: str | None = None
        self.failure: Exception | None = None
        callbacks, evaluates = _checked(callbacks), job.settings.evaluates
        counts: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            callback.check_run(evaluates, job.settings.save_best_so_far_agent)
            counts[name := type(callback).__name__] += 1
            run = Run(agent=job.agent, outdir=outdir, logger=logger, evaluates=evaluates)
            key = f"{name}-{counts[name]}"
            self._entries.append(_Entry(callback, key, run, *_periods(callback)))
        budgets = [x.steps for x in callbacks if isinstance(x, Budget) and x.steps]
        self.last_step = min([job.settings.steps, *budgets])
        self.counts_steps = any(entry.every_steps for entry in self._entries)
        self.wants_starts = any(_overrides(x, "on_episode_start") for x in callbacks)
        self.wants_ends = any(_overrides(x, "on_episode_end") for x in callbacks)

    def __len__(self) -> int:
        return len(self._entries)

    def start(self, totals: Totals, saved: bytes) -> None:
        self._totals = totals
        self._saved = torch.load(io.BytesIO(saved), weights_only=True) if saved else {}
        for entry in self._entries:
            entry.run.saved = self._saved.get(entry.key, {})
            if steps := entry.every_steps:
                entry.next_step = (totals.step // steps + 1) * steps
            if seconds := entry.every_seconds:
                entry.next_second = _next_multiple(totals.elapsed, seconds)
        self.tell("on_run_start")
        self.encode()  # What cannot be saved is better found now than at the first checkpoint.

    def tell(self, event: str, *details: Any) -> None:
        for entry in self._entries:
            if not entry.has_failed:
                self._call(entry, event, *details)

    def tick(self) -> None:
        """Call those whose steps or seconds have come."""
        assert self._totals
        step, elapsed = self._totals.step, self._totals.elapsed
        for entry in self._entries:
            while entry.every_steps and entry.next_step <= step and not entry.has_failed:
                self._call(entry, "on_steps", entry.next_step)
                entry.next_step += entry.every_steps
            if entry.every_seconds and entry.next_second <= elapsed and not entry.has_failed:
                entry.next_second = _next_multiple(elapsed, entry.every_seconds)
                self._call(entry, "on_seconds")

    def stop(self, reason: str) -> None:
        """The first reason holds."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self._logger.info("Stopping: %s.", reason.rstrip("."))

    def end(self, reason: str, cut_short: bool) -> None:
        self.stop_reason = reason
        for entry in self._entries:
            entry.run.cut_short = cut_short
            self._call(entry, "on_run_end")

    def replay_end(self, state: RunState) -> None:
        """For a run that is already complete, so that its callbacks still have their effect."""
        reason = self.stop_reason = "it was already complete"
        self.start(state, state.callbacks)
        self.end(reason, cut_short=self.failure is not None)
        if self.failure:
            raise self.failure

    def encode(self) -> bytes:
        """The states of these callbacks, and of any that only earlier calls had."""
        self._saved |= {entry.key: entry.run.saved for entry in self._entries}
        states = {key: state for key, state in self._saved.items() if state}
        try:
            return encode_state("callbacks", states) if states else b""
        except (TypeError, FloatingPointError) as error:
            self.failure = self.failure or error  # The weights are still saved, with the rest.
            return encode_state("callbacks", {k: x for k, x in states.items() if _is_savable(x)})

    def _call(self, entry: _Entry, event: str, *details: Any) -> None:
        run, totals = entry.run, self._totals
        assert totals
        run.step, run.episodes, run.elapsed = totals.step, totals.episodes, totals.elapsed
        run.stop_reason = self.stop_reason
        try:
            getattr(entry.callback, event)(run, *details)
        except StopRun as stop:
            self.stop(str(stop))
        except Exception as error:
            entry.has_failed, self.failure = True, self.failure or error


def _checked(callbacks: Any) -> list[Callback]:
    if not isinstance(callbacks, Iterable):
        raise TypeError(f"callbacks is {callbacks!r}; pass a list of them.")
    callbacks = list(callbacks)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"The callback {callback!r} is not an instance of asyncrl.callbacks.Callback. "
                "Pass one, or pass a function as a step hook."
            )
        _require_known_events(callback)
    return callbacks


def _require_known_events(callback: Callback) -> None:
    """A method of the user's own may start with "on_" too, if it is unlike any event."""
    unused = [event for event in _EVENTS if not _overrides(callback, event)]
    for name, _ in inspect.getmembers(type(callback), callable):
        if name.lstrip("_").startswith("on_") and name not in _EVENTS:
            near = difflib.get_close_matches(name, unused, n=1, cutoff=0.85)
            if unused == _EVENTS or near:
                raise ValueError(
                    f"{type(callback).__name__}.{name} would never be called; use "
                    f"{near[0] if near else 'one of ' + ', '.join(_EVENTS)}."
                )


def _periods(callback: Callback) -> tuple[int | None, float | None]:
    name, steps, seconds = type(callback).__name__, callback.every_steps, callback.every_seconds
    for unit, period in [("steps", steps), ("seconds", seconds)]:
        if period is None and _overrides(callback, f"on_{unit}", Budget):
            raise ValueError(f"{name}.on_{unit} would never be called; set its every_{unit}.")
    return (
        None if steps is None else whole_number(f"{name}.every_steps", steps),
        None if seconds is None else real_number(f"{name}.every_seconds", seconds, 0.01),
    )


def _overrides(callback: Callback, event: str, *known: type[Callback]) -> bool:
    method = getattr(getattr(callback, event), "__func__", None)
    return method not in [getattr(kind, event) for kind in (Callback, *known)]


def _next_multiple(seconds: float, period: float) -> float:
    return (math.floor(seconds / period) + 1) * period


def _is_savable(state: dict[str, Any]) -> bool:
    try:
        encode_state("", state)
    except (TypeError, FloatingPointError):
        return False
    return True
