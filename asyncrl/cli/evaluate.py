"""`asyncrl eval`."""

import argparse
import json
import math

import numpy as np

from asyncrl.cli.trained import load_trained, seed_games
from asyncrl.episodes import Game, Player
from asyncrl.experiments.evaluation import play_afresh, summarise
from asyncrl.learner.experiment import Experiment

_GAMES, _ATARI_GAMES = 100, 10
_CONFIDENCE = 0.95


def run_eval(args: argparse.Namespace) -> None:
    trained = load_trained(args)
    games = play_fresh_games(trained, args.episodes or usual_games(trained), args.seed)
    stats, count = summarise(games), len(games)
    if args.json:
        low, high = _interval(stats)
        numbers = {**stats, "ci_low": low, "ci_high": high, "confidence": _CONFIDENCE}
        fields = {name: _finite(x) for name, x in numbers.items()}
        print(json.dumps({**fields, "scores": [_finite(game.score) for game in games]}))
        return
    print(f"Mean score: {describe_mean(stats)}")
    print(f"Scores:     {stats['min']:.5g} to {stats['max']:.5g}, median {stats['median']:.5g}")
    cut = f", {stats['truncated']} cut off by a time limit" * bool(stats["truncated"])
    print(f"Games:      {count}, of {stats['length_mean']:.5g} steps on average{cut}")
    if "success_rate" in stats:
        print(f"Successes:  {stats['success_rate']:.0%}")


def usual_games(trained: Experiment) -> int:
    return _ATARI_GAMES if trained.is_atari else _GAMES


def play_fresh_games(trained: Experiment, count: int, seed: int | None) -> list[Game]:
    with trained.make_env(test=True) as env:
        player = Player(env, max_episode_len=None, agent=trained.agent)
        return play_afresh(player, trained.agent, None, count, seed_games(seed))


def describe_mean(stats: dict[str, float]) -> str:
    low, high = _interval(stats)
    interval = f" (95% confidence interval: {low:.5g} to {high:.5g})" * (stats["episodes"] > 1)
    return f"{stats['mean']:.5g}{interval}"


def _interval(stats: dict[str, float]) -> tuple[float, float]:
    count = int(stats["episodes"])
    reach = student_quantile(count - 1) * stats["stdev"] / count**0.5 if count > 1 else math.nan
    return stats["mean"] - reach, stats["mean"] + reach


def student_quantile(freedom: int) -> float:
    """Student's t lies within this of 0, with the chance `_CONFIDENCE`."""
    # With t = sqrt(freedom) tan(angle), the density is in proportion to cos(angle)^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return freedom**0.5 * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
