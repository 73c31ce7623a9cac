import logging
import shlex
import sys

import pytest

from asyncrl.cli.main import main

MY_ENV = """
import gymnasium as gym
import numpy as np
from toys import Cue


class Lamp(Cue):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 500}

    def __init__(self, pay=1):
        super().__init__()
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.pay * reward, *rest

    def render(self):
        return np.full((31, 45, 3), 20 * self.t, np.uint8)


class Coin(Lamp):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.normal(), *rest


class Faulty(Lamp):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "shape":
            self.observation_space = gym.spaces.Box(0, 1, (3,))
        if fault == "key":
            self.observation_space = gym.spaces.Dict(place=self.observation_space)

    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        results = {"old": (obs, reward, done, info), "reward": (obs, None, done, False, info)}
        return {**results, "none": None, "info": (obs, 0, done, False, None)}[self.fault]


class Varied(Lamp):
    # It pays for a change of action, which a greedy policy never makes on one observation.

    last = None

    def step(self, action):
        obs, _, *rest = super().step(action)
        reward, self.last = float(action != self.last), action
        return 0 * obs, reward, *rest


lamp = Lamp()


def broken():
    return {}["absent"]


def no_env():
    return 5


gym.registry.pop("Lamp-v0", None)
gym.register("Lamp-v0", Lamp)
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd, caplog):
    """Runs a command in this process, beside my_env.py. Gives its output, or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(logging, "basicConfig", lambda **_: caplog.set_level(logging.INFO))
    (tmp_path / "my_env.py").write_text(MY_ENV)

    def run(line, fails=False):
        code = 0
        try:
            main(shlex.split(line))
        except SystemExit as exit_:
            code = exit_.code
        out, err = capfd.readouterr()
        assert bool(code) == fails, (code, err)
        return (code if isinstance(code, str) else err) if fails else out

    yield run
    sys.modules.pop("my_env", None)


@pytest.fixture
def trained(cli):
    """The run "a", which has learned to score 10."""
    cli("train a3c my_env:Lamp --steps 2e3 --lr 0.01 --gamma 0 --mode sync --workers 1 --outdir a")
