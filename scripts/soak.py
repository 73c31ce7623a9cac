"""Break training runs with seeded random faults, and check that each one resumes whole."""

import argparse
import collections
import contextlib
import csv
import errno
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from processes import happens, job, live_members, wait_until
from torch import nn

from asyncrl import WorkerError
from asyncrl.agents import A3C
from asyncrl.experiments import train_agent_async
from asyncrl.nn import Branched
from asyncrl.optimizers import SharedAdam
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.storage import folders

FAULTS = ("kill a worker", "kill the supervisor", "signal", "kill mid-save", "full disk")
PROBLEMS = ("hangs", "orphans", "unreadable checkpoints", "lost intervals", "bad resumes")
CHECKPOINT_FREQ, EVAL_INTERVAL = 500, 300
SECONDS_TO_END = 10
CONTEXT = multiprocessing.get_context("fork")


def make_agent() -> A3C:
    policy = nn.Sequential(nn.Linear(32, 2), SoftmaxCategoricalHead())
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), Branched(policy, nn.Linear(32, 1)))
    return A3C(model, SharedAdam(model.parameters()), t_max=5, gamma=0.99)


def train(outdir: Path, steps: int, hook: Callable[..., None], **options: Any) -> None:
    options = {"processes": 2, "eval_n_episodes": 2, "max_episode_len": 50, **options}
    train_agent_async(
        outdir,
        make_env=lambda index, test: gym.make("CartPole-v1"),
        agent=make_agent(),
        steps=steps,
        eval_interval=EVAL_INTERVAL,
        checkpoint_freq=CHECKPOINT_FREQ,
        global_step_hooks=[hook],
        resume=True,
        **options,
    )


class Trial:
    """One trainer, in a process group of its own, and one fault."""

    def __init__(self, outdir: Path, fault: str, rng: random.Random) -> None:
        self.outdir, self.fault, self.rng = outdir, fault, rng
        self.step, self.fault_step = CONTEXT.RawValue("q", 0), CONTEXT.RawValue("q", 0)
        self.armed = CONTEXT.RawValue("b", 0)
        self.writes_before_fault = rng.randrange(8)
        self.options = {"processes": rng.randint(1, 3), "max_restarts": rng.randrange(2)}
        self.steps = 10**9

    def run(self, main: Callable[[], None], disturb: Callable[[int], None]) -> list[str]:
        def run_until_it_fails() -> None:
            with contextlib.suppress(WorkerError):
                main()

        with job(run_until_it_fails) as process:
            disturb(process.pid)
            if not happens(lambda: process.exitcode is not None, SECONDS_TO_END):
                return ["hangs"]
            return [] if happens(lambda: not live_members(process.pid), 5) else ["orphans"]

    def note_step(self, env: Any, agent: Any, step: int) -> None:
        self.step.value = step
        time.sleep(0.0003)  # An env that takes some time, so that saves are not back to back.

    def train_on_faulty_disk(self) -> None:
        write = folders._write_flushed

        def faulty_write(path: Path, content: bytes) -> None:
            self.writes_before_fault -= self.armed.value
            if self.writes_before_fault >= 0:
                return write(path, content)
            write(path, content[: len(content) // 2])
            self.fault_step.value = self.fault_step.value or self.step.value
            if self.fault == "kill mid-save":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        folders._write_flushed = faulty_write
        train(self.outdir, self.steps, self.note_step, **self.options)

    def inject(self, supervisor: int) -> None:
        rng, target = self.rng, newest_step(self.outdir) + self.rng.randrange(1, 1200)
        if rng.random() < 0.1 and self.fault not in ("kill mid-save", "full disk"):
            wait_until(lambda: len(live_members(supervisor)) > 1)  # During start-up.
        else:
            wait_until(lambda: self.step.value >= target)
        if self.fault in ("kill mid-save", "full disk"):
            self.armed.value = 1
            wait_until(lambda: self.fault_step.value)
        else:
            self.fault_step.value = self.step.value
        with contextlib.suppress(ProcessLookupError):
            if self.fault == "kill a worker":
                os.kill(
                    rng.choice(sorted(set(live_members(supervisor)) - {supervisor})), signal.SIGKILL
                )
            elif self.fault == "kill the supervisor":
                os.kill(supervisor, signal.SIGKILL)
            restarts = self.fault == "kill a worker" and self.options["max_restarts"]
            if restarts or self.fault == "full disk":  # These go on, until they are told to stop.
                time.sleep(rng.uniform(0, 0.3))
            if restarts or self.fault in ("signal", "full disk"):
                send = rng.choice([os.kill, os.killpg])
                send(supervisor, rng.choice([signal.SIGINT, signal.SIGTERM]))

    def check(self) -> list[str]:
        problems = self.run(self.train_on_faulty_disk, self.inject)
        for folder in [*self.outdir.glob("[0-9]*_*"), *self.outdir.glob("best")]:
            try:
                make_agent().load(folder)
            except ValueError:
                problems.append("unreadable checkpoints")
        # The save that was under way at the fault may be lost, but never the one before it.
        saved = newest_step(self.outdir)
        if saved < (self.fault_step.value // CHECKPOINT_FREQ - 1) * CHECKPOINT_FREQ:
            problems.append("lost intervals")
        end = saved + EVAL_INTERVAL
        problems += self.run(lambda: train(self.outdir, end, self.note_step), lambda pid: None)
        if not is_complete(self.outdir, end):
            problems.append("bad resumes")
        return problems


def newest_step(outdir: Path) -> int:
    return max((int(path.name.split("_")[0]) for path in outdir.glob("[0-9]*_*")), default=0)


def is_complete(outdir: Path, steps: int) -> bool:
    if not (outdir / f"{steps}_finish").exists():
        return False
    rows = list(csv.DictReader((outdir / "scores.txt").read_text().splitlines(), delimiter="\t"))
    best = json.loads((outdir / "best/manifest.json").read_text())["score"]
    in_order = [int(row["steps"]) for row in rows] == [
        *range(EVAL_INTERVAL, steps + 1, EVAL_INTERVAL)
    ]
    return in_order and best >= max(float(row["mean"]) for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable()
    torch.set_num_threads(1)
    rng, counts = random.Random(args.seed), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "warm-up"), 10, lambda *_: None)  # Compiles, before any clock runs.
        for number in range(args.faults):
            # Each run suffers every fault once, in a row.
            outdir, place = Path(scratch, str(number // len(FAULTS))), number % len(FAULTS)
            if place == 0:
                order = rng.sample(FAULTS, len(FAULTS))
            problems = Trial(outdir, order[place], random.Random(rng.random())).check()
            counts.update(problems)
            if problems:
                print(f"Fault {number} ({order[place]}): {', '.join(problems)}", flush=True)
    print(f"{args.faults} faults: {', '.join(f'{counts[name]} {name}' for name in PROBLEMS)}")
    sys.exit(bool(counts))


if __name__ == "__main__":
    main()
