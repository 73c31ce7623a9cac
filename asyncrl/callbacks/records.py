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
        outdir, logger: The run's folder and its logger.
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
    """A training env was reset for a new game.

    Attributes:
        step, worker: The global step, and the index of the worker that plays the env.
        info: The numbers in the `info` that `reset` returned.
    """

    step: int
    worker: int
    info: dict[str, float]


class Episode(NamedTuple):
    """A training game that has ended.

    Attributes:
        step, elapsed, worker, score, length: Its row of episodes.csv.
        success: The env's `info["is_success"]` or `info["success"]`. None if it gave neither.
        info: The numbers in the game's last `info`.
    """

    step: int
    elapsed: float
    worker: int
    score: float
    length: int
    success: bool | None
    info: dict[str, float]


class Evaluation(NamedTuple):
    """An evaluation that has its row in scores.txt.

    Attributes:
        step, elapsed: When the weights were frozen, in steps and in seconds of training.
        mean: The games' mean score.
        is_best: Whether that is the run's highest so far.
        stats: What `experiments.eval_performance` returns.
        info: For each number in the games' last `info`, its mean.
    """

    step: int
    elapsed: float
    mean: float
    is_best: bool
    stats: dict[str, float]
    info: dict[str, float]
