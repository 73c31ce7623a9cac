"""Train DQN on an Atari game with N actors and a learner, or evaluate a trained agent.

train_dqn.py --env Breakout
train_dqn.py 4 --env Pong --dueling --c51 --prioritized-replay
train_dqn.py --resume results/RUN
train_dqn.py --demo --load results/RUN
"""

import dataclasses
from typing import Any, ClassVar, Literal

from flags import AtariFlags
from runner import Env, exit_cleanly, run, set_learning_rate

from asyncrl import explorers
from asyncrl.agents import DQN
from asyncrl.config import setting
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.nn import to_factorized_noisy
from asyncrl.optimizers import SharedAdam
from asyncrl.presets import centred, papers
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer

PAPER = {"lr": 1e-4, "double": False, "num_steps": 1, "steps": 50_000_000, "eval_n_steps": 125_000}
PAPER |= {"replay_capacity": 1_000_000, "replay_start_size": 50_000}
PAPER |= {"target_update_interval": 10_000, "final_exploration_steps": 1_000_000}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(AtariFlags):
    presets: ClassVar = {"paper": PAPER}
    unnamed_preset = "paper"
    left_out = ("t_max", "synchronous")

    preset: Literal["tuned", "paper"] = setting("tuned", "the recipe")
    lr: float = setting(3e-4, "Adam's learning rate, which falls to 0 unless the preset is paper")
    gpu: int = setting(-1, "the GPU to learn on, or -1 for the CPU", -1, 1023)
    double: bool = setting(True, "let the model pick the next action, and the target value it")
    dueling: bool = setting(False, "learn a value and advantages apart")
    c51: bool = setting(False, "learn distributions of the return")
    prioritized_replay: bool = setting(False, "draw transitions with large TD errors more often")
    noisy_net_sigma: float | None = setting(None, "explore with noisy layers, such as 0.5")
    num_steps: int = setting(3, "steps in a transition", 1, 1024)
    replay_capacity: int = setting(200_000, "transitions to keep", 1, 2**32)
    replay_start_size: int = setting(10_000, "transitions before learning starts", 0)
    update_interval: int = setting(4, "steps between updates")
    target_update_interval: int = setting(2000, "steps between copies to the target network")
    final_exploration_steps: int = setting(100_000, "steps over which epsilon falls")
    end_epsilon: float = setting(0.01, "where it falls to", 0, 1)

    processes: int = 1
    steps: int = 10_000_000
    eval_n_steps: int | None = 10_000


def recipe(args: Flags, env: Env) -> tuple[DQN, list[Any]]:
    is_paper = args.preset == "paper"
    network = papers.dqn_network if is_paper else centred.dqn_network
    model = network(env, dueling=args.dueling, c51=(-10, 10) if args.c51 else None)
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
        eval_epsilon=0.05 if is_paper else 0.01,  # A greedy agent can wait for ever to serve.
        backend=args.backend,
    )
    last_lr = args.lr if is_paper else 0
    return agent, [LinearInterpolationHook(args.steps, args.lr, last_lr, set_learning_rate)]


def main() -> None:
    run(Flags.read(__doc__), recipe)


if __name__ == "__main__":
    exit_cleanly(main)
