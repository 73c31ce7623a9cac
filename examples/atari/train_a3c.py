"""Train A3C on an Atari game, or evaluate a trained agent.

train_a3c.py 16 --env Breakout
train_a3c.py 2 --env Pong --preset fast --steps 1e6
train_a3c.py --resume results/RUN
train_a3c.py --demo --load results/RUN
"""

import argparse
import logging
import shlex
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from flags import read_flags
from torch import nn

from asyncrl import WorkerError, experiments, presets, utils, wrappers
from asyncrl.agents import A3C
from asyncrl.nn import Branched
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


def paper_recipe(args: argparse.Namespace, env: gym.Env[Any, Any]) -> tuple[A3C, list[Any]]:
    """The network, optimizer and schedule of Mnih et al. 2016."""
    model = nn.Sequential(
        nn.Conv2d(4, 16, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2592, 256),
        nn.ReLU(),
        Branched(
            nn.Sequential(nn.Linear(256, int(env.action_space.n)), SoftmaxCategoricalHead()),
            nn.Linear(256, 1),
        ),
    )
    agent = A3C(
        model,
        SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=0.1, alpha=0.99),
        t_max=args.t_max,
        gamma=0.99,
        beta=args.beta,
        phi=lambda frames: np.multiply(frames, 1 / 255, dtype=np.float32),
        max_grad_norm=40.0,
        backend=args.backend,
    )

    def set_learning_rate(env: gym.Env[Any, Any], agent: A3C, value: float) -> None:
        for group in agent.optimizer.param_groups:
            group["lr"] = value

    return agent, [experiments.LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def fast_recipe(args: argparse.Namespace, env: gym.Env[Any, Any]) -> tuple[A3C, list[Any]]:
    recipe = presets.FastA3C(lr=args.lr, beta=args.beta, t_max=args.t_max)
    return recipe.make_agent(env, args.backend), recipe.make_hooks(args.steps)


def main() -> None:
    args = read_flags(__doc__)
    logging.basicConfig(level=args.log_level, format="%(message)s")
    utils.set_random_seed(args.seed)  # The trainer derives every worker's and env's seed from it.
    outdir = args.resume or args.outdir

    def make_game(test: bool) -> gym.Env[Any, Any]:
        game = make_atari(args.env, max_frames=args.max_frames)
        return wrap_deepmind(game, episode_life=not test, clip_rewards=not test)

    def make_env(index: int, test: bool) -> gym.Env[Any, Any]:
        env = make_game(test)
        if args.monitor:
            env = wrappers.Monitor(env, outdir, mode="evaluation" if test else "training")
        return wrappers.Render(env) if args.render else env

    if args.monitor or args.render:
        make_env(0, test=False).close()  # Fails now if an extra or a display is missing.
    with make_game(test=False) as env:
        agent, hooks = (fast_recipe if args.preset == "fast" else paper_recipe)(args, env)
    if args.load:
        agent.load(args.load)
    agent.metadata["flags"] = vars(args)  # For --load and --resume.

    if args.resume:
        if not any(Path(outdir).glob("*.txt")):  # A new run, whose flags a later resume needs.
            experiments.prepare_output_dir(args, exp_id=outdir, make_backup=False)
    elif args.monitor or not args.demo:
        outdir = experiments.prepare_output_dir(args, args.outdir)
        print(f"Output files are saved in {outdir}", flush=True)

    if args.demo:
        with make_env(0, test=True) as env:
            stats = experiments.eval_performance(env, agent, args.eval_n_steps, n_episodes=None)
        scores = " ".join(f"{name}: {stats[name]}" for name in ("mean", "median", "stdev"))
        print(f"n_steps: {args.eval_n_steps} {scores}")
        return

    experiments.train_agent_async(
        outdir,
        args.processes,
        make_env,
        agent=agent,
        steps=args.steps,
        global_step_hooks=hooks,
        envs_per_worker=args.envs_per_worker,
        eval_interval=args.eval_interval,
        eval_n_steps=args.eval_n_steps,
        eval_n_episodes=None,
        profile=args.profile,
        use_tensorboard=args.tensorboard,
        resume=bool(args.resume),
        resume_command=shlex.join([sys.executable, sys.argv[0], "--resume", outdir]),
        checkpoint_seconds=args.checkpoint_seconds,
        max_restarts=args.max_restarts,
        mirror=args.mirror,
    )


if __name__ == "__main__":
    try:
        main()
    except (ValueError, ImportError, OSError, WorkerError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
