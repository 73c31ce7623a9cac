"""Small envs and agents for tests."""

import csv

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents import A3C, ACER, Agent, OneStepQ
from asyncrl.experiments import train_agent_async
from asyncrl.nn import Branched
from asyncrl.optimizers import SharedAdam
from asyncrl.policies import ACERDiscreteActionHead, SoftmaxCategoricalHead
from asyncrl.q_functions import DiscreteActionValueHead
from asyncrl.replay_buffers import EpisodicReplayBuffer


def heads(width, n_actions):
    policy = nn.Sequential(nn.Linear(width, n_actions), SoftmaxCategoricalHead())
    return Branched(policy, nn.Linear(width, 1))


def mlp(inputs=2, n_actions=2, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), heads(width, n_actions))


def make_agent(model=None, lr=0.01, **options):
    model = mlp() if model is None else model
    options = {"t_max": 5, "gamma": 0.9, **options}
    return A3C(model, SharedAdam(model.parameters(), lr=lr), **options)


def acer_head(width, n_actions):
    policy = nn.Sequential(nn.Linear(width, n_actions), SoftmaxCategoricalHead())
    q = nn.Sequential(nn.Linear(width, n_actions), DiscreteActionValueHead())
    return ACERDiscreteActionHead(policy, q)


def make_acer(model=None, optimizer=None, **options):
    model = model or nn.Sequential(nn.Linear(2, 16), nn.Tanh(), acer_head(16, 2))
    replay = {"replay_buffer": EpisodicReplayBuffer(1000), "replay_start_size": 10}
    options = {"t_max": 5, "gamma": 0.9, "n_times_replay": 2, **replay, **options}
    return ACER(model, optimizer or SharedAdam(model.parameters(), lr=0.01), **options)


def make_q(kind=OneStepQ, model=None, **options):
    model = model or nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
    options = {"t_max": 5, "gamma": 0.9, **options}
    return kind(model, SharedAdam(model.parameters(), lr=0.01), **options)


def weights(agent):
    return torch.cat([p.detach().flatten() for p in agent.model.parameters()])


def play(agent, steps, obs=None, reward=1.0):
    obs = np.ones(2, np.float32) if obs is None else obs
    for _ in range(steps):
        agent.act(obs)
        agent.observe(obs, reward, False, False)


class Cue(gym.Env):
    """Ten steps, each paying 1 for the action that the observation points at."""

    observation_space = gym.spaces.Box(0, 1, (2,), np.float32)

    def __init__(self, on_step=None):
        self.action_space = gym.spaces.Discrete(2)
        self.on_step, self.total_steps = on_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, action):
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        if self.on_step:
            self.on_step(self)
        reward = float(action == self.cue)
        return self._show(), reward, self.t == 10, False, {}

    def _show(self):
        self.cue = self.np_random.integers(2)
        return np.eye(2, dtype=np.float32)[self.cue]


class Dial(Cue):
    """It pays for a number near the cue: 50 for a perfect game, and 25 at most without looking."""

    def __init__(self):
        super().__init__()
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        cue = self.cue
        obs, _, *rest = super().step(0)
        return obs, 5 - 5 * abs(float(action[0]) - cue), *rest


gym.register("Cue-v0", Cue)
gym.register("Dial-v0", Dial)


class OneState(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # A subclass may draw from np_random.
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), 1.0, False, False, {}


class Catch(gym.Env):
    """A ball falls down a screen of bytes. A paddle that ignores it scores about -0.7."""

    observation_space = gym.spaces.Box(0, 255, (1, 8, 7), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(7), 3
        return self._draw(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 6)
        landed = self.row == 6
        reward = landed * (1.0 if self.paddle == self.column else -1.0)
        return self._draw(), reward, landed, False, {}

    def _draw(self):
        screen = np.zeros((1, 8, 7), np.uint8)
        screen[0, self.row, self.column] = screen[0, 7, self.paddle] = 255
        return screen


def train(outdir, **options):
    defaults = {"processes": 2, "make_env": lambda i, test: Cue(), "steps": 200}
    options = {**defaults, "eval_interval": None, "eval_n_episodes": 2, **options}
    if "agent" not in options:
        options["agent"] = make_agent()
    return train_agent_async(outdir, **options)


def read_table(path):
    with path.open() as file:
        rows = csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")
        return [{name: float(cell) for name, cell in row.items()} for row in rows]


def score_steps(outdir):
    return [row["steps"] for row in read_table(outdir / "scores.txt")]


class Journal:
    """Lines that any process may append."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, *words):
        with self.path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def read(self):
        return [line.split() for line in self.path.read_text().splitlines()]

    def first_time(self):
        """True for one caller only."""
        try:
            self.path.with_suffix(".once").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


class Idle(Agent):
    def act(self, obs, info=None):
        return 0

    def observe(self, obs, reward, done, reset, info=None):
        pass
