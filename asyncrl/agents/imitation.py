"""Deep Q-learning from demonstrations (Hester et al. 2018): its settings, and its replay."""

import dataclasses
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from asyncrl.agents.history import following
from asyncrl.checks import real_number, whole_number
from asyncrl.replay_buffers import Demonstrations, ReplayBuffer
from asyncrl.replay_buffers.episode import Episode
from asyncrl.replay_buffers.layout import Layout
from asyncrl.typed import typed


@typed
@dataclasses.dataclass(frozen=True, kw_only=True)
class Imitation:
    """How a DQN learns from its demonstrations. The defaults are the paper's, but for the first.

    The loss is J_DQ + n_step_weight * J_n + margin_weight * J_E + l2 * |weights|^2 / 2.

    Attributes:
        pretrain_updates: So many updates come before the first step.
        margin: J_E is 0 once the demonstrated action's value is this far above any other's.
        n_steps: J_n is J_DQ, with returns of this many steps.
        priority_bonus: In prioritized replay, what a demonstration has in place of `eps`.
    """

    pretrain_updates: int = 15_000
    margin: float = 0.8
    margin_weight: float = 1.0
    n_steps: int = 10
    n_step_weight: float = 1.0
    l2: float = 1e-5
    priority_bonus: float = 1.0

    def __post_init__(self) -> None:
        checked = vars(self)
        checked["pretrain_updates"] = whole_number("pretrain_updates", self.pretrain_updates, 0)
        checked["n_steps"] = whole_number("n_steps", self.n_steps, 1, 1024)
        for name in ("margin", "margin_weight", "n_step_weight", "l2", "priority_bonus"):
            checked[name] = real_number(name, checked[name])


class Pretraining(nn.Module):
    """Counts its `updates`. A module, so that it is shared and saved with the agent."""

    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))


def make_room(buffer: ReplayBuffer, demonstrations: Demonstrations, imitation: Imitation) -> None:
    """Done before workers start, so that all share the room. The first of them fills it."""
    if not len(demonstrations):
        raise ValueError(f"There is no episode in {demonstrations.source}; record some.")
    buffer.demonstrated = ReplayBuffer(len(demonstrations), buffer.num_steps)
    buffer.demonstrated.far_steps = buffer.far_steps = imitation.n_steps
    buffer.demonstration_bonus = imitation.priority_bonus


def fill(
    kept: ReplayBuffer, demonstrations: Demonstrations, layout: Layout, space: Any, window: int
) -> None:
    """Store the episodes as if the agent had played them."""
    store = kept.lay_out(layout)
    if len(kept) == len(demonstrations):
        return
    store.clear()  # A worker may have died half way.
    for episode in demonstrations.episodes:
        actions, state = _own_actions(episode, space), episode.observation(0)
        state = following(None, state, window) if window else state
        for t, reward in enumerate(episode.rewards):
            obs = episode.observation(t + 1)
            after = following(state, obs, window) if window else obs
            is_terminal = episode.terminated and t + 1 == len(episode)
            legal = None if episode.legal is None else episode.legal[t + 1]
            is_usable = legal is not None and legal.any() and isinstance(space, spaces.Discrete)
            step = state, actions[t], reward, after
            kept.append(
                *step, is_state_terminal=is_terminal, next_legal=legal if is_usable else None
            )
            state = after
        kept.stop_current_episode()


def _own_actions(episode: Episode, space: Any) -> Any:
    """Agents count from 0, and keep real actions flat."""
    if isinstance(space, spaces.Discrete):
        return episode.actions.astype(np.int64) - space.start
    return episode.actions.reshape(len(episode), -1)
