"""What a run was asked to do, checked before anything starts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.agents.actor_learner import LearnerPlan
from asyncrl.checks import require_env_maker, require_step_hook
from asyncrl.config import RunConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that all workers get."""

    settings: RunConfig
    agent: Agent
    make_agent: Callable[[int], Agent] | None = None
    make_env: Callable[[int, bool], Any]
    step_hooks: Sequence[Callable[..., None]]
    evaluation_hooks: Sequence[Callable[..., None]]
    in_process: bool = False
    has_callbacks: bool = False  # They stay with the supervisor, but need more from the workers.
    reports_starts: bool = False
    remote_actors: int = 0  # In an actor on Ray: how many of them there are.
    learner_plan: LearnerPlan = dataclasses.field(default_factory=LearnerPlan)

    @property
    def has_learner(self) -> bool:
        """Whether one more process, after the workers, does all the updates."""
        return self.settings.ray is not None or (self.agent.needs_learner and not self.in_process)

    @property
    def sends_rollouts(self) -> bool:
        """Whether the learner gets its experience as rollouts, and not in a shared replay."""
        shares_replay = self.settings.ray is None and self.agent.shared_replay() is not None
        return self.has_learner and not shares_replay

    @property
    def forks(self) -> bool:
        return self.settings.start_method == "fork" and not self.in_process

    @property
    def process_count(self) -> int:
        return (self.remote_actors or self.settings.workers) + self.has_learner

    def name(self, index: int) -> str:
        if index == self.settings.workers:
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
        if self.settings.synchronous and not self.agent.round_length():
            raise ValueError(
                f"{type(self.agent).__name__} makes its own updates, so it cannot be synchronous. "
                "Use A3C, ACER or an asynchronous Q-learning agent."
            )
        if self.settings.max_updates and not self.agent.counts_updates:
            raise ValueError(
                f"max_updates is {self.settings.max_updates}, but only DQN counts its updates. "
                "Limit the steps instead."
            )
        workers = self.settings.processes
        if (n_actors := self.learner_plan.n_actors) not in (None, workers):
            raise ValueError(
                f"processes is {workers}, but the agent was set up for {n_actors} "
                "actors. Give both the same number."
            )
        require_env_maker(self.make_env)
        for hook in [*self.step_hooks, *self.evaluation_hooks]:
            if not callable(hook):
                raise TypeError(f"The hook {hook!r} cannot be called; pass a function.")
        for hook in self.step_hooks:
            require_step_hook(hook)

    def _check_for_ray(self) -> None:
        if not self.agent.can_act_remotely:
            raise ValueError(
                f"{type(self.agent).__name__} cannot run on Ray: its workers all write to one "
                "model in shared memory, which does not cross machines. Use IMPALA, which takes "
                "A3C's model and corrects for the lag; or DQN or ACER."
            )
