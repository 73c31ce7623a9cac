"""The entry point for training several agents."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.checks import MAX_WORKERS, require_env_maker, whole_number
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import declared
from asyncrl.errors import MisfitError
from asyncrl.experiments import train_agent_async
from asyncrl.multiagent.evaluation import require_players
from asyncrl.multiagent.joint_env import JointEnv
from asyncrl.multiagent.member_saver import MemberSaver, folders_of, offer_evaluated
from asyncrl.multiagent.members import check_trainable
from asyncrl.multiagent.players import Players
from asyncrl.storage.folders import PathLike
from asyncrl.utils import available_cores

_Players = TypeVar("_Players", bound=Players)
_logger = logging.getLogger("asyncrl.multiagent")
_LISTS = ("global_step_hooks", "evaluation_hooks", "callbacks")
_REFUSED = {
    "agent": "the agents come as `players`",
    "make_agent": "the agents come as `players`",
    "synchronous": "each member makes its updates at its own times",
    "max_updates": "each member counts its own updates",
    "eval_n_steps": "an evaluation plays `eval_n_episodes` whole games",
}


def train_async(
    outdir: PathLike,
    processes: int | None,
    make_env: Callable[[int, bool], Any],
    players: _Players,
    **options: Any,
) -> _Players:
    """Train the players together with `train_agent_async`, and return them.

    A step is one step of the parallel env, however many players act in it.

    Args:
        outdir: Gets the run, whose saves hold all members, and `members/<name>/` for each.
        processes: How many workers. None: one for each core that this job may use.
        make_env: Called in the workers as (index, test), to make a PettingZoo parallel env.
        options: For `train_agent_async`, except `synchronous`, `max_updates` and `eval_n_steps`.
            Hooks get `players` as their agent, and an env whose `parallel_env` is yours.
    """
    require_players(players)
    _check_options(options)
    require_env_maker(make_env)
    if processes is None:
        processes = min(available_cores(), MAX_WORKERS)
    workers = whole_number("processes", processes, 1, MAX_WORKERS)
    steps = whole_number("steps", options.get("steps", RunConfig.steps))
    # The joint env keeps this limit, since it is for each game, and an episode may have two.
    if (limit := options.pop("max_episode_len", None)) is not None:
        limit = whole_number("max_episode_len", limit)
    for name, own_players in players.played_by.items():
        with players.naming_in_errors(name):
            member, spaces = players.members[name], players.spaces[own_players[0]]
            check_trainable(member, spaces, len(own_players), workers, steps)

    def make_joint_env(index: int, test: bool) -> JointEnv:
        env = make_env(index, test)
        try:
            return JointEnv(env, players, players.lineups(test), limit, test)
        except MisfitError:
            if hasattr(env, "close"):
                env.close()
            raise

    folders = folders_of(players, Path(outdir).expanduser().absolute())
    saver = MemberSaver(players, folders, options.get("logger") or _logger)
    given = {name: _listed(name, options.get(name, ())) for name in _LISTS}
    if any(given.values()):
        given["global_step_hooks"].append(lambda env, agent, step: agent.sync_settings())
    if options.get("save_best_so_far_agent", True):
        given["evaluation_hooks"].append(functools.partial(offer_evaluated, folders))
    given["callbacks"].append(saver)
    with contextlib.ExitStack() as cleanup:
        for member in players.members.values():
            member.actor_count = workers
            cleanup.callback(member.end_run)
        train_agent_async(outdir, workers, make_joint_env, **{**options, **given, "agent": players})
    return players


def _listed(option: str, value: Any) -> list[Any]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{option} is {value!r}; pass a list.")
    return list(value)


def _check_options(options: dict[str, Any]) -> None:
    for option, value in options.items():
        if option not in {*inspect.signature(train_agent_async).parameters, *declared(RunConfig)}:
            raise TypeError(f"{option} is no option; help(train_agent_async) lists them.")
        if option in _REFUSED and value not in (None, False):
            raise ValueError(f"{option} is {value!r}, but {_REFUSED[option]}; leave it out.")
