"""Train asynchronous Q-learning or Sarsa on an Atari game, or evaluate a trained agent.

train_q.py 16 --env Breakout --algorithm n-step-q
train_q.py --resume results/RUN
train_q.py --demo --load results/RUN
"""

import dataclasses
from typing import Any, Literal

from flags import AtariFlags
from runner import Env, exit_cleanly, run, set_learning_rate

from asyncrl.agents import Agent, NStepQ, OneStepQ, OneStepSarsa
from asyncrl.config import setting
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.presets import papers

AGENTS = {"n-step-q": NStepQ, "one-step-q": OneStepQ, "one-step-sarsa": OneStepSarsa}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(AtariFlags):
    algorithm: Literal[*AGENTS] = setting("n-step-q", "how targets are made")
    target_update_interval: int = setting(10_000, "steps between copies to the target network")
    final_exploration_steps: int = setting(1_000_000, "steps over which epsilon falls")


def recipe(args: Flags, env: Env) -> tuple[Agent, list[Any]]:
    """The network, optimizer and schedules of Mnih et al. 2016."""
    model = papers.q_network(env)
    agent = AGENTS[args.algorithm](
        model,
        SharedRMSpropEpsInsideSqrt(model.parameters(), lr=args.lr, eps=0.1, alpha=0.99),
        t_max=args.t_max,
        gamma=0.99,
        target_update_interval=args.target_update_interval,
        final_exploration_steps=args.final_exploration_steps,
        eval_epsilon=0.05,  # As in Mnih et al. 2015. A greedy agent can wait for ever to serve.
        phi=papers.scale_pixels,
        max_grad_norm=40.0,
        backend=args.backend,
    )
    return agent, [LinearInterpolationHook(args.steps, args.lr, 0, set_learning_rate)]


def main() -> None:
    run(Flags.read(__doc__), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
