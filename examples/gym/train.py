"""Train any agent on any Gymnasium env, with a network built from its spaces.

train.py a3c --env CartPole-v1
train.py acer --env Pendulum-v1 --gamma 0.9 --successful-score -250
train.py a3c --env CartPole-v1 --demo --load results/RUN

A run ends at the env's own reward threshold, unless --successful-score gives another.
"""

import dataclasses
import logging
import os
import shlex
import sys
from datetime import datetime
from typing import Any, Literal

import gymnasium as gym
from command_line import exit_cleanly

from asyncrl import experiments, presets, trust, utils
from asyncrl.config import ScriptFlags, setting
from asyncrl.named import find_hooks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    left_out = ("synchronous", "eval_n_steps")

    algorithm: Literal[*presets.ALGORITHMS] = setting(dataclasses.MISSING, "the agent", flag="")
    env: str = setting("CartPole-v1", "a Gymnasium id")
    mode: Literal["async", "sync", "in-process"] = setting("async", "how workers update")
    lr: float | None = setting(None, "the learning rate", shown="the algorithm's own")
    gamma: float | None = setting(None, "the discount", 0, 1, shown="the algorithm's own")
    use_lstm: bool = setting(False, "give the agent memory")
    normalize: bool | None = setting(None, "standardise observations", shown="if not images")
    seed: int = setting(0, "the seed of the whole run", 0, 2**32 - 1)
    outdir: str = setting("results", "each run gets a new folder in here", metavar="DIR")
    resume: str | None = setting(None, "with the same flags, go on with this run", metavar="DIR")
    load: str | None = setting(None, "start from a saved agent, or a run's best", metavar="DIR")
    demo: bool = setting(False, "evaluate instead of training")

    steps: int = 1_000_000
    envs_per_worker: int = 8
    eval_interval: int = 10_000
    eval_n_episodes: int = 20


def main() -> None:
    args = Flags.from_flags(Flags.parse(__doc__))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    utils.set_random_seed(args.seed)

    def make_env(index: int, test: bool) -> gym.Env[Any, Any]:
        env = gym.make(args.env, max_episode_steps=args.max_episode_len)
        # A greedy agent can play for ever.
        return env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 10_000)

    env = make_env(0, test=False)
    settings = {"lr": args.lr, "recurrent": args.use_lstm, "normalize": args.normalize}
    settings |= {} if args.gamma is None else {"gamma": args.gamma}
    agent = presets.make_agent(args.algorithm, env, **settings)
    if args.load:
        agent.load(args.load)
        agent.optimizer.param_groups[0]["lr"] = agent.optimizer.defaults["lr"]  # Not the save's.
    if args.demo:
        experiments.play_demo(env, agent, None, args.eval_n_episodes)
        return

    agent.metadata["flags"] = args.as_flags()  # So that the asyncrl command knows the env.
    trust.trust_env(args.env, {}, os.getcwd() if ":" in args.env else None)
    hooks = find_hooks(args.hook)
    outdir = args.resume or os.path.join(args.outdir, f"{datetime.now():%Y%m%dT%H%M%S.%f}")
    target = env.spec.reward_threshold if args.successful_score is None else args.successful_score
    again = [sys.executable, *sys.argv, *([] if args.resume else ["--resume", outdir])]
    options = args.for_trainer() | {
        "agent": agent,
        "outdir": outdir,
        "successful_score": target,
        "resume": bool(args.resume),
        "resume_command": shlex.join(again),
    }
    if args.mode == "in-process":
        options = {k: x for k, x in options.items() if k not in ("processes", "envs_per_worker")}
        options |= {"env": env, "eval_env": make_env(0, True), "step_hooks": hooks}
        experiments.train_agent_with_evaluation(**options)
    else:
        options |= {"synchronous": args.mode == "sync", "global_step_hooks": hooks}
        experiments.train_agent_async(make_env=make_env, **options)


if __name__ == "__main__":
    exit_cleanly(main)
