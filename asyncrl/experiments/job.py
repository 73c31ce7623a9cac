"""What a run was asked to do, checked before anything starts."""

import dataclasses
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.agents import ACER, DQN, IMPALA, Agent
from asyncrl.agents.dqn_progress import LearnerPlan
from asyncrl.agents.rollout_agent import RolloutAgent
from asyncrl.checks import MAX_WORKERS, real_number, require_env_maker, whole_number
from asyncrl.experiments.evaluation import check_length

_WHOLE_NUMBERS = {
    "processes": (1, MAX_WORKERS),
    "envs_per_worker": (1, 256),
    "steps": (1,),
    "step_offset": (0,),
    "max_restarts": (0,),
    "keep_checkpoints": (1,),
}
_OPTIONAL_COUNTS = (
    "eval_interval",
    "max_episode_len",
    "eval_max_episode_len",
    "checkpoint_freq",
    "max_updates",
)
_OPTIONAL_SECONDS = ("eval_seconds", "checkpoint_seconds", "stall_timeout")


@dataclasses.dataclass(kw_only=True)
class Settings:
    """The plain arguments of a training call. Each checkpoint records them."""

    processes: int = 1
    envs_per_worker: int = 1
    synchronous: bool = False
    steps: int
    step_offset: int
    max_updates: int | None = None
    eval_interval: int | None
    eval_seconds: float | None = None
    eval_n_steps: int | None
    eval_n_episodes: int | None
    max_episode_len: int | None
    eval_max_episode_len: int | None = None
    successful_score: float | None
    save_best_so_far_agent: bool
    use_tensorboard: bool
    profile: bool = False
    random_seeds: Sequence[int]
    checkpoint_freq: int | None
    checkpoint_seconds: float | None
    keep_checkpoints: int
    stall_timeout: float | None = None
    max_restarts: int = 0
    start_method: str = "spawn"
    ray: str | None = None  # With an address, the one worker is the gateway to the actors.
    actors: int | None = None  # On Ray. None: one for each of the cluster's CPUs.

    def __post_init__(self) -> None:
        for name, bounds in _WHOLE_NUMBERS.items():
            setattr(self, name, whole_number(name, getattr(self, name), *bounds))
        for name in _OPTIONAL_COUNTS:
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        for name in _OPTIONAL_SECONDS:
            if getattr(self, name) is not None:
                setattr(self, name, real_number(name, getattr(self, name), 0.01))
        if self.successful_score is not None:
            real_number("successful_score", self.successful_score, -math.inf)
        if self.step_offset > self.steps:
            raise ValueError(
                f"step_offset is {self.step_offset}; keep it within {self.steps} steps."
            )
        if self.evaluates:
            self.eval_n_steps, self.eval_n_episodes = check_length(
                "eval_n_steps", self.eval_n_steps, "eval_n_episodes", self.eval_n_episodes
            )
        elif self.successful_score is not None:
            raise ValueError(
                "successful_score needs evaluations; set eval_interval or eval_seconds."
            )
        if self.ray is not None and (not isinstance(self.ray, str) or not self.ray.strip()):
            raise ValueError(f"ray is {self.ray!r}; use 'local', 'auto' or the head's 'host:port'.")
        self.random_seeds = [whole_number("A random seed", s, 0) for s in self.random_seeds]
        if len(self.random_seeds) < (workers := self.actors or self.processes):
            raise ValueError(
                f"random_seeds has {len(self.random_seeds)} seeds; "
                f"give one for each of the {workers} processes."
            )
        if self.synchronous and self.max_restarts:
            raise ValueError(
                f"max_restarts is {self.max_restarts}, but a synchronous run cannot replace a "
                "worker. Leave it at 0, and resume the run after a crash."
            )
        if self.start_method not in (known := multiprocessing.get_all_start_methods()):
            raise ValueError(f"start_method is {self.start_method!r}; use one of {known}.")

    @property
    def evaluates(self) -> bool:
        return self.eval_interval is not None or self.eval_seconds is not None

    def is_success(self, score: float) -> bool:
        target = self.successful_score
        return target is not None and math.isfinite(score) and score >= target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that all workers get."""

    settings: Settings
    agent: Agent
    make_agent: Callable[[int], Agent] | None = None
    make_env: Callable[[int, bool], Any]
    step_hooks: Sequence[Callable[..., None]]
    evaluation_hooks: Sequence[Callable[..., None]]
    in_process: bool = False
    has_callbacks: bool = False  # They stay with the supervisor, but need more from the workers.
    reports_starts: bool = False
    learner_plan: LearnerPlan = dataclasses.field(default_factory=LearnerPlan)

    @property
    def has_learner(self) -> bool:
        """Whether one more process, after the workers, does all the updates."""
        return self.sends_rollouts or (isinstance(self.agent, DQN) and not self.in_process)

    @property
    def sends_rollouts(self) -> bool:
        """Whether the learner gets its experience as rollouts, and not in a shared replay."""
        is_impala = isinstance(self.agent, IMPALA)
        return self.settings.ray is not None or (is_impala and not self.in_process)

    @property
    def forks(self) -> bool:
        return self.settings.start_method == "fork" and not self.in_process

    @property
    def process_count(self) -> int:
        return self.settings.processes + self.has_learner

    def name(self, index: int) -> str:
        if index == self.settings.processes:
            return "The learner"
        return f"Worker {index}" if self.settings.ray is None else "Ray"

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            raise TypeError(f"agent is {self.agent!r}; pass an asyncrl agent, or make_agent.")
        if self.settings.ray is not None:
            self._check_for_ray()
        if self.has_learner and not hasattr(os, "pwrite"):
            raise ValueError(
                f"{type(self.agent).__name__}'s actors reach its learner through shared files, "
                "which Windows lacks. Train in one process, with --mode in-process or "
                "train_agent_with_evaluation, or use WSL."
            )
        if self.settings.synchronous and (
            self.has_learner or not isinstance(self.agent, RolloutAgent)
        ):
            raise ValueError(
                f"{type(self.agent).__name__} makes its own updates, so it cannot be synchronous. "
                "Use A3C, ACER or an asynchronous Q-learning agent."
            )
        if self.settings.max_updates and not isinstance(self.agent, DQN):
            raise ValueError(
                f"max_updates is {self.settings.max_updates}, but only DQN counts its updates. "
                "Limit the steps instead."
            )
        workers = self.settings.processes if self.settings.ray is None else self.settings.actors
        if (n_actors := self.learner_plan.n_actors) not in (None, workers):
            raise ValueError(
                f"processes is {workers}, but the agent was set up for {n_actors} "
                "actors. Give both the same number."
            )
        require_env_maker(self.make_env)
        for hook in [*self.step_hooks, *self.evaluation_hooks]:
            if not callable(hook):
                raise TypeError(f"The hook {hook!r} cannot be called; pass a function.")
            if not self.in_process and not getattr(hook, "support_train_agent_async", True):
                raise ValueError(f"{hook!r} does not support train_agent_async; leave it out.")

    def _check_for_ray(self) -> None:
        if not isinstance(self.agent, IMPALA | DQN | ACER):
            raise ValueError(
                f"{type(self.agent).__name__} cannot run on Ray: its workers all write to one "
                "model in shared memory, which does not cross machines. Use IMPALA, which takes "
                "A3C's model and corrects for the lag; or DQN or ACER."
            )
        for name in ("synchronous", "profile"):
            if getattr(self.settings, name):
                raise ValueError(f"{name} is for one machine; leave it off, or leave ray out.")


def default_start_method() -> str:
    """Forking is quickest and shares the most memory, but macOS's system libraries forbid it."""
    return "fork" if sys.platform == "linux" else "spawn"
