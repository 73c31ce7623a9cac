"""What a callback is told."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.agents import Agent


@dataclasses.dataclass(kw_only=True)
class Run:
    """One callback's view of a run. The trainer brings it up to date before each call.

    Attributes:
        agent: The caller's agent, which holds the weights as they are trained.
        evaluates: Whether the run has evaluations.
        step, episodes, elapsed: The run's totals, over all resumes.
        saved: This callback's own. The tensors and plain values that it puts here are in
            each checkpoint, and come back on a resume.
        stop_reason: Why the run ends. None until that is known.
        cut_short: Whether a failure or a signal ended it.
    """

    agent: Agent
    outdir: Path
    logger: logging.Logger
    evaluates: bool
    step: int = 0
    episodes: int = 0
    elapsed: float = 0.0
    saved: dict[str, Any] = dataclasses.field(default_factory=dict)
    stop_reason: str | None = None
    cut_short: bool = False


class EpisodeStart(NamedTuple):
    """`info` has the numbers in what the env's `reset` returned."""

    step: int
    worker: int
    info: dict[str, float]


class Episode(NamedTuple):
    """A row of episodes.csv, the env's verdict if it gave one, and its last `info`'s numbers."""

    step: int
    elapsed: float
    worker: int
    score: float
    length: int
    success: bool | None
    info: dict[str, float]


class Evaluation(NamedTuple):
    """`stats` is as from `eval_performance`. `info` has the means over the games' last `info`."""

    step: int
    elapsed: float
    mean: float
    is_best: bool
    stats: dict[str, float]
    info: dict[str, float]
