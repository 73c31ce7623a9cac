"""Train any agent on any Gymnasium env, with a network built from its spaces.

train.py a3c --env CartPole-v1
train.py acer --env Pendulum-v1 --gamma 0.9 --successful-score -250
train.py a3c --env CartPole-v1 --demo --load results/RUN
"""

import argparse
import logging
import os
import shlex
import sys
from datetime import datetime
from typing import Any

import gymnasium as gym
from command_line import count, exit_cleanly

from asyncrl import experiments, presets, utils


def read_flags() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("algorithm", choices=presets.ALGORITHMS)
    add("--env", default="CartPole-v1", help="a Gymnasium id (default: %(default)s)")
    add("--mode", choices=["async", "sync", "in-process"], default="async")
    add("--processes", type=count, help="how many workers (default: one a core)")
    add("--envs-per-worker", type=count, default=8, help="(default: %(default)s)")
    add("--steps", type=count, default=1_000_000, help="(default: %(default)s)")
    add("--successful-score", type=float, help="stop here (default: the env's own threshold)")
    add("--eval-interval", type=count, default=10_000, help="(default: %(default)s)")
    add("--eval-n-runs", type=count, default=20, help="(default: %(default)s)")
    add("--max-episode-len", type=count, help="(default: the env's own limit, or 10000)")
    add("--lr", type=float, help="(default: the algorithm's own)")
    add("--gamma", type=float, help="the discount (default: 0.99)")
    add("--use-lstm", action="store_true", help="give the agent memory")
    add("--normalize", action="store_true", help="standardise observations as they come")
    add("--seed", type=int, default=0)
    add("--outdir", default="results", help="each run gets a new folder in here")
    add("--resume", metavar="DIR", help="with the same flags, go on with the run in DIR")
    add("--load", metavar="DIR", help="start from a saved agent, or a run's best")
    add("--demo", action="store_true", help="evaluate instead of training")
    return parser.parse_args()


def main() -> None:
    args = read_flags()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    utils.set_random_seed(args.seed)

    def make_env(index: int, test: bool) -> gym.Env[Any, Any]:
        env = gym.make(args.env, max_episode_steps=args.max_episode_len)
        # A greedy agent can play for ever.
        return env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 10_000)

    env = make_env(0, test=False)
    settings = {"lr": args.lr, "recurrent": args.use_lstm, "normalize": args.normalize}
    if args.gamma is not None:
        settings["gamma"] = args.gamma
    agent = presets.make_agent(args.algorithm, env, **settings)
    if args.load:
        agent.load(args.load)
        agent.optimizer.param_groups[0]["lr"] = agent.optimizer.defaults["lr"]  # Not the save's.
    if args.demo:
        stats = experiments.eval_performance(env, agent, None, args.eval_n_runs)
        scores = " ".join(f"{name}: {stats[name]}" for name in ("mean", "median", "stdev"))
        print(f"n_runs: {args.eval_n_runs} {scores}")
        return

    outdir = args.resume or os.path.join(args.outdir, f"{datetime.now():%Y%m%dT%H%M%S.%f}")
    target = env.spec.reward_threshold if args.successful_score is None else args.successful_score
    again = [sys.executable, *sys.argv, *([] if args.resume else ["--resume", outdir])]
    options = {
        "agent": agent,
        "outdir": outdir,
        "steps": args.steps,
        "eval_interval": args.eval_interval,
        "eval_n_steps": None,
        "eval_n_episodes": args.eval_n_runs,
        "successful_score": target,
        "resume": bool(args.resume),
        "resume_command": shlex.join(again),
    }
    if args.mode == "in-process":
        experiments.train_agent_with_evaluation(env=env, eval_env=make_env(0, True), **options)
    else:
        experiments.train_agent_async(
            processes=args.processes,
            make_env=make_env,
            envs_per_worker=args.envs_per_worker,
            synchronous=args.mode == "sync",
            **options,
        )


if __name__ == "__main__":
    exit_cleanly(main)
