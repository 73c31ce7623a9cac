"""PPO's steps per CPU second beside Stable-Baselines3's, with the same network and minibatches.

Both take their defaults: batches of 2048 steps, 10 epochs, minibatches of 64, and two towers of 64
by 64. Each plays in a process of its own, on one thread, and they take turns.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from main import PEER_PYTHON, print_table

BATCH = 2048
CASES = [(env, count) for env in ("LunarLander-v3", "Hopper-v5") for count in (1, 8)]


def own_trainer(env: str, count: int) -> Callable[[int], Any]:
    from asyncrl import experiments, presets

    agent = presets.make_agent("ppo", gym.make(env), update_interval=BATCH)

    def train(steps: int) -> None:
        with tempfile.TemporaryDirectory() as outdir:
            options = {"steps": steps, "eval_interval": None, "envs_per_worker": count}
            experiments.train_agent_async(
                outdir, 1, lambda *_: gym.make(env), agent=agent, **options
            )

    return train


def peer_trainer(env: str, count: int) -> Callable[[int], Any]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    return PPO("MlpPolicy", make_vec_env(env, count), n_steps=BATCH // count, seed=0).learn


def cpu_seconds(train: Callable[[int], Any], steps: int) -> float:
    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = now()
    train(steps)
    return now() - start


def serve(library: str) -> None:
    """A run's start and end cancel out in the difference of a long run and a short one."""
    torch.set_num_threads(1)
    make, batches = (own_trainer, 16) if library == "asyncrl" else (peer_trainer, 2)
    for line in sys.stdin:
        train = make(*CASES[int(line)])
        if library == "asyncrl":
            train(BATCH)  # This loads the kernels.
        short, long = (cpu_seconds(train, BATCH * n) for n in (1, 1 + batches))
        print(BATCH * batches / (long - short), flush=True)


def main(rounds: int) -> None:
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = [sys.executable, __file__, "asyncrl"], [PEER_PYTHON, __file__, "sb3"]
    with (
        subprocess.Popen(commands[0], **pipes) as own,
        subprocess.Popen(commands[1], **pipes) as peer,
    ):

        def ask(child: Any, case: int) -> float:
            print(case, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        rows = []
        for case, (env, count) in enumerate(CASES):
            rates = [(ask(own, case), ask(peer, case)) for _ in range(rounds)]
            a, b = map(statistics.median, zip(*rates, strict=True))
            rows.append([env, str(count), f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.1f}"])
    print_table(
        ["PPO", "Envs", "asyncrl, steps per CPU second", "Stable-Baselines3", "Times"], rows
    )


if __name__ == "__main__":
    main(int(sys.argv[1])) if sys.argv[1].isdigit() else serve(sys.argv[1])
