"""Train DQN on a Gymnasium env whose observations are numbers. Box actions use NAF.

train_dqn.py --env Pendulum-v1
train_dqn.py --env CartPole-v1 --double --dueling --actor-learner --num-envs 2
train_dqn.py --resume results/RUN
train_dqn.py --demo --load results/RUN
"""

import dataclasses
import logging
import math
import shlex
import sys
from typing import Any, Literal

import gymnasium as gym
from command_line import exit_cleanly

from asyncrl import experiments, explorers, replay_buffers, trust, utils, wrappers
from asyncrl.agents import DQN
from asyncrl.bounds import Bounds
from asyncrl.config import ScriptFlags, setting
from asyncrl.named import find_hooks
from asyncrl.nn import to_factorized_noisy
from asyncrl.optimizers import SharedAdam
from asyncrl.presets import papers

EXPLORERS = ("epsilon-greedy", "per-actor", "boltzmann", "parameter-noise")
NETWORK_FLAGS = ("env", "n_hidden_channels", "n_hidden_layers", "dueling", "c51", "noisy_net_sigma")
EPSILON_FLAGS = ("start_epsilon", "end_epsilon", "final_exploration_steps")
NOT_RESUMED = ("resume", "load", "demo", "render_train", "render_eval")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    spellings = ScriptFlags.spellings | {"processes": "num_envs"}
    left_out = ("synchronous", "eval_n_steps")

    env: str = setting("Pendulum-v1", "a Gymnasium id")
    seed: int = setting(0, "the seed of the whole run", 0, 2**32 - 1)
    gpu: int = setting(-1, "the GPU to learn on, or -1 for the CPU", -1)
    actor_learner: bool = setting(False, "act and learn in separate processes")
    n_hidden_channels: int = setting(100, "the width of a hidden layer")
    n_hidden_layers: int = setting(2, "how many there are")
    double: bool = setting(False, "let the model pick the next action, and the target value it")
    dueling: bool = setting(False, "learn a value and advantages apart")
    c51: tuple[float, float] | None = setting(
        None, "learn distributions of the scaled return", -math.inf, metavar=("LOW", "HIGH")
    )
    lr: float = setting(1e-3, "Adam's learning rate")
    gamma: float = setting(0.99, "the discount", 0, 1)
    reward_scale_factor: float | None = setting(
        None, "for training", -math.inf, shown="0.001, or 0.1 for Box actions"
    )
    minibatch_size: int = setting(32, "transitions in an update")
    update_interval: int = setting(1, "steps between updates")
    target_update_interval: int = setting(100, "steps between moves of the target")
    target_update_method: Literal["hard", "soft"] = setting("hard", "how it moves")
    soft_update_tau: float = setting(0.01, "how far a soft move goes", 0, 1)
    replay_capacity: int = setting(500_000, "transitions to keep")
    replay_start_size: int = setting(1000, "transitions before learning starts")
    num_steps: int = setting(1, "steps in a transition")
    prioritized_replay: bool = setting(False, "draw transitions with large TD errors more often")
    explorer: Literal[*EXPLORERS] = setting(EXPLORERS[0], "for Discrete actions")
    start_epsilon: float = setting(1.0, "the first chance of a random Discrete action", 0, 1)
    end_epsilon: float = setting(0.1, "the last", 0, 1)
    final_exploration_steps: int = setting(10_000, "steps between the two")
    temperature: float = setting(0.01, "for boltzmann, in units of the scaled return")
    noisy_net_sigma: float | None = setting(None, "explore with noisy layers instead")
    outdir: str = setting("results", "each run gets a new folder in here", metavar="DIR")
    load: str | None = setting(None, "start from a saved agent, or a run's best", metavar="DIR")
    resume: str | None = setting(None, "go on with the run in DIR", metavar="DIR")
    demo: bool = setting(False, "evaluate instead of training")
    monitor: bool = setting(False, "write videos into the output folder")
    render_train: bool = setting(False, "show training in a window")
    render_eval: bool = setting(False, "show evaluation in a window")

    steps: int = 100_000
    processes: int = 1
    eval_interval: int = 10_000
    eval_n_episodes: int = 100


def read_flags() -> Flags:
    """The command line, on top of the flags that a loaded or resumed run was started with."""
    given, kept = Flags.parse(__doc__), {}
    if (resumes := "resume" in given) and (given.get("demo") or "load" in given):
        raise ValueError("--resume trains on; to evaluate a run, use --demo --load DIR.")
    if source := given.get("resume") or given.get("load"):
        saved = experiments.saved_metadata(source).get("flags", {})
        if saved.keys() - Flags.flags().keys():
            raise ValueError(f"{source} is from another script; use that one.")
        names = saved.keys() - NOT_RESUMED if resumes else saved.keys() & NETWORK_FLAGS
        kept = {name: saved[name] for name in names}
        if "env" in kept and "env" not in given:
            trust.require_trusted_env(source, kept["env"], {}, None)
        for name in names & given.keys() & set(NETWORK_FLAGS) - (set() if resumes else {"env"}):
            if given[name] != saved[name]:
                flag = "--" + name.replace("_", "-")
                raise ValueError(
                    f"{source} was trained with {flag} {saved[name]}; leave {flag} out."
                )
    args = Flags.from_flags(kept | given)
    for name in ("mirror", "ray"):  # A run from elsewhere does not choose where we connect.
        trust.trust_address(name, given.get(name))
        trust.require_trusted_address(source, name, getattr(args, name))
    find_hooks(args.hook, None if "hook" in given else source)
    if args.processes > 1 and not args.actor_learner:
        raise ValueError(f"--num-envs is {args.processes}; add --actor-learner.")
    if args.noisy_net_sigma is not None and args.explorer != EXPLORERS[0]:
        raise ValueError(f"--noisy-net-sigma replaces --explorer {args.explorer}; give one.")
    with gym.make(args.env) as env:
        is_box = isinstance(env.action_space, gym.spaces.Box)
    way = "Box actions" if is_box else f"--explorer {args.explorer}"
    way = way if args.noisy_net_sigma is None else "--noisy-net-sigma"
    for name in given.keys() & {*EPSILON_FLAGS, "temperature"}:
        readers = ("epsilon-greedy", "parameter-noise") if name in EPSILON_FLAGS else ("boltzmann",)
        if way.removeprefix("--explorer ") not in readers:
            raise ValueError(f"--{name.replace('_', '-')} has no effect with {way}; leave it out.")
    trust.trust_env(args.env, {}, None)
    return args


def make_explorer(args: Flags, actions: gym.Space[Any]) -> explorers.Explorer:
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


def make_agent(args: Flags, env: gym.Env[Any, Any]) -> DQN:
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box | gym.spaces.Discrete):
        raise ValueError(f"DQN cannot serve the actions of {args.env}, {actions}. Use A3C.")
    is_for_discrete = args.dueling or args.c51 or args.explorer != EXPLORERS[0]
    if isinstance(actions, gym.spaces.Box) and is_for_discrete:
        raise ValueError(f"{args.env} has Box actions; leave out --dueling, --c51, --explorer.")
    sizes = [args.n_hidden_channels] * args.n_hidden_layers
    model = papers.gym_dqn_network(env, hidden_sizes=sizes, dueling=args.dueling, c51=args.c51)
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
        if args.monitor:
            env = wrappers.Monitor(env, outdir, mode="evaluation" if test else "training")
        env = papers.gym_dqn_env(env, test, args.reward_scale_factor)
        return wrappers.Render(env) if is_shown else env

    with make_env(0, test=False) as env, make_env(0, test=True):
        agent = make_agent(args, env)
    if args.load:
        agent.load(args.load)
    agent.metadata["flags"] = args.as_flags()  # For --load and --resume.
    if not args.resume and (args.monitor or not args.demo):
        outdir = experiments.prepare_output_dir(args.as_flags(), args.outdir)
        print(f"Output files are saved in {outdir}", flush=True)

    if args.demo:
        with make_env(0, test=True) as env:
            experiments.play_demo(env, agent, None, args.eval_n_episodes)
        return

    def set_rate(env: gym.Env[Any, Any], agent: DQN, step: int) -> None:
        agent.optimizer.param_groups[0]["lr"] = args.lr

    hooks = [set_rate] if args.load or args.resume else []  # A save has a rate of its own.
    hooks += find_hooks(args.hook)
    options = args.for_trainer() | {
        "agent": agent,
        "outdir": outdir,
        "resume": bool(args.resume),
        "resume_command": shlex.join([sys.executable, sys.argv[0], "--resume", outdir]),
    }
    if args.actor_learner:
        experiments.train_agent_async(make_env=make_env, global_step_hooks=hooks, **options)
    else:
        del options["processes"]
        with make_env(0, test=False) as env, make_env(0, test=True) as eval_env:
            options |= {"env": env, "eval_env": eval_env, "step_hooks": hooks}
            experiments.train_agent_with_evaluation(**options)


if __name__ == "__main__":
    exit_cleanly(main)
