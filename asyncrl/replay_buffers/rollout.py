"""What an actor sends to a learner that shares no replay with it."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from asyncrl.replay_buffers.episode import Episode


class Rollout(NamedTuple):
    steps: Episode  # A few in a row. Its `behaviour` is what the algorithm needs of the actor.
    env: Hashable  # Tells its env from all others of the run.
    reset: bool  # Its episode was cut off after it.
    version: int  # The updates that the acting weights had had.
    memory: Any = None  # The recurrent state before it.
    infos: list[Any] | None = None
    goes_on: bool = False  # It follows the last rollout that the learner got from this env.


class Outbox(Protocol):
    @property
    def version(self) -> int:
        """That of the weights that the actor has now."""

    def send(self, rollout: Rollout) -> None:
        """May wait for the learner."""
