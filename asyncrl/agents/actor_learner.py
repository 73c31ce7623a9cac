"""How a run splits an agent into actors and one learner."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym

from asyncrl.replay_buffers import ReplayBuffer
from asyncrl.replay_buffers.rollout import Outbox, Rollout


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerPlan:
    """How one run's learner works. The hooks stay in the caller's process."""

    max_updates: int | None = None
    actor_update_interval: int = 8
    n_actors: int | None = None  # If given, each explores by its share of the steps.
    hooks: Sequence[Callable[[Any, int], None]] = ()  # Called as (agent, i) after update i.

    def for_workers(self) -> "LearnerPlan":
        return dataclasses.replace(self, hooks=())


class PretrainingStatus(NamedTuple):
    done: int
    total: int
    demonstrated_steps: int


class ActorLearner:
    """The part of `Agent` that the trainer uses to split it. The defaults keep it whole.

    Actors call `act` and `observe`. Their experience reaches the learner in `shared_replay` or,
    without one or across machines, as rollouts: from `send_rollouts` to `absorb_rollout`. The
    learner updates as it absorbs them, or when they make `update_if_due` true.

    Attributes:
        needs_learner: Workers cannot update for themselves, so they are actors.
        can_act_remotely: It can learn from the rollouts of actors on other machines.
        counts_updates: Steps call for updates at a set ratio, and a run may limit their number.
        learner_plan: For the next run with a learner.
        actor_count: How many actors explore side by side.
    """

    needs_learner = can_act_remotely = counts_updates = False
    learner_plan = LearnerPlan()
    actor_count = 1
    _outbox: Outbox | None = None  # Set in an actor that sends its rollouts to a learner.
    _is_remote = False

    def begin_run(self, step: int, plan: LearnerPlan, actors: int | None) -> None:
        """In the caller's process. `actors` is None if the run has no learner."""
        return

    def end_run(self) -> None:
        return

    # Experience.

    def shared_replay(self) -> ReplayBuffer | None:
        """A buffer that all processes of a machine map, and the trainer keeps on disk."""
        return None

    def prepare_replay(self, env: Any, obs: Any, steps: int) -> None:
        """Lay `shared_replay` out for so many more steps of an env. May raise MisfitError."""
        return

    def replay_start(self) -> int:
        """How many transitions `shared_replay` must hold before learning starts."""
        return 0

    def make_remote_actor(self) -> Self:
        """A copy without what only a learner needs, to send to another machine."""
        actor = copy.copy(self)
        actor._is_remote = True
        return actor

    def send_rollouts(self, outbox: Outbox, action_space: gym.Space[Any]) -> None:
        """Act from now on for a learner that shares no replay with this process."""
        self._outbox = outbox

    def absorb_rollout(self, rollout: Rollout) -> int:
        """As the learner. Returns how many updates that made."""
        raise NotImplementedError(f"{type(self).__name__} cannot learn from an actor's rollouts.")

    # Updates.

    def update_count(self) -> int:
        """Those of all processes, if it `counts_updates`."""
        return 0

    def update_backlog(self) -> int:
        """How many the actors' steps have called for, and the learner has yet to make."""
        return 0

    def has_update_due(self) -> bool:
        return False

    def update_if_due(self) -> bool:
        """Make one update, if `has_update_due`. Returns whether it did."""
        return False

    def is_budget_spent(self) -> bool:
        """Whether steps have called for all of the plan's `max_updates`."""
        return False

    def pretraining_status(self) -> PretrainingStatus | None:
        """None, unless updates are due before the first step."""
        return None

    def publish_state(self) -> None:
        """Bring the state back from the GPU, if this process learns on one."""
        return
