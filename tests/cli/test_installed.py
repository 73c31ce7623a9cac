"""The command as it is installed from a wheel, outside the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).parents[2]
MINE = """
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import asyncrl
from asyncrl.policies import MultiCategoricalHead

assert "installed" in asyncrl.__file__


class Orders(gym.Env):
    # Half a point for naming the item, and half for the sign of the amount. Chance gets 0.42.
    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}
    observation_space = spaces.Dict(item=spaces.Discrete(3), amount=spaces.Box(-1, 1, (1,)))
    action_space = spaces.MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"item": self.np_random.integers(3), "amount": self.np_random.choice([-1, 1], 1)}
        return self.obs, {}

    def step(self, action):
        wanted = self.obs["item"], self.obs["amount"][0] > 0
        return self.obs, float(np.mean(action == wanted)), True, False, {}

    def render(self):
        return np.full((8, 8, 3), 200, np.uint8)


class Clerk(nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        self.items = nn.Embedding(observations["item"].n, 7)
        self.body = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU())
        self.policy = nn.Sequential(nn.Linear(16, 5), MultiCategoricalHead(actions.nvec))
        self.value = nn.Linear(16, 1)

    def forward(self, obs):
        x = self.body(torch.cat([self.items(obs["item"]), obs["amount"]], dim=1))
        return self.policy(x), self.value(x)
"""


def test_an_own_env_and_model_go_through_every_command(tmp_path):
    source, installed, work = (tmp_path / name for name in ("source", "installed", "work"))
    shutil.copytree(ROOT / "asyncrl", source / "asyncrl", ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "."], cwd=source, check=True)
    (wheel,) = source.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", installed, wheel], check=True)
    work.mkdir()
    (work / "mine.py").write_text(MINE)
    where = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(installed)}, "text": True}

    def command(line):
        return [installed / "bin/asyncrl", *line.split()]

    def run(line):
        return subprocess.run(command(line), **where, check=True, stdout=subprocess.PIPE).stdout

    line = "train a3c mine:Orders --model mine:Clerk --lr 0.005 --steps 1e9 --eval-interval 200"
    with subprocess.Popen(command(f"{line} --outdir a"), **where, stderr=subprocess.PIPE) as train:
        next(line for line in train.stderr if "mean score" in line)
        train.send_signal(signal.SIGINT)
        assert train.stderr.read().endswith("To go on: asyncrl resume a\n")
    step = int(next(work.glob("a/*_except")).name.partition("_")[0])
    run(f"resume a --steps {step + 1500}")
    assert json.loads(run("eval a --last --json"))["mean"] > 0.95
    run("watch a --video a.gif")
    assert (work / "a.gif").stat().st_size

    run("export a --last --no-sample --out policy.onnx")
    onnxruntime.disable_telemetry_events()
    inputs = {"obs.item": np.array([2, 0, 1]), "obs.amount": np.float32([[1], [-1], [1]])}
    actions = onnxruntime.InferenceSession(work / "policy.onnx").run(None, inputs)[0]
    assert actions.tolist() == [[2, 1], [0, 0], [1, 1]]
