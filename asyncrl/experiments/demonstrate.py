"""Recording demonstrations."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl import normalized
from asyncrl.agents import Agent
from asyncrl.checks import whole_number
from asyncrl.episodes import Player, action_converter, seed_unless_seeded
from asyncrl.hybrid import is_hybrid
from asyncrl.masks import KEY
from asyncrl.observations import numeric_part, observation_reader
from asyncrl.replay_buffers import Demonstrations
from asyncrl.storage.folders import PathLike, check_writable
from asyncrl.trees import copied
from asyncrl.utils.seeds import derive_seed, last_seed


def record_demonstrations(
    env: Any,
    policy: Agent | Callable[..., Any],
    n_episodes: int,
    filename: PathLike | None = None,
    max_episode_len: int | None = None,
) -> Demonstrations:
    """Play some episodes, and return them. Use the env that the agent will train on.

    Args:
        policy: An agent, which plays as in evaluation. Or a function of (obs) or (obs, info),
            which returns an action of `env.action_space`.
        filename: A new file to save them in. Even after an error it gets every step so far.
    """
    n_episodes = whole_number("n_episodes", n_episodes)
    if max_episode_len is not None:
        max_episode_len = whole_number("max_episode_len", max_episode_len)
    if not isinstance(policy, Agent) and not callable(policy):
        raise TypeError(f"policy is {policy!r}; pass an agent, or a function of the observation.")
    if is_hybrid(space := getattr(env, "action_space", None)):
        raise ValueError(
            f"Demonstrations are for DQN, which cannot serve {space}. Flatten it with a "
            "gymnasium.ActionWrapper."
        )
    if filename is not None:
        require_new_file(filename)
    player, recorded = Player(env, max_episode_len, policy), Demonstrations()
    keep = _as_stored(player, policy)
    seed = seed_unless_seeded(env, derive_seed(last_seed()))
    try:
        with policy.eval_mode() if isinstance(policy, Agent) else contextlib.nullcontext():
            for number in range(n_episodes):
                player.reset(None if number else seed)
                _record_episode(player, policy, keep, recorded)
    finally:
        if filename is not None and recorded.n_episodes:
            recorded.save(filename)
    return recorded


def require_new_file(filename: PathLike) -> None:
    if (path := Path(filename).expanduser().absolute()).exists():
        raise ValueError(f"{path} exists already; name another file, or delete it.")
    check_writable(path.parent)


def _record_episode(
    player: Player, policy: Any, keep: Callable[[Any], Any], recorded: Demonstrations
) -> None:
    is_agent = isinstance(policy, Agent)
    act = policy.act if is_agent else _as_act(policy, player.env.action_space)
    into_space = action_converter(player.env.action_space) or copied
    first, mask, steps, done = keep(player.obs), player.info.get(KEY), [], False
    try:
        while not player.needs_reset:
            action = act(player.obs, player.info)
            reward, done, reset, _ = player.step(action)
            steps.append((into_space(action), reward, keep(player.obs), player.info.get(KEY)))
            if is_agent:
                policy.observe(player.obs, reward, done, reset, player.info)
    finally:
        if steps:
            actions, rewards, observations, masks = zip(*steps, strict=True)
            recorded.add_episode([first, *observations], actions, rewards, done, [mask, *masks])


def _as_stored(player: Player, policy: Any) -> Callable[[Any], Any]:
    """Gives an observation as an agent in training would store it: raw, and only its numbers."""
    read = observation_reader(numeric_part(player.observation_space))
    if normalized.gathers_statistics(player.env) and not normalized.takes_raw(policy):
        undo = normalized.undoing(player.env)
        return lambda obs: copied(read(undo(obs)))
    return lambda obs: copied(read(obs))


def _as_act(policy: Callable[..., Any], space: Any) -> Callable[[Any, Any], Any]:
    """Agents count actions from 0."""
    choose, start = _with_info(policy), getattr(space, "start", None)
    return choose if start is None else lambda obs, info: choose(obs, info) - start


def _with_info(policy: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """A policy may take the observation alone."""
    parameters = inspect.signature(policy).parameters.values()
    if any(x.name == "info" or x.kind is x.VAR_POSITIONAL for x in parameters):
        return policy
    return lambda obs, info: policy(obs)
