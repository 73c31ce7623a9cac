"""The memory and disk that Atari replay takes, under random play, whose lives are shortest."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from main_job import make_env

from asyncrl.replay_buffers import EpisodicReplayBuffer

STEPS = 10_000


def main() -> None:
    env, buffer, rng = make_env(0, False), EpisodicReplayBuffer(), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    env.step(0)  # Loads the screen's kernels.
    tracemalloc.start()
    while len(buffer) < STEPS:
        before, action = obs, rng.integers(4)
        obs, reward, done, *_ = env.step(action)
        buffer.append(before, action, reward, obs, is_state_terminal=done, mu=np.zeros(4))
        if done:
            obs, _ = env.reset()
    memory, _ = tracemalloc.get_traced_memory()
    with tempfile.TemporaryDirectory() as folder:
        buffer.save(path := Path(folder, "replay.npz"))
        sizes = [f"{size / len(buffer) / 1000:.2f} KB" for size in (memory, path.stat().st_size)]
    print("A step of Breakout in replay: {} of memory, {} on disk\n".format(*sizes))


if __name__ == "__main__":
    main()
