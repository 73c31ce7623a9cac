"""Playing games to measure each player."""

from collections.abc import Collection, Hashable
from typing import Any

from asyncrl.checks import whole_number
from asyncrl.episodes import Player
from asyncrl.experiments.evaluation import play_games, summarise
from asyncrl.multiagent.joint_env import JointEnv, Lineup
from asyncrl.multiagent.players import Players
from asyncrl.utils.seeds import derive_seed, last_seed


def evaluate(
    env: Any,
    players: Players,
    n_episodes: int,
    *,
    random_players: Collection[Hashable] = (),
    max_episode_len: int | None = None,
) -> dict[Hashable, dict[str, float]]:
    """Play `n_episodes` games of a parallel env, without learning.

    Args:
        random_players: These take uniformly random legal actions, in place of their agents'.

    Returns:
        For each player that took part, the statistics of `experiments.eval_performance`.
    """
    require_players(players)
    names = list(players.spaces)
    is_list = isinstance(random_players, Collection) and not isinstance(random_players, str)
    if not is_list or any(player not in names for player in random_players):
        raise ValueError(f"random_players is {random_players!r}; list some of {names}.")
    if max_episode_len is not None:
        max_episode_len = whole_number("max_episode_len", max_episode_len)
    n_episodes = whole_number("n_episodes", n_episodes)
    lineup = Lineup(names, list(random_players))
    joint_env = JointEnv(env, players, [lineup], max_episode_len, test=True)
    player = Player(joint_env, None)
    player.reset(derive_seed(last_seed()))
    play_games(player, players.make_snapshot(), None, n_episodes, keep_going=lambda: True)
    return {name: summarise(games) for name, games in joint_env.finished.items() if games}


def require_players(players: object) -> None:
    if not isinstance(players, Players):
        raise TypeError(f"players is {players!r}; pass an Independent, a Team or a ZeroSum.")
