"""Hindsight experience replay (Andrychowicz et al. 2017, Algorithm 1)."""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncrl.checks import require_function, whole_number
from asyncrl.episodes import env_attribute
from asyncrl.errors import MisfitError
from asyncrl.replay_buffers.episode import in_order
from asyncrl.replay_buffers.uniform import ReplayBuffer, Step
from asyncrl.trees import leaves, map_leaves
from asyncrl.typed import typed

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_Judge = Callable[[Any, Any, Any], Any]
_logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What a step led to."""

    achieved: Any
    desired: Any
    info: Mapping[str, Any]


class Relabelled(NamedTuple):
    """The steps from `start` on, had the goal been what the step `goal` achieved."""

    start: int
    goal: int
    rewards: list[float]
    terminal: bool


@typed
class Hindsight:
    """When an episode ends, store each step again with goals that the episode did achieve.

    Observations are dicts with an "achieved_goal" and a "desired_goal".

    Args:
        strategy: A goal is one achieved at or after the step ("future"), at any step
            ("episode"), or at the last ("final", which gives one goal).
        n_goals: How many more copies of each step to store.
        compute_reward, compute_terminated: Called as (achieved goal, desired goal, info), for one
            step. They default to the env's methods. Without the second, an episode ends for
            every goal where it did for the real one.
    """

    def __init__(
        self,
        strategy: Literal["future", "episode", "final"] = "future",
        n_goals: int = 4,
        compute_reward: _Judge | None = None,
        compute_terminated: _Judge | None = None,
    ) -> None:
        self.strategy = strategy
        self.n_goals = whole_number("n_goals", n_goals, 1, 1000)
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        for name in ("compute_reward", "compute_terminated"):
            if (function := getattr(self, name)) is not None:
                require_function(name, function, "achieved", "goal", "info")
        self._has_warned = False

    def for_env(self, env: Any, obs: Any) -> "Hindsight":
        """A copy that has this env's methods. Raises MisfitError unless the env has goals."""
        bound = copy.copy(self)
        for name in ("compute_reward", "compute_terminated"):
            setattr(bound, name, getattr(self, name) or env_attribute(env, name))
        bound.check_observation(obs)
        return bound

    def check_observation(self, obs: Any) -> None:
        if not isinstance(obs, Mapping) or not {ACHIEVED, DESIRED} <= obs.keys():
            raise MisfitError(
                f"Hindsight needs observations that are dicts with {ACHIEVED!r} and {DESIRED!r}. "
                "Use a goal env, and leave flattening to phi."
            )
        achieved, desired = (map_leaves(np.shape, obs[key]) for key in (ACHIEVED, DESIRED))
        if achieved != desired:
            raise MisfitError(
                f"The {ACHIEVED} has shape {achieved} and the {DESIRED} {desired}; make them alike."
            )
        if self.compute_reward is None:
            raise MisfitError(
                "Hindsight has no compute_reward(achieved_goal, desired_goal, info). Give the env "
                "that method, or pass the function to Hindsight."
            )

    def _relabel(
        self, outcomes: list[Outcome], terminated: bool, horizon: int
    ) -> Iterator[Relabelled]:
        """Each runs for `horizon` steps, or until it is terminal or the episode is over."""
        reward_of, is_end, last = self.compute_reward, self.compute_terminated, len(outcomes) - 1
        assert reward_of is not None
        # An end that the goal did not bring about, such as a fall, comes with every goal.
        always_ends = terminated and not (is_end and is_end(*outcomes[last]))
        for start in range(last + 1):
            for source in self._choose_goals(start, last):
                goal, rewards, terminal = outcomes[source].achieved, [], False
                for t in range(start, min(start + horizon, last + 1)):
                    achieved, _, info = outcomes[t]
                    rewards.append(np.asarray(reward_of(achieved, goal, info), float).item())
                    terminal = (always_ends and t == last) or bool(
                        is_end and is_end(achieved, goal, info)
                    )
                    if terminal:
                        break
                yield Relabelled(start, source, rewards, terminal)

    def _choose_goals(self, start: int, last: int) -> list[int]:
        if self.strategy == "final":
            return [last]
        first = start if self.strategy == "future" else 0
        return random.choices(range(first, last + 1), k=self.n_goals)

    def store_copies(
        self, buffer: ReplayBuffer, steps: list[Step], outcomes: list[Outcome], terminated: bool
    ) -> None:
        """The copies share every frame but the goal's with `steps`, which the buffer holds."""
        self._check_reward(steps[-1].reward, outcomes[-1])
        store = buffer.find_store()
        assert store is not None
        structure = store.layout.structure
        places = (structure[0] if isinstance(structure, tuple) else structure)[DESIRED]
        goals: dict[int, dict[int, Any]] = {}
        for start, source, rewards, terminal in self._relabel(outcomes, terminated, buffer.horizon):
            if not math.isfinite(sum(rewards)):
                raise FloatingPointError(f"compute_reward gave {rewards}; make it finite.")
            if source not in goals:
                pairs = zip(
                    leaves(places), in_order(places, outcomes[source].achieved), strict=True
                )
                goals[source] = {i: store.put_field(i, value) for i, value in pairs}
            pairs = zip(steps[start : start + len(rewards)], rewards, strict=True)
            copies = [_with_goal(x, reward, goals[source]) for x, reward in pairs]
            buffer.put_transition(copies, terminal)

    def _check_reward(self, paid: float, outcome: Outcome) -> None:
        assert self.compute_reward is not None
        computed = np.asarray(self.compute_reward(*outcome), float).item()
        if not self._has_warned and not math.isclose(paid, computed, rel_tol=1e-4, abs_tol=1e-6):
            self._has_warned = True
            _logger.warning(
                "The env paid %g where compute_reward gives %g. If a wrapper changes rewards, "
                "pass Hindsight a compute_reward that does the same.",
                *(paid, computed),
            )


def _with_goal(step: Step, reward: float, goal: dict[int, Any]) -> Step:
    state = [goal.get(i, serials) for i, serials in enumerate(step.state)]
    next_state = [goal.get(i, serials) for i, serials in enumerate(step.next_state)]
    return Step(state, step.action, reward, next_state, step.next_legal)
