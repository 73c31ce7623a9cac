"""Train ACER on an Atari game, or evaluate a trained agent.

train_acer.py 16 --env Breakout
train_acer.py 16 --env Breakout --preset paper
train_acer.py --resume results/RUN
train_acer.py --demo --load results/RUN
"""

import dataclasses
from typing import Any, ClassVar, Literal

import numpy as np
from flags import AtariFlags
from runner import Env, exit_cleanly, run, set_learning_rate

from asyncrl.agents.acer import ACER
from asyncrl.config import setting
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.optimizers import SharedAdam, SharedRMSpropEpsInsideSqrt
from asyncrl.presets import centred, papers
from asyncrl.replay_buffers import EpisodicReplayBuffer

PAPER = {"t_max": 5, "lr": 7e-4}
FAST = {"steps": 1_000_000, "envs_per_worker": 4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(AtariFlags):
    presets: ClassVar = {"paper": PAPER, "fast": FAST}
    unnamed_preset = "paper"
    left_out = ("max_updates", "eval_n_steps")

    preset: Literal["tuned", "paper", "fast"] = setting("tuned", "the recipe")
    beta: float = setting(0.01, "the weight of the entropy bonus")
    n_times_replay: int = setting(4, "replayed updates for each rollout", 0)
    replay_start_size: int = setting(10_000, "steps that a worker stores before it replays", 0)
    replay_capacity: int = setting(1_000_000, "steps that all workers hold, at 7 KB each")
    use_lstm: bool = setting(False, "put an LSTM of 256 cells before the head")

    lr: float = 3e-4
    t_max: int = 20
    steps: int = 10_000_000
    eval_interval: int = 100_000
    eval_n_steps: None = None
    eval_n_episodes: int = 10


def recipe(args: Flags, env: Env) -> tuple[ACER, list[Any]]:
    if args.preset == "paper":
        model = papers.acer_network(env, recurrent=args.use_lstm)
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=4e-3, alpha=0.99)
    else:
        model = centred.acer_network(env, recurrent=args.use_lstm)
        optimizer = SharedAdam(model.parameters(), lr=args.lr, eps=1e-5)
    capacity = args.replay_capacity // args.processes
    if capacity < max(args.replay_start_size, 1):
        raise ValueError(
            f"Each of {args.processes} workers would hold {capacity} steps, and never reach "
            f"--replay-start-size {args.replay_start_size}. Lower it, or raise --replay-capacity."
        )
    agent = ACER(
        model,
        optimizer,
        t_max=args.t_max,
        gamma=0.99,
        replay_buffer=EpisodicReplayBuffer(capacity),
        n_times_replay=args.n_times_replay,
        replay_start_size=args.replay_start_size,
        beta=args.beta,
        phi=papers.scale_pixels if args.preset == "paper" else np.asarray,
        max_grad_norm=40,
        recurrent=args.use_lstm,
        backend=args.backend,
    )
    return agent, [LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def main() -> None:
    run(Flags.read(__doc__), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
