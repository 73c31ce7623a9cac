"""Small parallel envs, and an agent that writes down what it is told."""

import gymnasium as gym
import numpy as np
import torch
from pettingzoo import ParallelEnv

from asyncrl.agents import Agent


class Game(ParallelEnv):
    metadata = {"name": "game"}  # noqa: RUF012
    shown, choices = gym.spaces.Discrete(3), gym.spaces.Discrete(3)

    def __init__(self, names=("a", "b")):
        self.possible_agents = list(names)

    def observation_space(self, agent):
        return self.shown

    def action_space(self, agent):
        return self.choices

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self.observations(), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def result(self, rewards, is_over):
        self.t += 1
        self.agents = [] if is_over else self.agents
        return self.observations(), rewards, self.each(is_over), self.each(False), self.each({})


class Meet(Game):
    """In each of 4 rounds, all get 1 for going to the same place, if it is not the closed one."""

    def observations(self):
        self.closed = int(self.rng.integers(3))
        return self.each(self.closed)

    def step(self, actions):
        places = {int(action) for action in actions.values()}
        return self.result(
            self.each(float(len(places - {self.closed}) == len(places) == 1)), self.t == 3
        )


class Nim(Game):
    """Players take 1 to 3 sticks in turn, and the last stick wins. One who waits has no move."""

    shown = gym.spaces.Dict(
        {"observation": gym.spaces.Discrete(8), "action_mask": gym.spaces.MultiBinary(3)}
    )

    def observations(self):
        if not self.t:
            self.sticks, self.mover = int(self.rng.integers(2, 8)), int(self.rng.integers(2))
        legal = np.arange(3) < self.sticks
        return {
            name: {"observation": self.sticks, "action_mask": legal & (i == self.mover)}
            for i, name in enumerate(self.possible_agents)
        }

    def step(self, actions):
        mover, other = self.possible_agents[self.mover], self.possible_agents[1 - self.mover]
        self.sticks, self.mover = self.sticks - 1 - int(actions[mover]), 1 - self.mover
        assert self.sticks >= 0, "an illegal move"
        won = float(self.sticks == 0)
        return self.result({mover: won, other: -won}, bool(won))


class Recall(Game):
    """Each player sees a cue of its own, then nothing, and then gets 1 for naming its cue."""

    choices = gym.spaces.Discrete(2)

    def observations(self):
        if self.t:
            return self.each(2)
        self.cues = {name: int(self.rng.integers(2)) for name in self.possible_agents}
        return dict(self.cues)

    def step(self, actions):
        is_over = self.t == 1
        return self.result(
            {x: float(is_over and actions[x] == self.cues[x]) for x in actions}, is_over
        )


class Shifts(Game):
    """Player a plays steps 1 and 2. Player b plays 2 to 4, and is cut off. Step t pays t."""

    shown = gym.spaces.Discrete(5)
    choices = gym.spaces.Discrete(3, start=5)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.moves = ["a"], 0, []
        return {"a": 0}, {"a": {"action_mask": [0, 1, 1]}}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action in self.choices for action in actions.values())
        self.t += 1
        self.agents = {1: ["a", "b"], 2: ["b"], 3: ["b"], 4: []}[self.t]
        observations = dict.fromkeys([*actions, *self.agents], self.t)
        rewards = dict.fromkeys(actions, float(self.t))
        return observations, rewards, {"a": self.t == 2}, {"b": self.t == 4}, {}


class Aim(Game):
    """One step, which costs each player its action's distance from 0.5."""

    choices = gym.spaces.Box(-1, 1, (1,))

    def observations(self):
        return self.each(0)

    def step(self, actions):
        assert all(action in self.choices for action in actions.values())
        return self.result({x: -abs(float(actions[x][0]) - 0.5) for x in actions}, True)


class Scribe(Agent):
    """Plays the action in its bias. `log` is shared by all copies, and `episode` is not."""

    saved_attributes = ("model",)

    def __init__(self, action=1):
        self.model, self.episode, log = torch.nn.Linear(1, 1), [], []
        self.model.bias.data.fill_(action)
        self.log, self.note = log, lambda *entry: log.append(entry)

    def act(self, obs, info=None):
        self.episode.append(obs)
        self.note("act", obs, info)
        return int(self.model.bias)

    def observe(self, obs, reward, done, reset, info=None):
        self.note("observe", obs, reward, done, reset)
        if done or reset:
            self.note("episode", self.episode)
            self.episode = []

    def entries(self, kind):
        return [entry[1:] for entry in self.log if entry[0] == kind]
