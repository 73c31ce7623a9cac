"""ACER's and DQN's replay, exploration and heads, from plain options."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl import explorers
from asyncrl.bounds import Bounds
from asyncrl.checks import one_of, real_number, whole_number
from asyncrl.replay_buffers import (
    EpisodicReplayBuffer,
    Hindsight,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from asyncrl.typed import convert, typed

MEMORIES = ("lstm", "mqn", "rmqn")
EXPLORERS = ("epsilon-greedy", "per-actor", "boltzmann", "parameter-noise")
_NOISE_OF_RANGE = 0.2
_LR_FOR_IMITATION = 3e-4  # At the usual rate, what was shown is now and then unlearned.


@typed
@dataclasses.dataclass(frozen=True, kw_only=True)
class AcerOptions:
    replay_capacity: int = 50_000  # Steps, in each worker.

    def network(self) -> dict[str, Any]:
        return {}

    def parts(self, actions: gym.Space[Any], settings: dict[str, Any]) -> dict[str, Any]:
        return {"replay_buffer": EpisodicReplayBuffer(self.replay_capacity)}


@typed
@dataclasses.dataclass(frozen=True, kw_only=True)
class DqnOptions:
    """The settings of `make_agent("dqn", ...)` that choose parts. docs/dqn.md lists them."""

    dueling: bool = False
    c51: tuple[float, float] | None = None
    memory: str | None = None
    noisy_net_sigma: float | None = None
    prioritized: bool | None = None
    betasteps: float = 2e5
    num_steps: int | None = None
    replay_capacity: int = 200_000
    start_epsilon: float = 1.0
    final_epsilon: float = 0.05
    final_exploration_steps: int = 10_000
    temperature: float = 0.01

    def __post_init__(self) -> None:
        if self.memory is not None:
            one_of("memory", self.memory, *MEMORIES)
        whole_number("replay_capacity", self.replay_capacity)
        whole_number("final_exploration_steps", self.final_exploration_steps, 0)
        real_number("final_epsilon", self.final_epsilon, 0, 1)

    def network(self) -> dict[str, Any]:
        c51 = None if self.c51 is None else [float(bound) for bound in self.c51]
        head = {"dueling": self.dueling, "c51": c51, "memory": self.memory}
        return head | {"noisy_net_sigma": self.noisy_net_sigma}

    def parts(self, actions: gym.Space[Any], settings: dict[str, Any]) -> dict[str, Any]:
        """For DQN's constructor. Words in `settings` for its parts become those parts."""
        if isinstance(hindsight := settings.get("hindsight"), int | str):
            settings["hindsight"] = Hindsight() if convert("hindsight", hindsight, bool) else None
        # Longer returns learn faster, but follow actions that were meant for another goal.
        imitates = settings.get("demonstrations") is not None
        is_aided = settings.get("hindsight") or imitates
        usual_steps = 1 if is_aided or isinstance(actions, gym.spaces.Box) else 3
        # Drawn uniformly, a few demonstrations are soon drowned out.
        is_prioritized = imitates if self.prioritized is None else self.prioritized
        steps = usual_steps if self.num_steps is None else self.num_steps
        kind: Any = PrioritizedReplayBuffer if is_prioritized else ReplayBuffer
        schedule = {"betasteps": self.betasteps} if is_prioritized else {}
        name = settings.pop("explorer") if isinstance(settings.get("explorer"), str) else None
        parts: dict[str, Any] = {
            "replay_buffer": kind(self.replay_capacity, num_steps=steps, **schedule),
            "explorer": self._explorer(actions, name and one_of("explorer", name, *EXPLORERS)),
        }
        parts |= {"scale_rewards": False} if self.c51 else {}  # Its bounds are in the env's units.
        return parts | ({"lr": _LR_FOR_IMITATION} if imitates else {})

    def _explorer(self, actions: Any, name: str | None) -> explorers.Explorer:
        epsilons = self.start_epsilon, self.final_epsilon, self.final_exploration_steps
        if name is None and self.noisy_net_sigma is not None:
            return explorers.Greedy()
        if isinstance(actions, gym.spaces.Box):
            if name:
                raise ValueError(f"explorer is {name!r}, which needs Discrete actions; drop it.")
            span = Bounds.of(actions.low, actions.high).span.astype(np.float32)
            return explorers.AdditiveOU(sigma=_NOISE_OF_RANGE * span)
        if name == "boltzmann":
            return explorers.Boltzmann(self.temperature)
        if name == "parameter-noise":
            return explorers.ParameterNoise(*epsilons)
        at_random = gym.spaces.Discrete(actions.n).sample
        if name == "per-actor":
            return explorers.PerActorEpsilonGreedy(at_random)
        return explorers.LinearDecayEpsilonGreedy(*epsilons, at_random)
