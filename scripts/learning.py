"""Measure how the fast preset learns: train seeds, plot their curves, export an agent."""

import argparse
import csv
import dataclasses
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from asyncrl.experiments import train_agent_async
from asyncrl.presets import FastA3C
from asyncrl.utils import set_random_seed
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

ROOT = Path(__file__).parents[1]
PONG_TARGET, WINDOW = 18, 20


class Game(NamedTuple):
    step: float
    elapsed: float
    score: float


def read_games(run: Path) -> list[Game]:
    path = run / "episodes.csv"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = csv.DictReader(line for line in lines if line.endswith("\n"))
    return [Game(*(float(row[name]) for name in Game._fields)) for row in rows]


def running_means(games: list[Game]) -> Iterator[Game]:
    for end in range(WINDOW, len(games) + 1):
        mean = statistics.fmean(game.score for game in games[end - WINDOW : end])
        yield games[end - 1]._replace(score=mean)


class TargetReached:
    """A `stop_event` that watches the run's training games."""

    def __init__(self, run: Path, target: float) -> None:
        self._run, self._target, self._size = run, target, 0
        self.at: Game | None = None

    def is_set(self) -> bool:
        path = self._run / "episodes.csv"
        if path.exists() and path.stat().st_size != self._size:
            self._size, means = path.stat().st_size, running_means(read_games(self._run))
            self.at = next((mean for mean in means if mean.score >= self._target), None)
        return self.at is not None

    def set(self) -> None:
        self.is_set()


def train(args: argparse.Namespace) -> None:
    changes = {name: json.loads(value) for name, value in (x.split("=") for x in args.change)}
    recipe = dataclasses.replace(FastA3C(), **changes)

    def make_env(index: int, test: bool) -> Any:
        return wrap_deepmind(make_atari(args.game))

    for seed in args.seeds:
        name = [args.game.replace("/", "-"), f"w{args.workers}", *args.change, f"seed{seed}"]
        run = args.outdir / "-".join(name)
        target = TargetReached(run, args.target) if args.target is not None else None
        set_random_seed(seed)
        agent = recipe.make_agent(make_env(0, False))
        agent.metadata["flags"] = {"env": args.game, "preset": "fast"}
        train_agent_async(
            run,
            args.workers,
            make_env,
            agent=agent,
            steps=args.stop_at or args.steps,
            global_step_hooks=recipe.make_hooks(args.steps),
            envs_per_worker=recipe.envs_per_worker,
            eval_interval=None,
            stop_event=target,
            resume=True,
        )
        games = read_games(run)
        if len(games) < WINDOW:
            sys.exit(f"{run} has only {len(games)} games; raise --steps.")
        last = target.at if target and target.at else [*running_means(games)][-1]
        print(
            f"{run.name}: step {last.step:,.0f}, {last.elapsed:.0f} s, last {WINDOW} games "
            f"{last.score:.1f}, last 100 {statistics.fmean(x.score for x in games[-100:]):.1f}",
            flush=True,
        )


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
    for run in args.runs:
        _, seconds, scores = np.array([*running_means(read_games(run))]).T
        axes.plot(seconds / 60, scores, label=run.name.rpartition("-")[2].replace("seed", "seed "))
    axes.axhline(PONG_TARGET, color="grey", linestyle=":")
    axes.set(xlabel="Minutes of training, on 2 cores", ylabel=f"Pong, mean of {WINDOW} games")
    axes.set(xlim=0, ylim=(-21.5, 21))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(args.out, dpi=110)


def export(args: argparse.Namespace) -> None:
    """Keep a save's weights alone, at half precision, as a pretrained agent."""
    manifest = json.loads((args.save / "manifest.json").read_text())
    del manifest["run"]
    weights = torch.load(args.save / "model.pt", weights_only=True)
    small = {k: x.half() if k.endswith("weight") else x for k, x in weights.items()}
    folder = ROOT / "examples/atari/pretrained" / manifest["metadata"]["flags"]["env"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(small))
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def main() -> None:
    def count(text: str) -> int:
        return int(float(text))

    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(name: str, action: Any, text: str) -> Any:
        subparser = commands.add_parser(name, help=text)
        subparser.set_defaults(action=action)
        return subparser.add_argument

    add = command("train", train, "train a seed at a time, and print the training score")
    add("game")
    add("--steps", type=count, required=True, help="the length of the schedule")
    add("--stop-at", type=count, help="stop at this step, before the schedule ends")
    add("--target", type=float, help=f"stop when {WINDOW} training games average this")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--workers", type=int, default=2)
    add("--change", nargs="+", default=[], metavar="FIELD=VALUE", help="of FastA3C")
    add("--outdir", type=Path, default=Path("results"))
    command("random", play_at_random, "print a random policy's score")("games", nargs="+")
    add = command("plot", plot, "draw Pong's learning curves")
    add("runs", type=Path, nargs="+")
    add("--out", default=ROOT / "docs/pong.png")
    command("export", export, "make a save into a pretrained agent")("save", type=Path)
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
