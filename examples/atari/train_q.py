"""Train asynchronous Q-learning or Sarsa on an Atari game, or evaluate a trained agent.

train_q.py 16 --env Breakout --algorithm n-step-q
train_q.py --resume results/RUN
train_q.py --demo --load results/RUN
"""

import argparse
from typing import Any

from flags import Parser, number
from runner import Env, exit_cleanly, he_initialised, run, scale_pixels, set_learning_rate
from torch import nn

from asyncrl.agents import Agent, NStepQ, OneStepQ, OneStepSarsa
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt

AGENTS = {"n-step-q": NStepQ, "one-step-q": OneStepQ, "one-step-sarsa": OneStepSarsa}
DEFAULTS = {
    "algorithm": "n-step-q",
    "steps": 80_000_000,
    "eval_n_steps": 125_000,
    "target_update_interval": 10_000,
    "final_exploration_steps": 1_000_000,
}


def recipe(args: argparse.Namespace, env: Env) -> tuple[Agent, list[Any]]:
    """The network, optimizer and schedules of Mnih et al. 2016."""
    body = he_initialised(
        nn.Conv2d(4, 16, 8, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2592, 256),
        nn.ReLU(),
    )
    model = nn.Sequential(*body, nn.Linear(256, int(env.action_space.n)))
    agent = AGENTS[args.algorithm](
        model,
        SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=0.1, alpha=0.99),
        t_max=args.t_max,
        gamma=0.99,
        target_update_interval=args.target_update_interval,
        final_exploration_steps=args.final_exploration_steps,
        eval_epsilon=0.05,  # As in Mnih et al. 2015. A greedy agent can wait for ever to serve.
        phi=scale_pixels,
        max_grad_norm=40.0,
        backend=args.backend,
    )
    return agent, [LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def main() -> None:
    parser = Parser(__doc__, DEFAULTS)
    parser.add("--algorithm", str, "how targets are made", choices=list(AGENTS))
    parser.add("--target-update-interval", number(1), "steps between copies to the target network")
    parser.add("--final-exploration-steps", number(1), "steps over which epsilon falls")
    parser.add("--eval-n-steps", number(1), "the length of an evaluation, and of --demo")
    run(parser.read(), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
