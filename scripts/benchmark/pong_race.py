"""A3C plays Pong until it averages 18. Stable-Baselines3's PPO gets its median time."""

import statistics
import subprocess
import tempfile
import time

from main import CORES, HERE, PEER_PYTHON

from asyncrl import Learner
from asyncrl.callbacks import EarlyStopping

STEPS, TARGET, WINDOW = 1_000_000, 18, 20
SEEDS = range(50, 55)  # The recipe was not tuned on them.


def race(seed: int) -> tuple[int, float]:
    """The steps and seconds until the target, or until the run's end."""
    stop, start = EarlyStopping(TARGET, by="training", window=WINDOW), time.monotonic()
    with tempfile.TemporaryDirectory() as outdir:
        learner = Learner("a3c", "Pong", outdir=outdir, seed=seed)
        history = learner.learn(STEPS, [stop], workers=CORES, eval_interval=STEPS, verbose=False)
    seconds, games = time.monotonic() - start, history.episodes[-WINDOW:]
    print(f"A3C on Pong, seed {seed}: {games[-1].step:,} steps in {seconds:.0f} s;", end=" ")
    print(f"the last {WINDOW} games average {sum(x.score for x in games) / WINDOW:.1f}", flush=True)
    return games[-1].step, seconds


if __name__ == "__main__":
    steps, seconds = map(statistics.median, zip(*map(race, SEEDS), strict=True))
    print(f"Median: {steps:,} steps, {seconds:.0f} s", flush=True)
    subprocess.run([PEER_PYTHON, HERE / "peers.py", "Pong", f"{seconds:.0f}"], check=True)
