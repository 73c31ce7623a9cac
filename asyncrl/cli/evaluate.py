"""`asyncrl eval`."""

import argparse
import json
import math

from asyncrl.cli.trained import load_trained
from asyncrl.experiments.evaluation import summarise
from asyncrl.study.reporting.scoring import play_fresh_games, usual_games
from asyncrl.study.reporting.statistics import CONFIDENCE, student_quantile


def run_eval(args: argparse.Namespace) -> None:
    trained = load_trained(args)
    games = play_fresh_games(trained, args.episodes or usual_games(trained), args.seed)
    stats, count = summarise(games), len(games)
    if args.json:
        low, high = _interval(stats)
        numbers = {**stats, "ci_low": low, "ci_high": high, "confidence": CONFIDENCE}
        fields = {name: _finite(x) for name, x in numbers.items()}
        print(json.dumps({**fields, "scores": [_finite(game.score) for game in games]}))
        return
    print(f"Mean score: {describe_mean(stats)}")
    print(f"Scores:     {stats['min']:.5g} to {stats['max']:.5g}, median {stats['median']:.5g}")
    cut = f", {stats['truncated']} cut off by a time limit" * bool(stats["truncated"])
    print(f"Games:      {count}, of {stats['length_mean']:.5g} steps on average{cut}")
    if "success_rate" in stats:
        print(f"Successes:  {stats['success_rate']:.0%}")


def describe_mean(stats: dict[str, float]) -> str:
    low, high = _interval(stats)
    interval = f" (95% confidence interval: {low:.5g} to {high:.5g})" * (stats["episodes"] > 1)
    return f"{stats['mean']:.5g}{interval}"


def _interval(stats: dict[str, float]) -> tuple[float, float]:
    count = int(stats["episodes"])
    reach = student_quantile(count - 1) * stats["stdev"] / count**0.5 if count > 1 else math.nan
    return stats["mean"] - reach, stats["mean"] + reach


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
