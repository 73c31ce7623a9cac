"""A3C's defaults play Pong until they average 18. Then Stable-Baselines3's PPO gets as long."""

import subprocess
import tempfile
import time

from main import CORES, HERE, PEER_PYTHON

from asyncrl import Learner
from asyncrl.callbacks import EarlyStopping

STEPS, TARGET, WINDOW = 1_000_000, 18, 20

if __name__ == "__main__":
    stop, start = EarlyStopping(TARGET, by="training", window=WINDOW), time.monotonic()
    with tempfile.TemporaryDirectory() as outdir:
        learner = Learner("a3c", "Pong", outdir=outdir)
        history = learner.learn(STEPS, [stop], workers=CORES, eval_interval=STEPS, verbose=False)
    seconds, games = time.monotonic() - start, history.episodes[-WINDOW:]
    print(f"A3C on Pong: {games[-1].step:,} steps in {seconds:.0f} s;", end=" ")
    print(f"the last {WINDOW} games average {sum(x.score for x in games) / WINDOW:.1f}", flush=True)
    subprocess.run([PEER_PYTHON, HERE / "peers.py", "Pong", f"{seconds:.0f}"], check=True)
