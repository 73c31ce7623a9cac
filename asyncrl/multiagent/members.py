"""Building the players' agents, and what each kind needs in order to learn among others."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from asyncrl import presets
from asyncrl.agents import DQN, Agent
from asyncrl.agents.network_agent import NetworkAgent
from asyncrl.experiments.store.replay_files import check_room, check_storable
from asyncrl.memory.limit import require_room
from asyncrl.multiagent.spaces import PlayerSpaces
from asyncrl.observations import space_seen_by
from asyncrl.replay_buffers import PrioritizedReplayBuffer

Recipe = str | Agent | Callable[[PlayerSpaces], Agent]


def build(recipe: Any, spaces: PlayerSpaces) -> Agent:
    member = recipe
    if isinstance(recipe, str):
        member = presets.make_agent(recipe, spaces)  # type: ignore[arg-type]
    elif callable(recipe) and not isinstance(recipe, Agent | type):
        member = recipe(spaces)
    if not isinstance(member, Agent) or hasattr(member, "members"):
        raise TypeError(
            f"The agent for {spaces.player!r} is {member!r}; pass a name from presets.ALGORITHMS, "
            "a single agent, or a function that builds one from a player's spaces."
        )
    if isinstance(member, DQN):
        member.keep_actions_within(spaces.action_space)
    return member


def teammate_of(member: Agent) -> Agent:
    """An agent with a rollout and a memory of its own, and the weights of `member`."""
    if isinstance(member, NetworkAgent):
        return copy.copy(member)  # These start a copy between rollouts.
    shared = list(member.saved_parts().values())
    for module in [x for x in shared if isinstance(x, torch.nn.Module)]:
        shared += [*module.modules(), *module.parameters(), *module.buffers()]
    return copy.deepcopy(member, {id(x): x for x in shared})


def check_trainable(
    member: Agent, spaces: PlayerSpaces, players: int, workers: int, steps: int
) -> None:
    """Raise ValueError if `member` cannot learn in such a run, for so many `players`."""
    spaces = spaces._replace(observation_space=space_seen_by(member, spaces.observation_space))
    obs = copy.deepcopy(spaces.observation_space).sample()
    if (buffer := member.own_replay()) is not None:
        check_storable(obs, spaces.observation_space)
        run: Any = SimpleNamespace(workers=workers, steps=players * steps)
        check_room(buffer, obs, run)
    if not isinstance(member, DQN):
        return
    replay = member.replay_buffer
    for name in ("hindsight", "demonstrations"):
        if getattr(member, name) is not None:
            raise ValueError(f"DQN takes {name} only on a single agent's env; leave that out.")
    if member.device.type != "cpu":
        raise ValueError(f"DQN is on {member.device}, but here it learns on CPUs; leave gpu out.")
    if isinstance(replay, PrioritizedReplayBuffer) and workers > 1:
        raise ValueError(
            f"Only one process may draw from prioritized replay, but processes is {workers}. "
            "Use 1, or a plain ReplayBuffer."
        )
    check_storable(obs, spaces.observation_space)
    held = min(replay.capacity or 0, len(replay) + players * steps)
    require_room(replay.layout_of(member.first_state(obs), 0).step_bytes * held, f"{held:,}")


def fit(member: Agent, spaces: PlayerSpaces, obs: Any) -> None:
    """For the first worker: raise MisfitError unless `member` can play, and lay out its replay."""
    member.check_fit(obs, spaces.action_space)
    member.prepare_replay(spaces, obs, steps=0)
