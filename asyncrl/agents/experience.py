"""How a DQN's steps get into replay: checked, and perhaps again in hindsight."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncrl.agents.agent import MOST_DROPPED_IN_A_ROW
from asyncrl.masks import legal_next
from asyncrl.replay_buffers import Hindsight, ReplayBuffer
from asyncrl.replay_buffers.hindsight import ACHIEVED, DESIRED, Outcome
from asyncrl.replay_buffers.uniform import Step
from asyncrl.trees import copied, is_finite

_logger = logging.getLogger("asyncrl.agents")
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_LONGEST_TRAIL = 10_000


class Move(NamedTuple):
    """One step. The states are observations or, for an agent with memory, histories."""

    state: Any
    action: Any
    reward: float
    next_state: Any
    done: bool
    reset: bool


class Experience:
    """One process's side of a buffer."""

    def __init__(self, hindsight: Hindsight | None) -> None:
        self._hindsight = hindsight
        self._trails: dict[Hashable, tuple[list[Step], list[Outcome]]] = {}
        self._refused = self._refused_in_a_row = 0

    def add(
        self,
        buffer: ReplayBuffer,
        env_id: Hashable,
        move: Move,
        obs: Any,
        info: Mapping[str, Any] | None,
    ) -> bool:
        """Returns False if the step was left out, for a NaN or an infinity."""
        state, action, reward, next_state, done, reset = move
        is_sound = self._admit(reward, state if done else (state, next_state))
        if is_sound:
            if done and not is_finite([next_state]):
                next_state = obs = None
            legal = legal_next(info) if info and not done else None
            more = {} if legal is None else {"next_legal": legal}
            buffer.append(
                state, action, reward, next_state, is_state_terminal=done, env_id=env_id, **more
            )
        if reset or not is_sound:
            buffer.stop_current_episode(env_id)
        if self._hindsight is not None:
            self._look_back(buffer, env_id, obs if is_sound else None, info, done, reset)
        return is_sound

    def abandon(self, buffer: ReplayBuffer, env_id: Hashable) -> None:
        """End an episode whose next steps will never come."""
        buffer.stop_current_episode(env_id)
        self._trails.pop(env_id, None)

    def _look_back(
        self, buffer: ReplayBuffer, env_id: Hashable, obs: Any, info: Any, done: bool, reset: bool
    ) -> None:
        """`obs` is None if the step achieved nothing that could be a goal."""
        steps, outcomes = self._trails.setdefault(env_id, ([], []))
        assert self._hindsight is not None
        if obs is not None:
            if not steps:  # In a loop of the user's own, nothing has checked it yet.
                self._hindsight.check_observation(obs)
            steps.append(buffer.last_step)
            goals = copied(obs[ACHIEVED]), copied(obs[DESIRED])
            outcomes.append(Outcome(*goals, copied(info or {})))
        if done or reset or obs is None or len(steps) == _LONGEST_TRAIL:
            del self._trails[env_id]
            if steps:
                self._hindsight.store_copies(buffer, steps, outcomes, done and obs is not None)

    def _admit(self, reward: float, observations: Any) -> bool:
        """Whether a step is finite. Reports one that is not, and stops if all are."""
        is_reward_finite = abs(reward) <= _LARGEST_REWARD
        if is_reward_finite and is_finite([observations]):
            self._refused_in_a_row = 0
            return True
        problem = "observation" if is_reward_finite else "reward"
        self._refused += 1
        self._refused_in_a_row += 1
        if self._refused_in_a_row >= MOST_DROPPED_IN_A_ROW:
            raise FloatingPointError(
                f"{self._refused_in_a_row} steps in a row had a non-finite {problem}. "
                "The weights and the replay are intact; mend its source, then resume."
            )
        if self._refused.bit_count() == 1:  # The 1st, 2nd, 4th and so on.
            _logger.warning(
                "Kept a step out of replay for a non-finite %s (%d so far).", problem, self._refused
            )
        return False
