"""Small DQNs for tests."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from toys import Cue, train

from asyncrl import explorers, q_functions
from asyncrl.agents import DQN
from asyncrl.experiments import train_agent_with_evaluation
from asyncrl.nn import Branched
from asyncrl.replay_buffers import ReplayBuffer

MODES = ["in-process", "actor-learner"]


def q_network(inputs=2, n_actions=2, *, dueling=False, atoms=None, width=16):
    """`atoms` is (count, lowest, highest)."""
    count = atoms[0] if atoms else 1
    head = [nn.Linear(width, n_actions * count)]
    if dueling:
        head = [Branched(*head, nn.Linear(width, count)), q_functions.DuelingHead()]
    if atoms:
        head.append(q_functions.DistributionalHead(*atoms))
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), *head)


def make_dqn(model=None, kind=DQN, *, lr=0.01, n_actions=2, **options):
    model = q_network(n_actions=n_actions) if model is None else model
    defaults = {
        "optimizer": torch.optim.Adam(model.parameters(), lr=lr),
        "replay_buffer": ReplayBuffer(10_000),
        "gamma": 0.9,
        "explorer": explorers.ConstantEpsilonGreedy(0.5, gym.spaces.Discrete(n_actions).sample),
        "replay_start_size": 20,
        "minibatch_size": 8,
        "target_update_interval": 20,
    }
    return kind(model, **{**defaults, **options})


def train_dqn(mode, outdir, agent, make_env=Cue, steps=200, hooks=(), **options):
    if mode == "actor-learner":
        options |= {"make_env": lambda i, test: make_env(), "global_step_hooks": hooks}
        return train(outdir, agent=agent, steps=steps, **options)
    options = {"eval_n_steps": None, "eval_n_episodes": 2, "eval_interval": None, **options}
    envs = {"env": make_env(), "eval_env": make_env()}
    return train_agent_with_evaluation(
        agent, steps=steps, outdir=outdir, step_hooks=hooks, **envs, **options
    )[0]


@torch.no_grad()
def q_of(agent, obs):
    output = agent.model(torch.as_tensor(np.asarray([obs], np.float32)))
    return getattr(output, "q_values", output)[0].numpy()
