"""Train ACER on an Atari game, or evaluate a trained agent.

train_acer.py 16 --env Breakout
train_acer.py 2 --env Breakout --preset fast
train_acer.py --resume results/RUN
train_acer.py --demo --load results/RUN
"""

import argparse
from typing import Any

import numpy as np
from flags import REAL, Parser, number
from runner import Env, exit_cleanly, run, scale_pixels, set_learning_rate
from torch import nn

from asyncrl.agents.acer import ACER, ACERDiscreteActionHead
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.initializers import init_chainer_default
from asyncrl.nn import RecurrentSequential
from asyncrl.optimizers import SharedAdam, SharedRMSpropEpsInsideSqrt
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.presets import FastA3C
from asyncrl.q_functions import DiscreteActionValueHead
from asyncrl.replay_buffers import EpisodicReplayBuffer

DEFAULTS = {
    "steps": 10_000_000,
    "beta": 0.01,
    "eval_interval": 100_000,
    "eval_n_runs": 10,
    "n_times_replay": 4,
    "replay_start_size": 10_000,
    "replay_capacity": 1_000_000,
}
FAST = {"steps": 1_000_000, "t_max": 20, "lr": 3e-4, "envs_per_worker": 4}


def recipe(args: argparse.Namespace, env: Env) -> tuple[ACER, list[Any]]:
    n_actions = int(env.action_space.n)
    body = nn.Sequential(
        nn.Conv2d(4, 16, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2592, 256),
        nn.ReLU(),
    )
    head = ACERDiscreteActionHead(
        pi=nn.Sequential(nn.Linear(256, n_actions), SoftmaxCategoricalHead()),
        q=nn.Sequential(nn.Linear(256, n_actions), DiscreteActionValueHead()),
    )
    head.apply(init_chainer_default)
    if args.preset == "fast":
        body = FastA3C().make_agent(env, "torch").model[:-1]  # The same, behind a centred input.
    else:
        body.apply(init_chainer_default)
    if args.use_lstm:
        model = RecurrentSequential(body, nn.LSTM(256, 256), head)
    else:
        model = nn.Sequential(body, head)
    if args.preset == "fast":
        optimizer = SharedAdam(model.parameters(), lr=args.lr, eps=1e-5)
    else:
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=4e-3, alpha=0.99)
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
        phi=np.asarray if args.preset else scale_pixels,
        max_grad_norm=40,
        recurrent=args.use_lstm,
        backend=args.backend,
    )
    return agent, [LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def main() -> None:
    parser = Parser(__doc__, DEFAULTS, presets={"fast": FAST})
    parser.add("--preset", str, "fast: Adam, on a centred input", choices=["fast"])
    parser.add("--beta", REAL, "the weight of the entropy bonus")
    parser.add("--n-times-replay", number(0), "replayed updates for each rollout")
    parser.add("--replay-start-size", number(0), "steps that a worker stores before it replays")
    parser.add("--replay-capacity", number(1), "steps that all workers hold, at 7 KB each")
    parser.add("--eval-n-runs", number(1), "games in an evaluation, and in --demo")
    parser.switch("--use-lstm", "put an LSTM of 256 cells before the head")
    run(parser.read(), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
