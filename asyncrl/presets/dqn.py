"""DQN's parts, from plain options."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl import explorers
from asyncrl.bounds import Bounds
from asyncrl.checks import one_of, real_number, whole_number
from asyncrl.replay_buffers import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from asyncrl.typed import convert, typed

MEMORIES = ("lstm", "mqn", "rmqn")
_NOISE_OF_RANGE = 0.2
_LR_FOR_IMITATION = 3e-4  # At the usual rate, what was shown is now and then unlearned.


@typed
@dataclasses.dataclass(frozen=True, kw_only=True)
class DqnOptions:
    """The settings of `make_agent("dqn", ...)` that choose parts. docs/dqn.md lists them."""

    dueling: bool = False
    c51: tuple[float, float] | None = None
    memory: str | None = None
    prioritized: bool | None = None
    num_steps: int | None = None
    replay_capacity: int = 200_000
    start_epsilon: float = 1.0
    final_epsilon: float = 0.05
    final_exploration_steps: int = 10_000

    def __post_init__(self) -> None:
        if self.memory is not None:
            one_of("memory", self.memory, *MEMORIES)
        whole_number("replay_capacity", self.replay_capacity)
        whole_number("final_exploration_steps", self.final_exploration_steps, 0)
        real_number("final_epsilon", self.final_epsilon, 0, 1)

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> "DqnOptions":
        names = [field.name for field in dataclasses.fields(cls) if field.name in settings]
        return cls(**{name: settings.pop(name) for name in names})

    def network(self) -> dict[str, Any]:
        c51 = None if self.c51 is None else [float(bound) for bound in self.c51]
        return {"dueling": self.dueling, "c51": c51, "memory": self.memory}

    def parts(self, actions: gym.Space[Any], settings: dict[str, Any]) -> dict[str, Any]:
        """For DQN's constructor. `hindsight=True` in `settings` becomes the usual kind."""
        if isinstance(hindsight := settings.get("hindsight"), int | str):
            settings["hindsight"] = Hindsight() if convert("hindsight", hindsight, bool) else None
        # Longer returns learn faster, but follow actions that were meant for another goal.
        imitates = settings.get("demonstrations") is not None
        is_aided = settings.get("hindsight") or imitates
        usual_steps = 1 if is_aided or isinstance(actions, gym.spaces.Box) else 3
        # Drawn uniformly, a few demonstrations are soon drowned out.
        is_prioritized = imitates if self.prioritized is None else self.prioritized
        kind = PrioritizedReplayBuffer if is_prioritized else ReplayBuffer
        steps = usual_steps if self.num_steps is None else self.num_steps
        buffer = kind(self.replay_capacity, num_steps=steps)
        parts = {"replay_buffer": buffer, "explorer": self._explorer(actions)}
        return parts | ({"lr": _LR_FOR_IMITATION} if imitates else {})

    def _explorer(self, actions: Any) -> explorers.Explorer:
        if isinstance(actions, gym.spaces.Box):
            span = Bounds.of(actions.low, actions.high).span.astype(np.float32)
            return explorers.AdditiveOU(sigma=_NOISE_OF_RANGE * span)
        epsilons = self.start_epsilon, self.final_epsilon, self.final_exploration_steps
        return explorers.LinearDecayEpsilonGreedy(*epsilons, gym.spaces.Discrete(actions.n).sample)
