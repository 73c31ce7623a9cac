"""The same DQN in each library: network, Adam, batches of 32, epsilon 0.1 and updates per step."""

import importlib
import random
from typing import Any

import gymnasium
import numpy as np
import torch
from stopwatch import Stopwatch
from torch import nn

CAPACITY, START, LR, TARGET_INTERVAL = 100_000, 1000, 1e-4, 1000
STEPS_PER_UPDATE = {"CartPole": 1, "Breakout": 4}


def layers(game: str) -> list[nn.Module]:
    """The network of PFRL's Gym example, or that of Mnih et al. 2015."""
    if game == "CartPole":
        return [nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 2)]
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    body = [x for convolution in convolutions for x in (convolution, nn.ReLU())]
    return [*body, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4)]


def make_agent(library: Any, game: str, *first: nn.Module, **options: Any) -> Any:
    model = nn.Sequential(*first, *layers(game), library.q_functions.DiscreteActionValueHead())
    n_actions = model[-2].out_features
    return library.agents.DQN(
        model,
        torch.optim.Adam(model.parameters(), LR),
        library.replay_buffers.ReplayBuffer(CAPACITY),
        0.99,
        library.explorers.ConstantEpsilonGreedy(0.1, lambda: random.randrange(n_actions)),
        replay_start_size=START,
        update_interval=STEPS_PER_UPDATE[game],
        target_update_interval=TARGET_INTERVAL,
        **options,
    )


def run_asyncrl(variant: str, game: str, hook: Any, outdir: str) -> None:
    import asyncrl

    def make_env(index: int = 0, test: bool = False) -> Any:
        atari = asyncrl.wrappers.atari_wrappers
        if game == "CartPole":
            return gymnasium.make("CartPole-v1")
        return atari.wrap_deepmind(atari.make_atari(game))

    scaling = [] if game == "CartPole" else [asyncrl.nn.InputNormalization(scale=1 / 255)]
    agent = make_agent(asyncrl, game, *scaling, backend="torch" if "torch" in variant else "auto")
    if "async" in variant:
        asyncrl.experiments.train_agent_async(
            outdir, 1, make_env, agent=agent, eval_interval=None, global_step_hooks=[hook]
        )
    asyncrl.experiments.train_agent_with_evaluation(
        agent, make_env(), 10**9, None, 1, None, outdir, step_hooks=[hook]
    )


def run_pfrl(game: str, hook: Any, outdir: str) -> None:
    """In one process, since its actor-learner mode does not hold a ratio of updates to steps."""
    import peers
    import pfrl

    if game == "CartPole":
        agent, env = make_agent(pfrl, game), peers.OldApi(gymnasium.make("CartPole-v1"), 0)
    else:
        agent = make_agent(pfrl, game, phi=lambda x: np.asarray(x, np.float32) / 255)
        env = peers.pfrl_atari(game, 0)
    pfrl.experiments.train_agent(agent, env, 10**9, outdir, step_hooks=[hook])


def run_sb3(game: str, hook: Any) -> None:
    importlib.import_module("peers")  # Registers the games.
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if game == "CartPole":
        task = {"policy": "MlpPolicy", "env": "CartPole-v1"}
        task["policy_kwargs"] = {"net_arch": [100, 100]}
    else:
        env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4"), 4)
        task = {"policy": "CnnPolicy", "env": env}
    model = DQN(
        **task,
        learning_rate=LR,
        buffer_size=CAPACITY,
        learning_starts=START,
        train_freq=STEPS_PER_UPDATE[game],
        target_update_interval=TARGET_INTERVAL,
        exploration_initial_eps=0.1,
        exploration_final_eps=0.1,
    )
    model.learn(10**9, lambda *_: hook(None, None, model.num_timesteps) or True)


def run(name: str, game: str, threads: int, watch: Stopwatch, outdir: str) -> None:
    def hook(env: Any, agent: Any, step: int) -> None:
        if step > START:
            watch.note(0)

    library, _, variant = name.partition("-")
    torch.set_num_threads(threads)
    if library == "asyncrl":
        run_asyncrl(variant, game, hook, outdir)
    elif library == "pfrl":
        run_pfrl(game, hook, outdir)
    else:
        run_sb3(game, hook)
