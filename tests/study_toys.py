"""Envs and hooks for studies, whose scores and faults are known beforehand."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from toys import mlp

QUICK = "--steps 40 --eval-interval 1000"
PLACE = Path(".")


class Pays(gym.Env):
    """One step, which pays the same for any action."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, fault=None, tag=None, api_token=None):
        self.pay, self.fault, self.token = pay, fault, api_token
        if fault == "at once":
            raise RuntimeError(f"{api_token} is refused")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fault == "reset":
            raise RuntimeError("It cannot begin")
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        if self.fault == "raise" and not Path("mended").exists():
            raise RuntimeError(f"{self.token} has expired")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return np.zeros(1, np.float32), self.pay, True, False, {}


class Peak(Pays):
    """It pays most at x = 0.3, and `scale` times as much."""

    def __init__(self, x=0.9, scale=1):
        super().__init__(-scale * abs(x - 0.3))


class Tall(Peak):
    def __init__(self, x=0.9):
        super().__init__(x, 1000)


def three_actions(observation_space, action_space):
    return mlp(inputs=4, n_actions=3)


def dawdle(env, agent, step):
    time.sleep(0.001)


def hold(env, agent, step):
    """Notes each first step. Once four runs have begun, later ones stall while there is a flag."""
    if step == 1:
        with (PLACE / "starts").open("a") as file:
            file.write("x")
        agent.is_late = (PLACE / "starts").stat().st_size > 4
    while step == 30 and getattr(agent, "is_late", False) and (PLACE / "flag").exists():
        time.sleep(0.01)
