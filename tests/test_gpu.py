"""The learners on a real GPU. Each run has a process of its own, since CUDA spoils a fork."""

import json
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

SAME_AS_ON_THE_CPU = """
import sys
import gymnasium, numpy as np, torch
from asyncrl import presets, utils

saves = []
for gpu in (-1, 0):
    utils.set_random_seed(0)
    env = gymnasium.make("CartPole-v1")
    agent = presets.make_agent(sys.argv[1], env, gpu=gpu, backend="torch", **eval(sys.argv[2]))
    first = {name: x.clone() for name, x in agent.model.state_dict().items()}
    obs, _ = env.reset(seed=0)
    for _ in range(100):
        obs, reward, done, cut, _ = env.step(agent.act(obs))
        agent.observe(obs, reward, done, cut)
        obs = env.reset()[0] if done or cut else obs
    saves.append(agent.saved_parts()["model"].state_dict())
assert torch.cuda.max_memory_allocated() > 0
assert any((first[name] - x).abs().max() > 2e-3 for name, x in saves[1].items())
torch.testing.assert_close(*saves, rtol=1e-3, atol=2e-4)
"""


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"replay_start_size": 64}),
        ("dqn", {"replay_start_size": 64, "dueling": True, "prioritized": True, "normalize": True}),
        ("dqn", {"replay_start_size": 64, "c51": (0, 50)}),
        ("dqn", {"replay_start_size": 64, "recurrent": True}),
        ("impala", {"t_max": 8, "batch_size": 2}),
        ("impala", {"t_max": 8, "batch_size": 2, "recurrent": True}),
    ],
)
def test_updates_equal_those_on_the_cpu(algorithm, settings):
    python("-c", SAME_AS_ON_THE_CPU, algorithm, settings)


@pytest.mark.parametrize(("algorithm", "steps"), [("dqn", 10_000), ("impala", 40_000)])
def test_a_run_learns_and_resumes_and_plays_on_the_cpu(algorithm, steps, tmp_path):
    run, command = tmp_path / "run", ["-m", "asyncrl"]
    train = ["train", algorithm, "CartPole-v1", "--gpu", 0, "--workers", 2, "--outdir", run]
    python(*command, *train, "--steps", steps // 2)
    python(*command, "train", "--resume", run, "--steps", steps)
    result = json.loads(python(*command, "eval", run, "--last", "--episodes", 20, "--json"))
    assert result["mean"] > 60  # A random policy lasts 22 steps.
