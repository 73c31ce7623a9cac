"""Train every agent on the small tasks that it serves, with the examples' defaults."""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

from asyncrl import experiments, presets, utils

SECONDS = 300
DQN_EXAMPLE = Path(__file__).parents[1] / "examples/gym/train_dqn.py"
DQN_MODES = {"dqn": [], "dqn-actor-learner": ["--actor-learner", "--num-envs", "2"]}
PRESETS = [f"{name}-preset" if name in DQN_MODES else name for name in presets.ALGORITHMS]
GAMMA_FOR_PENDULUMS = {"a3c": 0.9, "acer": 0.9, "impala": 0.9, "dqn": 0.95}
TASKS = {
    "CartPole-v1": (475, (*PRESETS, *DQN_MODES)),
    "Pendulum-v1": (-250, ("a3c", "acer", "impala", "dqn-preset", *DQN_MODES)),
    "InvertedPendulum-v5": (950, ("a3c", "acer")),
}


def train(algorithm: str, task: str, seed: int, outdir: Path) -> tuple[float, float, float] | None:
    """The steps and seconds to the target, and the mean of 100 new games. None: not reached."""

    def make_env(index: int, test: bool) -> Any:
        return gym.make(task)

    class Deadline(threading.Event):
        def is_set(self) -> bool:
            return time.monotonic() - start > SECONDS

    utils.set_random_seed(seed)
    name = algorithm.removesuffix("-preset")
    flags = {"gamma": GAMMA_FOR_PENDULUMS[name]} if "Pendulum" in task else {}
    flags |= {"act_deterministically": True} if name in ("a3c", "ppo", "acer", "impala") else {}
    agent = presets.make_agent(name, make_env(0, False), **flags)
    start = time.monotonic()
    experiments.train_agent_async(
        outdir,
        2,
        make_env,
        agent=agent,
        envs_per_worker=8,
        steps=10**7,
        eval_interval=20_000,
        eval_n_episodes=100,
        successful_score=TASKS[task][0],
        stop_event=Deadline(),
    )
    if not (outdir / "successful").exists():
        return None
    seconds = time.monotonic() - start
    agent.load(outdir / "successful")
    steps = json.loads((outdir / "successful/manifest.json").read_text())["step"]
    return steps, seconds, experiments.eval_performance(make_env(0, True), agent, None, 100)["mean"]


def train_dqn(mode: str, task: str, seed: int, outdir: Path) -> tuple[float, float, float] | None:
    """As `train`, through the example's own command line."""

    def run(*flags: object) -> str:
        command = [sys.executable, DQN_EXAMPLE, "--env", task, *map(str, flags)]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=SECONDS).decode()

    try:
        goal = "--successful-score", TASKS[task][0]
        run(*DQN_MODES[mode], *goal, "--seed", seed, "--outdir", outdir)
    except subprocess.TimeoutExpired:
        return None
    for folder in outdir.glob("*/successful"):
        saved = json.loads((folder / "manifest.json").read_text())
        words = run("--demo", "--load", folder, "--seed", 1000 + seed).split()
        return saved["step"], saved["run"]["elapsed"], float(words[words.index("mean:") + 1])
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--agents", nargs="+", choices=TASKS["CartPole-v1"][1])
    args, missed = parser.parse_args(), False
    logging.disable(logging.WARNING)  # Every good game of these tasks ends at its time limit.
    print(
        "| Task, and target | Agent | Thousands of steps | Seconds | 100 new games |\n|-|-|-|-|-|"
    )
    for task in args.tasks:
        target, algorithms = TASKS[task]
        for algorithm in (x for x in algorithms if x in (args.agents or algorithms)):
            columns: list[list[str]] = [[], [], []]
            for seed in args.seeds:
                with tempfile.TemporaryDirectory() as outdir:
                    trainer = train_dqn if algorithm in DQN_MODES else train
                    result = trainer(algorithm, task, seed, Path(outdir))
                missed |= result is None
                for i, (column, unit) in enumerate(zip(columns, (1000, 1, 1), strict=True)):
                    column.append(f"{result[i] / unit:.0f}" if result else "missed")
            cells = [f"{task}, {target}", f"`{algorithm}`", *map(", ".join, columns)]
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(f"A run missed its target in {SECONDS} s." if missed else 0)


if __name__ == "__main__":
    main()
