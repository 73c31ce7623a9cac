"""A run's settings. The trainers' keywords, all flags and run.toml derive from them."""

import dataclasses
import math
import multiprocessing
import sys
from collections.abc import Sequence
from typing import Literal

from asyncrl.checks import MAX_ACTORS, MAX_WORKERS, check_length
from asyncrl.config.settings import ANY, declared, setting

_RESTARTS_ON_RAY = 3
# In-process training has no use for these.
FOR_WORKERS = (
    "processes",
    "envs_per_worker",
    "synchronous",
    "ray",
    "start_method",
    "stall_timeout",
    "max_restarts",
    "random_seeds",
    "profile",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of a run. Each checkpoint records them, under these names.

    They are keywords of `train_agent_async`, whose `help` describes each.
    """

    steps: int = setting(80_000_000, "the step to end at, such as 1e6")
    step_offset: int = setting(0, "the steps that were already taken", 0, flag=None)
    max_updates: int | None = setting(None, "for DQN: end after this many updates")
    successful_score: float | None = setting(
        None, "end when an evaluation's mean reaches this", ANY
    )
    max_episode_len: int | None = setting(None, "cut episodes off at this many steps")

    processes: int | None = setting(
        None, "how many workers play", 1, MAX_WORKERS, shown="one a core, or one a CPU on Ray"
    )
    envs_per_worker: int = setting(1, "envs that each worker plays", 1, 256)
    synchronous: bool = setting(False, "make one update from all workers' rollouts, as A2C does")
    ray: str | None = setting(
        None, "play on Ray: the head's host:port, auto, or local", metavar="ADDRESS"
    )
    start_method: str = setting(
        "fork" if sys.platform == "linux" else "spawn",  # macOS's system libraries forbid a fork.
        "fork, spawn or forkserver",
        flag=None,
    )
    random_seeds: Sequence[int] | None = setting(
        None, "one for each worker", 0, shown="from set_random_seed", flag=None
    )

    eval_interval: int | None = setting(1_000_000, "steps between evaluations")
    eval_seconds: float | None = setting(None, "evaluate this often too", 0.01, metavar="S")
    eval_n_episodes: int | None = setting(10, "games in an evaluation")
    eval_n_steps: int | None = setting(None, "steps in an evaluation, in place of a count of games")
    eval_max_episode_len: int | None = setting(
        None, "cut an evaluation's episodes off here", shown="as in training", flag=None
    )
    save_best_so_far_agent: bool = setting(True, "keep the best weights in best/", flag=None)

    checkpoint_seconds: float | None = setting(300, "time between checkpoints", 0.01, metavar="S")
    checkpoint_freq: int | None = setting(None, "save at each multiple of this step too")
    keep_checkpoints: int = setting(3, "how many checkpoints to keep")
    mirror: str | None = setting(
        None, "copy the run to this fsspec URL, such as s3://bucket/run", metavar="URL"
    )
    stall_timeout: float | None = setting(
        600, "a worker that takes no step for this long has crashed", 0.01, metavar="S"
    )
    max_restarts: int | None = setting(
        None, "how many crashed workers to replace", 0, shown=f"0; {_RESTARTS_ON_RAY} on Ray"
    )

    use_tensorboard: bool = setting(False, "log for TensorBoard too")
    track: Literal["mlflow"] | None = setting(None, "log settings, curves and the policy there too")
    profile: bool = setting(False, "print where a step's time goes, and write profile-<worker>.out")

    def __post_init__(self) -> None:
        for name, declaration in declared(type(self)).items():
            if name == "processes" and self.ray is not None:
                declaration = dataclasses.replace(declaration, highest=MAX_ACTORS)
            if (value := getattr(self, name)) is not None or not declaration.is_optional:
                object.__setattr__(self, name, declaration.check(name, value))
        if self.step_offset > self.steps:
            raise ValueError(
                f"step_offset is {self.step_offset}; keep it within {self.steps} steps."
            )
        if self.evaluates:
            check_length("eval_n_steps", self.eval_n_steps, "eval_n_episodes", self.eval_n_episodes)
        elif self.successful_score is not None:
            raise ValueError(
                "successful_score needs evaluations; set eval_interval or eval_seconds."
            )
        if self.random_seeds is not None and len(self.random_seeds) < (self.processes or 1):
            raise ValueError(
                f"random_seeds has {len(self.random_seeds)} seeds; "
                f"give one for each of the {self.processes or 1} processes."
            )
        if self.synchronous and self.max_restarts:
            raise ValueError(
                f"max_restarts is {self.max_restarts}, but a synchronous run cannot replace a "
                "worker. Leave it at 0, and resume the run after a crash."
            )
        for name in ("synchronous", "profile"):
            if self.ray is not None and getattr(self, name):
                raise ValueError(f"{name} is for one machine; leave it off, or leave ray out.")
        if self.start_method not in (known := multiprocessing.get_all_start_methods()):
            raise ValueError(f"start_method is {self.start_method!r}; use one of {known}.")

    @property
    def workers(self) -> int:
        """The workers on this machine. On Ray that is one, the gateway to the actors."""
        return 1 if self.ray is not None else self.processes or 1

    @property
    def restarts(self) -> int:
        if self.max_restarts is None:
            return 0 if self.ray is None else _RESTARTS_ON_RAY
        return self.max_restarts

    @property
    def evaluates(self) -> bool:
        return self.eval_interval is not None or self.eval_seconds is not None

    def seed_of(self, worker: int) -> int:
        """On Ray there may be more actors than seeds, as nodes join."""
        assert self.random_seeds
        return self.random_seeds[worker % len(self.random_seeds)]

    def is_success(self, score: float) -> bool:
        target = self.successful_score
        return target is not None and math.isfinite(score) and score >= target
