"""What the Atari scripts share: the game, and the call to train or play."""

import logging
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from flags import AtariFlags

from asyncrl import WorkerError, experiments, utils, wrappers
from asyncrl.agents import Agent
from asyncrl.named import find_hooks
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

Env = gym.Env[Any, Any]
Recipe = Callable[[Any, Env], tuple[Agent, list[Any]]]  # An agent and its hooks.


def set_learning_rate(env: Env, agent: Any, value: float) -> None:
    for group in agent.optimizer.param_groups:
        group["lr"] = value


def run(args: AtariFlags, recipe: Recipe) -> None:
    logging.basicConfig(level=args.log_level, format="%(message)s")
    utils.set_random_seed(args.seed)  # The trainer derives every worker's and env's seed from it.
    outdir = args.resume or args.outdir

    def make_game(test: bool) -> Env:
        game = make_atari(args.env, max_frames=args.max_frames)
        return wrap_deepmind(game, episode_life=not test, clip_rewards=not test)

    def make_env(index: int, test: bool) -> Env:
        env = make_game(test)
        if args.monitor:
            env = wrappers.Monitor(env, outdir, mode="evaluation" if test else "training")
        return wrappers.Render(env) if args.render else env

    if args.monitor or args.render:
        make_env(0, test=False).close()  # Fails now if an extra or a display is missing.
    with make_game(test=False) as env:
        agent, hooks = recipe(args, env)
    if args.load:
        agent.load(args.load)
    agent.metadata["flags"] = flags = args.as_flags()  # For --load and --resume.

    if args.resume:
        if not any(Path(outdir).glob("*.txt")):  # A new run, whose flags a later resume needs.
            experiments.prepare_output_dir(flags, exp_id=outdir, make_backup=False)
    elif args.monitor or not args.demo:
        outdir = experiments.prepare_output_dir(flags, args.outdir)
        print(f"Output files are saved in {outdir}", flush=True)

    if args.demo:
        with make_env(0, test=True) as env:
            experiments.play_demo(env, agent, args.eval_n_steps, args.eval_n_episodes)
        return

    experiments.train_agent_async(
        outdir,
        make_env=make_env,
        agent=agent,
        global_step_hooks=[*hooks, *find_hooks(args.hook)],
        resume=bool(args.resume),
        resume_command=shlex.join([sys.executable, sys.argv[0], "--resume", outdir]),
        **args.for_trainer(),
    )


def exit_cleanly(main: Callable[[], None]) -> None:
    """Show bad input and failures as a message, not as a traceback."""
    try:
        main()
    except (ValueError, TypeError, ImportError, OSError, WorkerError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
