"""PPO's CPU seconds to a score, beside Stable-Baselines3's with the settings of RL Baselines3 Zoo.

asyncrl takes its defaults. A run ends when its last 100 training episodes average the target.
Each run is a process of its own, on one thread, whose imports and start-up count too.
"""

import resource
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

from main import PEER_PYTHON, print_table

STEPS, WINDOW = 1_000_000, 100


class Task(NamedTuple):
    target: float
    normalize: bool  # This and the next are the Zoo's, beside its 16 envs and 4 epochs.
    settings: dict[str, Any]


TASKS = {
    "Acrobot-v1": Task(-100, True, {"n_steps": 256, "gae_lambda": 0.94}),
    "LunarLander-v3": Task(
        200, False, {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "ent_coef": 0.01}
    ),
}


def own_steps(env: str, seed: int) -> int:
    from asyncrl import Learner
    from asyncrl.callbacks import EarlyStopping

    stop = EarlyStopping(TASKS[env].target, by="training", window=WINDOW)
    with tempfile.TemporaryDirectory() as outdir:
        learner = Learner("ppo", env, seed=seed, anneal=True, outdir=outdir)
        history = learner.learn(STEPS, [stop], workers=1, eval_interval=STEPS, verbose=False)
    return history.episodes[-1].step


def peer_steps(env: str, seed: int) -> int:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    task, envs = TASKS[env], make_vec_env(env, 16, seed)
    envs = VecNormalize(envs) if task.normalize else envs
    model = PPO("MlpPolicy", envs, n_epochs=4, seed=seed, stats_window_size=WINDOW, **task.settings)

    def goes_on(step: dict[str, Any], _: Any) -> bool:
        last = model.ep_info_buffer if step["dones"].any() else []
        return len(last) < WINDOW or sum(x["r"] for x in last) < WINDOW * task.target

    return model.learn(STEPS, goes_on).num_timesteps


def measure(python: Any, library: str, env: str, seed: int) -> list[str]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = subprocess.check_output([python, __file__, library, env, str(seed)], text=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    steps = int(printed.split()[-1])
    return [f"{seconds:.0f}", f"{steps:,}" if steps < 0.99 * STEPS else "not reached"]


def main(seeds: int) -> None:
    rows = [
        [
            f"{env}, {task.target}",
            str(seed),
            *measure(sys.executable, "asyncrl", env, seed),
            *measure(PEER_PYTHON, "sb3", env, seed),
        ]
        for env, task in TASKS.items()
        for seed in range(seeds)
    ]
    print_table(["PPO", "Seed", "asyncrl, CPU s", "Steps", "Stable-Baselines3", "Steps"], rows)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        main(int(sys.argv[1]))
    else:
        train = own_steps if sys.argv[1] == "asyncrl" else peer_steps
        print(train(sys.argv[2], int(sys.argv[3])))
