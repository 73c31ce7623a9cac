"""Playing games to measure a policy."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from asyncrl.agents import Agent
from asyncrl.checks import check_length, whole_number
from asyncrl.episodes import Game, Player, seed_unless_seeded
from asyncrl.errors import MisfitError
from asyncrl.trees import leaves
from asyncrl.utils.seeds import derive_seed, last_seed


def eval_performance(
    env: Any,
    agent: Agent,
    n_steps: int | None,
    n_episodes: int | None,
    max_episode_len: int | None = None,
    logger: logging.Logger | None = None,
) -> dict[str, float]:
    """Play for `n_steps` or for `n_episodes` games, without learning. Set exactly one.

    An unfinished game counts only if none finished.

    Returns:
        The scores' `mean`, `median`, `stdev`, `max` and `min`; the same for the games'
        lengths, as `length_mean` and so on; the number of `episodes`; and how many of
        them were `truncated` by a limit. If the env reports `info["is_success"]`, there is
        a `success_rate` too.
    """
    logger = logger or logging.getLogger(__name__)
    n_steps, n_episodes = check_length("n_steps", n_steps, "n_episodes", n_episodes)
    if max_episode_len is not None:
        max_episode_len = whole_number("max_episode_len", max_episode_len)
    seed = seed_unless_seeded(env, derive_seed(last_seed()))
    games = play_afresh(Player(env, max_episode_len, agent), agent, n_steps, n_episodes, seed)
    for number, game in enumerate(games, 1):
        logger.debug("Game %d scored %g in %d steps", number, game.score, game.steps)
    stats = summarise(games)
    logger.log(logging.WARNING if stats["truncated"] else logging.INFO, "%s", describe(stats))
    return stats


def play_demo(env: Any, agent: Agent, n_steps: int | None, n_episodes: int | None) -> None:
    """Play as `eval_performance` does. Print each score as it comes, and then a summary.

    After Ctrl-C, the summary is of the games so far.
    """
    n_steps, n_episodes = check_length("n_steps", n_steps, "n_episodes", n_episodes)
    games: list[Game] = []

    def show(game: Game) -> None:
        games.append(game)
        print(f"Game {len(games)} scored {game.score:.5g} in {game.steps:,} steps.", flush=True)

    seed, length = seed_unless_seeded(env, derive_seed(last_seed())), None
    try:
        games = play_afresh(Player(env, None, agent), agent, n_steps, n_episodes, seed, show)
        length = n_steps and f"n_steps: {n_steps}"
    finally:
        if games:
            stats = summarise(games)
            scores = " ".join(f"{name}: {stats[name]}" for name in ("mean", "median", "stdev"))
            print(length or f"n_runs: {len(games)}", scores, flush=True)


def play_afresh(
    player: Player,
    agent: Agent,
    n_steps: int | None,
    n_episodes: int | None,
    seed: int | None,
    note_game: Callable[[Game], None] = lambda game: None,
) -> list[Game]:
    """Play outside a run. An agent that no evaluation has tried both ways is tried first."""
    found = agent.found_deterministic
    try:
        if agent.act_deterministically is None and found is None:
            try_both_ways(player, agent, n_steps, n_episodes, seed, keep_going=lambda: True)
        else:
            player.reset(seed)
        return play_games(player, agent, n_steps, n_episodes, lambda: True, note_game=note_game)
    finally:
        agent.found_deterministic = found  # It may learn more before it plays again.


def try_both_ways(
    player: Player,
    agent: Agent,
    n_steps: int | None,
    n_episodes: int | None,
    seed: int | None,
    keep_going: Callable[[], bool],
) -> bool:
    """Set and return whether the agent is to take its likeliest actions. Leaves `player` reset.

    Each way gets half an evaluation, from the same seed. These games count for nothing else,
    since the better of two noisy means is too high.
    """
    half = [count and (count + 1) // 2 for count in (n_steps, n_episodes)]
    means, variance = {}, 0.0
    for deterministic in (True, False):
        agent.found_deterministic = deterministic
        player.reset(seed)
        if not (games := play_games(player, agent, half[0], half[1], keep_going)):
            return True
        stats = summarise(games)
        means[deterministic] = stats["mean"]
        variance += stats["stdev"] ** 2 / len(games)
    player.reset()
    # Drawn actions must win by a standard error, or luck would often choose them.
    agent.found_deterministic = not means[False] > means[True] + variance**0.5
    return agent.found_deterministic


def play_games(
    player: Player,
    agent: Agent,
    n_steps: int | None,
    n_episodes: int | None,
    keep_going: Callable[[], bool],
    note_info: Callable[[Mapping[str, Any]], None] = lambda info: None,
    note_game: Callable[[Game], None] = lambda game: None,
) -> list[Game]:
    """Play from a freshly reset `player`. Gives no games if `keep_going` says to stop.

    `note_info` gets the last `info` of each game that counts.
    """
    games: list[Game] = []
    act, observe, steps = agent.act, agent.observe, 0
    has_seen = False
    with agent.eval_mode():
        while steps != n_steps and len(games) != n_episodes:
            if not keep_going():
                return []
            if player.needs_reset:
                player.reset()
            has_seen = has_seen or not _is_all_nan(player.obs)
            reward, done, reset, game = player.step(act(player.obs, player.info))
            steps += 1
            observe(player.obs, reward, done, reset or steps == n_steps, player.info)
            if game:
                games.append(game)
                note_game(game)
                note_info(player.info)
    if not has_seen:
        raise MisfitError(
            f"All {steps} observations of an evaluation were NaN, so its score would "
            "mean nothing. Mend the env."
        )
    if not games:
        note_info(player.info)
    return games or [player.game_so_far()]


def _is_all_nan(obs: Any) -> bool:
    """A single NaN may stand for a missing value, which the model knows how to read."""
    return all(isinstance(x, np.ndarray | float) and np.all(x != x) for x in leaves(obs))


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    """The rest of an `info` may be large, or impossible to pickle."""
    kinds = int, float, np.integer, np.floating, np.bool_
    return {str(key): float(value) for key, value in info.items() if isinstance(value, kinds)}


def summarise(games: list[Game]) -> dict[str, float]:
    stats: dict[str, float] = {"episodes": len(games), "truncated": sum(g.cut_off for g in games)}
    scores, lengths = np.array([(game.score, game.steps) for game in games]).T
    for prefix, values in [("", scores), ("length_", lengths)]:
        with np.errstate(invalid="ignore"):
            stats[f"{prefix}mean"] = float(np.mean(values))
            stats[f"{prefix}median"] = float(np.median(values))
            stats[f"{prefix}stdev"] = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
        stats[f"{prefix}max"], stats[f"{prefix}min"] = float(max(values)), float(min(values))
    if any(game.success is not None for game in games):
        stats["success_rate"] = sum(bool(game.success) for game in games) / len(games)
    return stats


def describe(stats: dict[str, float]) -> str:
    games = f"{stats['episodes']} game{'s' * (stats['episodes'] != 1)}"
    cut = f"; {stats['truncated']} cut off by a time limit" if stats["truncated"] else ""
    success = f"; success rate {stats['success_rate']:.2f}" if "success_rate" in stats else ""
    return f"mean score {stats['mean']:.5g} over {games}{success}{cut}"
