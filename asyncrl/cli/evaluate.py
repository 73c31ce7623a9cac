"""`asyncrl eval`."""

import argparse
import json
import math

import numpy as np

from asyncrl.cli.trained import load_trained, start_playing
from asyncrl.experiments.evaluation import play_games, summarise

_GAMES, _ATARI_GAMES = 100, 10
_CONFIDENCE = 0.95


def run_eval(args: argparse.Namespace) -> None:
    learner = load_trained(args)
    count = args.episodes or (_ATARI_GAMES if learner._is_atari else _GAMES)
    with learner._require_env()(test=True) as env:
        player = start_playing(env, learner.agent, args.seed)
        games = play_games(player, learner.agent, None, count, keep_going=lambda: True)
    stats = summarise(games)
    reach = student_quantile(count - 1) * stats["stdev"] / count**0.5 if count > 1 else math.nan
    low, high = stats["mean"] - reach, stats["mean"] + reach
    if args.json:
        numbers = {**stats, "ci_low": low, "ci_high": high, "confidence": _CONFIDENCE}
        fields = {name: _finite(x) for name, x in numbers.items()}
        print(json.dumps({**fields, "scores": [_finite(game.score) for game in games]}))
        return
    interval = f" (95% confidence interval: {low:.5g} to {high:.5g})" * (count > 1)
    print(f"Mean score: {stats['mean']:.5g}{interval}")
    print(f"Scores:     {stats['min']:.5g} to {stats['max']:.5g}, median {stats['median']:.5g}")
    cut = f", {stats['truncated']} cut off by a time limit" * bool(stats["truncated"])
    print(f"Games:      {count}, of {stats['length_mean']:.5g} steps on average{cut}")
    if "success_rate" in stats:
        print(f"Successes:  {stats['success_rate']:.0%}")


def student_quantile(freedom: int) -> float:
    """Student's t lies within this of 0, with the chance `_CONFIDENCE`."""
    # With t = sqrt(freedom) tan(angle), the density is in proportion to cos(angle)^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return freedom**0.5 * math.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
