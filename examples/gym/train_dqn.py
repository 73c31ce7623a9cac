"""Train DQN on a Gymnasium env whose observations are numbers. Box actions use NAF.

train_dqn.py --env Pendulum-v1
train_dqn.py --env CartPole-v1 --double --dueling --actor-learner --num-envs 2
train_dqn.py --resume results/RUN
train_dqn.py --demo --load results/RUN
"""

import argparse
import itertools
import logging
import shlex
import sys
from typing import Any

import gymnasium as gym
from command_line import count, exit_cleanly
from torch import nn

from asyncrl import experiments, explorers, q_functions, replay_buffers, trust, utils, wrappers
from asyncrl.agents import DQN
from asyncrl.bounds import Bounds
from asyncrl.initializers import init_chainer_default
from asyncrl.nn import Branched, to_factorized_noisy
from asyncrl.optimizers import SharedAdam

EXPLORERS = ("epsilon-greedy", "per-actor", "boltzmann", "parameter-noise")
NETWORK_FLAGS = ("env", "n_hidden_channels", "n_hidden_layers", "dueling", "c51", "noisy_net_sigma")
EPSILON_FLAGS = ("start_epsilon", "end_epsilon", "final_exploration_steps")
NOT_RESUMED = ("resume", "load", "demo", "render_train", "render_eval")


def read_flags() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)

    def add(flag: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        text += " (default: %(default)s)" * (default is not None)
        parser.add_argument(flag, type=kind, default=default, help=text, **more)

    def switch(flag: str, text: str) -> None:
        parser.add_argument(flag, action="store_true", help=text)

    add("--env", str, "Pendulum-v1", "a Gymnasium id")
    add("--steps", count, 100_000, "steps to train for")
    add("--max-updates", count, None, "or stop after this many updates")
    add("--successful-score", float, None, "or stop at this mean score")
    add("--seed", int, 0, "the seed of the whole run")
    add("--gpu", int, -1, "the GPU to learn on, or -1 for the CPU")
    switch("--actor-learner", "act and learn in separate processes")
    add("--num-envs", count, 1, "how many actors, with --actor-learner")
    add("--n-hidden-channels", count, 100, "the width of a hidden layer")
    add("--n-hidden-layers", count, 2, "how many there are")
    switch("--double", "let the model pick the next action, and the target value it")
    switch("--dueling", "learn a value and advantages apart")
    add("--c51", float, None, "learn distributions of the scaled return", nargs=2, metavar="BOUND")
    add("--lr", float, 1e-3, "Adam's learning rate")
    add("--gamma", float, 0.99, "the discount")
    add(
        "--reward-scale-factor",
        float,
        None,
        "for training (default: 0.001, or 0.1 for Box actions)",
    )
    add("--minibatch-size", count, 32, "transitions in an update")
    add("--update-interval", count, 1, "steps between updates")
    add("--target-update-interval", count, 100, "steps between moves of the target")
    add("--target-update-method", str, "hard", "how it moves", choices=["hard", "soft"])
    add("--soft-update-tau", float, 0.01, "how far a soft move goes")
    add("--replay-capacity", count, 500_000, "transitions to keep")
    add("--replay-start-size", count, 1000, "transitions before learning starts")
    add("--num-steps", count, 1, "steps in a transition")
    switch("--prioritized-replay", "draw surprising transitions more often")
    add("--explorer", str, EXPLORERS[0], "for Discrete actions", choices=EXPLORERS)
    add("--start-epsilon", float, 1.0, "the first chance of a random Discrete action")
    add("--end-epsilon", float, 0.1, "the last")
    add("--final-exploration-steps", count, 10_000, "steps between the two")
    add("--temperature", float, 0.01, "for boltzmann, in units of the scaled return")
    add("--noisy-net-sigma", float, None, "explore with noisy layers instead")
    add("--eval-interval", count, 10_000, "steps between evaluations")
    add("--eval-n-runs", count, 100, "games in an evaluation")
    add("--outdir", str, "results", "each run gets a new folder in here")
    add("--load", str, None, "start from a saved agent, or a run's best", metavar="DIR")
    add("--resume", str, None, "go on with the run in DIR", metavar="DIR")
    add("--checkpoint-seconds", count, 300, "time between checkpoints")
    switch("--demo", "evaluate instead of training")
    switch("--monitor", "write videos into the output folder")
    switch("--render-train", "show training in a window")
    switch("--render-eval", "show evaluation in a window")

    args = parser.parse_args()
    # A default goes only to a name that the namespace lacks, so these are None unless given.
    unset = argparse.Namespace(**dict.fromkeys([*EPSILON_FLAGS, "temperature"]))
    given = vars(parser.parse_args(namespace=unset))
    if args.resume and (args.demo or args.load):
        parser.error("--resume trains on; to evaluate a run, use --demo --load DIR")
    if source := args.resume or args.load:
        saved = experiments.saved_metadata(source).get("flags", {})
        if saved.keys() - vars(args).keys():
            parser.error(f"{source} is from another script; use that one")
        kept = saved.keys() - NOT_RESUMED if args.resume else saved.keys() & NETWORK_FLAGS
        if "env" in kept and args.env == parser.get_default("env"):  # The user has named none.
            trust.require_trusted_env(source, saved["env"], {}, None)
        parser.set_defaults(**{name: saved[name] for name in kept})
        args = parser.parse_args()
        for name in kept & set(NETWORK_FLAGS) - (set() if args.resume else {"env"}):
            if getattr(args, name) != saved[name]:
                flag = "--" + name.replace("_", "-")
                parser.error(f"{source} was trained with {flag} {saved[name]}; leave {flag} out")
    if args.num_envs > 1 and not args.actor_learner:
        parser.error(f"--num-envs is {args.num_envs}; add --actor-learner")
    if args.noisy_net_sigma is not None and args.explorer != EXPLORERS[0]:
        parser.error(f"--noisy-net-sigma replaces --explorer {args.explorer}; give one")
    with gym.make(args.env) as env:
        is_box = isinstance(env.action_space, gym.spaces.Box)
    way = "Box actions" if is_box else f"--explorer {args.explorer}"
    way = way if args.noisy_net_sigma is None else "--noisy-net-sigma"
    for name in [*EPSILON_FLAGS, "temperature"]:
        readers = ("epsilon-greedy", "parameter-noise") if name in EPSILON_FLAGS else ("boltzmann",)
        if given[name] is not None and way.removeprefix("--explorer ") not in readers:
            parser.error(f"--{name.replace('_', '-')} has no effect with {way}; leave it out")
    trust.trust_env(args.env, {}, None)
    return args


def make_q_function(args: argparse.Namespace, inputs: int, actions: gym.Space[Any]) -> nn.Module:
    width, depth = args.n_hidden_channels, args.n_hidden_layers
    if isinstance(actions, gym.spaces.Box):
        if args.dueling or args.c51 or args.explorer != EXPLORERS[0]:
            raise ValueError(f"{args.env} has Box actions; leave out --dueling, --c51, --explorer.")
        size = actions.low.size
        return q_functions.FCQuadraticStateQFunction(inputs, size, width, depth, actions)
    if not isinstance(actions, gym.spaces.Discrete):
        raise ValueError(f"DQN cannot serve the actions of {args.env}, {actions}. Use A3C.")
    if not (args.dueling or args.c51):
        return q_functions.FCStateQFunctionWithDiscreteAction(inputs, actions.n, width, depth)

    pairs = itertools.pairwise([inputs, *[width] * depth])
    model = nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))
    atoms = 51 if args.c51 else 1
    values = nn.Linear(width, int(actions.n) * atoms)
    if args.dueling:
        model.extend([Branched(values, nn.Linear(width, atoms)), q_functions.DuelingHead()])
    else:
        model.append(values)
    if args.c51:
        model.append(q_functions.DistributionalHead(atoms, *args.c51))
    return model.apply(init_chainer_default)


def make_explorer(args: argparse.Namespace, actions: gym.Space[Any]) -> explorers.Explorer:
    epsilons = args.start_epsilon, args.end_epsilon, args.final_exploration_steps
    if args.noisy_net_sigma is not None:
        return explorers.Greedy()
    if isinstance(actions, gym.spaces.Box):
        return explorers.AdditiveOU(sigma=0.2 * Bounds.of(actions.low, actions.high).span)
    if args.explorer == "per-actor":
        return explorers.PerActorEpsilonGreedy(actions.sample)
    if args.explorer == "boltzmann":
        return explorers.Boltzmann(args.temperature)
    if args.explorer == "parameter-noise":
        return explorers.ParameterNoise(*epsilons)
    return explorers.LinearDecayEpsilonGreedy(*epsilons, actions.sample)


def make_agent(args: argparse.Namespace, env: gym.Env[Any, Any]) -> DQN:
    model = make_q_function(args, gym.spaces.flatdim(env.observation_space), env.action_space)
    if args.noisy_net_sigma is not None:
        to_factorized_noisy(model, args.noisy_net_sigma)
    buffer = replay_buffers.ReplayBuffer(args.replay_capacity, args.num_steps)
    if args.prioritized_replay:
        updates = args.max_updates or (args.steps - args.replay_start_size) / args.update_interval
        buffer = replay_buffers.PrioritizedReplayBuffer(
            args.replay_capacity, betasteps=max(updates, 1), num_steps=args.num_steps
        )
    return DQN(
        model,
        SharedAdam(model.parameters(), lr=args.lr),
        buffer,
        args.gamma,
        make_explorer(args, env.action_space),
        gpu=args.gpu,
        replay_start_size=args.replay_start_size,
        minibatch_size=args.minibatch_size,
        update_interval=args.update_interval,
        target_update_interval=args.target_update_interval,
        target_update_method=args.target_update_method,
        soft_update_tau=args.soft_update_tau,
        double=args.double,
    )


def main() -> None:
    args = read_flags()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    utils.set_random_seed(args.seed)
    outdir = args.resume or args.outdir

    def make_env(index: int, test: bool) -> gym.Env[Any, Any]:
        is_shown = args.render_eval if test else args.render_train
        env = gym.make(args.env)
        if not env.spec.max_episode_steps:  # A greedy agent can play for ever.
            env = gym.wrappers.TimeLimit(env, 10_000)
        if not isinstance(space := env.observation_space, gym.spaces.Box) or space.low.ndim != 1:
            env = gym.wrappers.FlattenObservation(env)
        env = wrappers.CastObservationToFloat32(env)
        if args.monitor:
            env = wrappers.Monitor(env, outdir, mode="evaluation" if test else "training")
        if not test:
            # At 0.001, NAF often fails to learn Pendulum.
            usual = 0.1 if isinstance(env.action_space, gym.spaces.Box) else 1e-3
            scale = args.reward_scale_factor
            env = wrappers.ScaleReward(env, usual if scale is None else scale)
        return wrappers.Render(env) if is_shown else env

    with make_env(0, test=False) as env, make_env(0, test=True):
        agent = make_agent(args, env)
    if args.load:
        agent.load(args.load)
    agent.metadata["flags"] = vars(args)  # For --load and --resume.
    if not args.resume and (args.monitor or not args.demo):
        outdir = experiments.prepare_output_dir(args, args.outdir)
        print(f"Output files are saved in {outdir}", flush=True)

    if args.demo:
        with make_env(0, test=True) as env:
            stats = experiments.eval_performance(env, agent, None, args.eval_n_runs)
        scores = " ".join(f"{name}: {stats[name]}" for name in ("mean", "median", "stdev"))
        print(f"n_runs: {args.eval_n_runs} {scores}")
        return

    def set_rate(env: gym.Env[Any, Any], agent: DQN, step: int) -> None:
        agent.optimizer.param_groups[0]["lr"] = args.lr

    hooks = [set_rate] if args.load or args.resume else []  # A save has a rate of its own.
    options = {
        "agent": agent,
        "outdir": outdir,
        "steps": args.steps,
        "max_updates": args.max_updates,
        "eval_interval": args.eval_interval,
        "eval_n_steps": None,
        "eval_n_episodes": args.eval_n_runs,
        "successful_score": args.successful_score,
        "checkpoint_seconds": args.checkpoint_seconds,
        "resume": bool(args.resume),
        "resume_command": shlex.join([sys.executable, sys.argv[0], "--resume", outdir]),
    }
    if args.actor_learner:
        options |= {"processes": args.num_envs, "make_env": make_env, "global_step_hooks": hooks}
        experiments.train_agent_async(**options)
    else:
        with make_env(0, test=False) as env, make_env(0, test=True) as eval_env:
            options |= {"env": env, "eval_env": eval_env, "step_hooks": hooks}
            experiments.train_agent_with_evaluation(**options)


if __name__ == "__main__":
    exit_cleanly(main)
