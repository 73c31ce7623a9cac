"""Train DQN on an Atari game with N actors and a learner, or evaluate a trained agent.

train_dqn.py --env Breakout
train_dqn.py 4 --env Pong --double --dueling --c51 --prioritized-replay --num-steps 3
train_dqn.py --resume results/RUN
train_dqn.py --demo --load results/RUN
"""

import argparse
from typing import Any

from flags import REAL, Parser, number
from runner import Env, exit_cleanly, he_initialised, run, set_learning_rate
from torch import nn

from asyncrl import explorers, q_functions
from asyncrl.agents import DQN
from asyncrl.nn import Branched, InputNormalization, to_factorized_noisy
from asyncrl.optimizers import SharedAdam
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer

DEFAULTS = {
    "processes": 1,
    "steps": 50_000_000,
    "lr": 1e-4,
    "gpu": -1,
    "eval_n_steps": 125_000,
    "replay_capacity": 1_000_000,
    "replay_start_size": 50_000,
    "num_steps": 1,
    "update_interval": 4,
    "target_update_interval": 10_000,
    "final_exploration_steps": 1_000_000,
    "end_epsilon": 0.01,
}


def make_q_function(args: argparse.Namespace, n_actions: int) -> nn.Module:
    """The network of Mnih et al. 2015. It takes bytes, as replay stores them."""
    atoms = 51 if args.c51 else 1

    def tower(outputs: int) -> nn.Module:
        hidden = he_initialised(nn.Linear(3136, 512), nn.ReLU())
        return nn.Sequential(*hidden, nn.Linear(512, outputs * atoms))

    model = nn.Sequential(
        InputNormalization(scale=1 / 255),
        *he_initialised(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
        *he_initialised(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
        *he_initialised(nn.Conv2d(64, 64, 3), nn.ReLU()),
        nn.Flatten(),
    )
    if args.dueling:
        model.extend([Branched(tower(n_actions), tower(1)), q_functions.DuelingHead()])
    else:
        model.append(tower(n_actions))
    if args.c51:
        model.append(q_functions.DistributionalHead(atoms, v_min=-10, v_max=10))
    return model


def recipe(args: argparse.Namespace, env: Env) -> tuple[DQN, list[Any]]:
    model = make_q_function(args, int(env.action_space.n))
    explorer: explorers.Explorer = explorers.LinearDecayEpsilonGreedy(
        1.0, args.end_epsilon, args.final_exploration_steps, env.action_space.sample
    )
    if args.noisy_net_sigma is not None:
        to_factorized_noisy(model, args.noisy_net_sigma)
        explorer = explorers.Greedy()
    buffer = ReplayBuffer(args.replay_capacity, args.num_steps)
    if args.prioritized_replay:
        updates = max(args.steps / args.update_interval, 1)
        buffer = PrioritizedReplayBuffer(
            args.replay_capacity, betasteps=updates, num_steps=args.num_steps
        )
    agent = DQN(
        model,
        SharedAdam(model.parameters(), lr=args.lr, eps=1.5e-4),  # As in Hessel et al. 2018.
        buffer,
        gamma=0.99,
        explorer=explorer,
        gpu=args.gpu,
        replay_start_size=args.replay_start_size,
        update_interval=args.update_interval,
        target_update_interval=args.target_update_interval,
        double=args.double,
        eval_epsilon=0.05,  # A greedy agent can wait for ever to serve.
        backend=args.backend,
    )
    return agent, [lambda env, agent, step: set_learning_rate(env, agent, args.lr)]


def main() -> None:
    parser = Parser(__doc__, DEFAULTS, has_rollouts=False)
    add, switch = parser.add, parser.switch
    add("--lr", REAL, "Adam's learning rate")
    add("--gpu", number(-1, 1023), "the GPU to learn on, or -1 for the CPU")
    switch("--double", "let the model pick the next action, and the target value it")
    switch("--dueling", "learn a value and advantages apart")
    switch("--c51", "learn distributions of the return")
    switch("--prioritized-replay", "draw surprising transitions more often")
    add("--noisy-net-sigma", REAL, "explore with noisy layers, such as 0.5")
    add("--num-steps", number(1, 1024), "steps in a transition")
    add("--replay-capacity", number(1, 2**32), "transitions to keep")
    add("--replay-start-size", number(0), "transitions before learning starts")
    add("--update-interval", number(1), "steps between updates")
    add("--target-update-interval", number(1), "steps between copies to the target network")
    add("--final-exploration-steps", number(1), "steps over which epsilon falls")
    add("--end-epsilon", number(0, 1, whole=False), "where it falls to")
    add("--eval-n-steps", number(1), "the length of an evaluation, and of --demo")
    run(parser.read(), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
