"""The Atari figures, from the training games of runs; and the pretrained agents."""

import argparse
import csv
import json
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from asyncrl.wrappers.atari_wrappers import game_name, make_atari, wrap_deepmind

ROOT = Path(__file__).parents[1]
WINDOW, PLOT_WINDOW = 20, 100


class Game(NamedTuple):
    step: float
    elapsed: float
    score: float


def read_games(run: Path) -> list[Game]:
    path = run / "episodes.csv"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = csv.DictReader(line for line in lines if line.endswith("\n"))
    return [Game(*(float(row[name]) for name in Game._fields)) for row in rows]


def running_means(games: list[Game], window: int = WINDOW) -> Iterator[Game]:
    for end in range(window, len(games) + 1):
        mean = statistics.fmean(game.score for game in games[end - window : end])
        yield games[end - 1]._replace(score=mean)


def summarise(args: argparse.Namespace) -> None:
    for path in sorted(args.study.rglob("episodes.csv")):
        games = [game for game in read_games(path.parent) if game.step <= args.at]
        if not (means := [*running_means(games)]):
            sys.exit(f"{path.parent} has only {len(games)} games.")
        line = f"{path.parent}: last {WINDOW} games {means[-1].score:.1f}, "
        line += f"last 100 {statistics.fmean(x.score for x in games[-100:]):.1f}"
        if first := next((mean for mean in means if mean.score >= args.target), None):
            line += f"; {args.target:g} at step {first.step:,.0f}, {first.elapsed:.0f} s"
        print(line)


def play_at_random(args: argparse.Namespace) -> None:
    for game in args.games:
        env, scores = wrap_deepmind(make_atari(game), episode_life=False), []
        env.reset(seed=0)
        env.action_space.seed(0)
        while len(scores) < WINDOW:
            *_, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                scores.append(info["game_score"])
                env.reset()
        print(f"{game}: a random policy averages {statistics.fmean(scores):.1f}", flush=True)


def plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    steps, _, scores = np.array([*running_means(read_games(args.run), PLOT_WINDOW)]).T
    axes.plot(steps / 1e6, scores)
    axes.set(xlabel="Millions of steps", ylabel=f"Mean of {PLOT_WINDOW} training games")
    axes.set(xlim=0, title=args.title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=110)


def export(args: argparse.Namespace) -> None:
    """Keep only the weights of a save of train_a3c.py, at half precision, as a pretrained agent."""
    manifest = json.loads((args.save / "manifest.json").read_text())
    del manifest["run"]
    flags = manifest["metadata"]["flags"]
    game = game_name(flags["env"])
    manifest["metadata"]["flags"] = {"env": game, "preset": flags["preset"]}  # No paths.
    weights = torch.load(args.save / "model.pt", weights_only=True)
    small = {k: x.half() if k.endswith("weight") else x for k, x in weights.items()}
    folder = ROOT / "examples/atari/pretrained" / game
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(small))
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, action: Any, text: str) -> Any:
        subparser = commands.add_parser(name, help=text)
        subparser.set_defaults(action=action)
        return subparser.add_argument

    add = command("summarise", summarise, "print the training score of each run of a study")
    add("study", type=Path)
    add("--at", type=float, default=math.inf, help="as it was at this step")
    add("--target", type=float, default=math.inf, help=f"say when {WINDOW} games averaged this")
    command("random", play_at_random, "print a random policy's score")("games", nargs="+")
    add = command("plot", plot, "draw the README's learning curve")
    add("run", type=Path)
    add("--title", default="train_a3c.py 16 --env Breakout")
    add("--out", default=ROOT / "docs/breakout.png")
    command("export", export, "make a save into a pretrained agent")("save", type=Path)
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
