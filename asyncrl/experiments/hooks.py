"""Hooks. Any callable with the right arguments will do; the base classes document them."""

import abc
from collections.abc import Callable
from typing import Any

from asyncrl.checks import whole_number


class StepHook(abc.ABC):
    """Called as `hook(env, agent, step)` after each global step, in the worker that took it.

    Any callable with these arguments will do.
    """

    @abc.abstractmethod
    def __call__(self, env: Any, agent: Any, step: int) -> None: ...


class EvaluationHook(abc.ABC):
    """Called after each evaluation, in the worker that played it.

    Any callable will do that takes the keywords `env`, `agent`, `evaluator`, `step`, `eval_stats`,
    `agent_stats` and `env_stats`. `agent` is the worker's training agent, and `evaluator` the
    frozen copy that played.
    """

    @abc.abstractmethod
    def __call__(
        self,
        env: Any,
        agent: Any,
        evaluator: Any,
        step: int,
        eval_stats: dict[str, float],
        agent_stats: list[tuple[str, float]],
        env_stats: list[tuple[str, float]],
    ) -> None: ...


class LinearInterpolationHook(StepHook):
    """Call `setter(env, agent, value)` with a value that moves linearly with the step.

    It is `start_value` at step 1, and `stop_value` from `total_steps` on.
    """

    def __init__(
        self,
        total_steps: int,
        start_value: float,
        stop_value: float,
        setter: Callable[[Any, Any, float], None],
    ) -> None:
        self.total_steps = whole_number("total_steps", total_steps)
        self.start_value, self.stop_value, self.setter = start_value, stop_value, setter

    def __call__(self, env: Any, agent: Any, step: int) -> None:
        if step >= self.total_steps:
            value = self.stop_value
        else:
            fraction = (step - 1) / (self.total_steps - 1) if step > 1 else 0.0
            value = self.start_value + (self.stop_value - self.start_value) * fraction
        self.setter(env, agent, value)
