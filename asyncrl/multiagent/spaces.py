"""What each player of a parallel env is shown, and what it can do."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from asyncrl import masks
from asyncrl.checks import import_extra
from asyncrl.errors import MisfitError

OBSERVATION, LAST_ACTIONS = "observation", "last_actions"


class PlayerSpaces(NamedTuple):
    """A `player`, with its `observation_space` and `action_space` as its agent sees them.

    `presets.make_agent` takes this in place of an env.
    """

    player: Hashable
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]


def read_spaces(env: Any, see_last_actions: bool) -> dict[Hashable, PlayerSpaces]:
    """Raises MisfitError unless `env` is a parallel env that names its players."""
    pettingzoo = import_extra("pettingzoo", "pettingzoo")
    if isinstance(env, pettingzoo.AECEnv):
        raise MisfitError(
            f"{env} has PettingZoo's AEC API. Use the game's parallel_env() or, if its players "
            "take turns, pettingzoo.utils.conversions.turn_based_aec_to_parallel(env)."
        )
    if not isinstance(env, pettingzoo.ParallelEnv):
        hint = " For a Gymnasium env, use train_agent_async." * isinstance(env, gym.Env)
        raise MisfitError(f"The env is {env!r}; use a pettingzoo.ParallelEnv.{hint}")
    players = list(getattr(env, "possible_agents", ()))
    if not players:
        raise MisfitError(f"{env} names no players; list them all in its possible_agents.")
    actions = {player: _space_of(env, "action_space", player) for player in players}
    found = {}
    for player in players:
        shown = without_mask_space(_space_of(env, "observation_space", player))
        if see_last_actions:
            size = sum(gym.spaces.flatdim(x) for other, x in actions.items() if other != player)
            others = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
            shown = gym.spaces.Dict({OBSERVATION: shown, LAST_ACTIONS: others})
        found[player] = PlayerSpaces(player, shown, actions[player])
    return found


def without_mask_space(space: gym.Space[Any]) -> gym.Space[Any]:
    if not isinstance(space, gym.spaces.Dict) or masks.KEY not in space.spaces:
        return space
    rest, _ = split_mask(space.spaces)
    return gym.spaces.Dict(rest) if isinstance(rest, dict) else rest


def split_mask(obs: Any) -> tuple[Any, Any]:
    """An observation without its action mask, and that mask or None."""
    if not isinstance(obs, Mapping) or masks.KEY not in obs:
        return obs, None
    rest = {key: value for key, value in obs.items() if key != masks.KEY}
    return rest[OBSERVATION] if list(rest) == [OBSERVATION] else rest, obs[masks.KEY]


def _space_of(env: Any, method: str, player: Hashable) -> gym.Space[Any]:
    try:
        space = getattr(env, method)(player)
    except (AttributeError, KeyError, TypeError) as error:
        space = error
    if not isinstance(space, gym.Space):
        raise MisfitError(f"env.{method}({player!r}) gave {space!r}; return a Gymnasium space.")
    return space
