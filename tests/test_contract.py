"""What every agent in the table does, in every mode and on every backend."""

import inspect
import json
from typing import get_args

import pytest
import torch
from toys import Cue, read_table, weights

from asyncrl import Learner
from asyncrl.config.options import KEYS
from asyncrl.presets import ALGORITHMS, make_agent

# For Cue, and for a short run. An agent takes those that it has.
QUICK = {"gamma": 0.5, "t_max": 5, "replay_start_size": 50, "n_times_replay": 1}
QUICK |= {"target_update_interval": 50, "minibatch_size": 16}
OF_PPO = {"update_interval": 64, "minibatch_size": 32, "epochs": 2}
MODES = get_args(KEYS["mode"].kind)
HAVE_A_LEARNER = ("dqn", "impala")
STEPS = 1500


def new_learner(algorithm, folder, backend, seed=0):
    declared = inspect.signature(type(make_agent(algorithm, Cue()))).parameters
    settings = {name: value for name, value in QUICK.items() if name in declared}
    settings |= OF_PPO if algorithm == "ppo" else {}
    own = {"lr": 0.01, "hidden_sizes": [16], "backend": backend, "seed": seed}
    return Learner(algorithm, "toys:Cue", outdir=folder, **own, **settings)


def learn(learner, steps, mode, workers=2, eval_interval=500):
    counts = {} if mode == "in-process" else {"workers": workers, "envs_per_worker": 2}
    return learner.learn(
        steps, mode=mode, eval_interval=eval_interval, eval_episodes=4, verbose=False, **counts
    )


def state_of(agent):
    return {name: getattr(agent, name).state_dict() for name in agent.saved_attributes}


def updates_in(save):
    return int(torch.load(save / "optimizer.pt")["state"][0]["step"])


def case(algorithm, mode, backend):
    """On torch, the quick tier has every agent in one mode, and one agent in every mode."""
    is_quick = backend == "compiled" or mode == "async" or algorithm == "a3c"
    return pytest.param(algorithm, mode, backend, marks=() if is_quick else pytest.mark.slow)


CASES = [
    case(algorithm, mode, backend)
    for backend in ("compiled", "torch")
    for algorithm in ALGORITHMS
    for mode in MODES
    if mode != "sync" or algorithm not in HAVE_A_LEARNER
]


@pytest.mark.parametrize(("algorithm", "mode", "backend"), CASES)
def test_it_trains_saves_resumes_and_evaluates(tmp_path, algorithm, mode, backend):
    learner = new_learner(algorithm, folder := tmp_path / "run", backend)
    learn(learner, STEPS, mode)
    assert learner.agent.backend == backend
    # Cue pays 10 for a perfect game, and 5 for chance. No drawn policy is perfect without training.
    assert learner.action_probability([[1, 0], [0, 1]]).diagonal().min() > 0.8
    assert learner.evaluate(5)["mean"] > 8

    finish = folder / f"{STEPS}_finish"
    saved = Learner.load(finish).agent
    assert torch.equal(weights(saved), weights(learner.agent))
    for name, state in state_of(learner.agent).items():
        other = state_of(saved)[name]
        torch.testing.assert_close(other.get("state", other), state.get("state", state))

    resumed = Learner.load(folder)
    resumed.learn(500, verbose=False)
    assert [row["steps"] for row in read_table(folder / "scores.txt")] == [500, 1000, 1500, 2000]
    assert updates_in(folder / "2000_finish") > 1.2 * updates_in(finish)
    assert json.loads((folder / "2000_finish/manifest.json").read_text())["run"]["episodes"] > 190

    resumed.save(tmp_path / "policy")
    policy = Learner.load(tmp_path / "policy")
    assert policy.predict([[1, 0], [0, 1]], deterministic=True).tolist() == [0, 1]
    assert policy.evaluate(5)["mean"] > 8


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_seed_repeats_a_run_in_one_process_whatever_it_evaluates(tmp_path, algorithm, backend):
    mode = "in-process" if algorithm in HAVE_A_LEARNER else "async"

    def run(name, seed, interval):
        learner = new_learner(algorithm, tmp_path / name, backend, seed)
        before = weights(learner.agent)
        learn(learner, 120, mode, workers=1, eval_interval=interval)
        assert not torch.equal(weights(learner.agent), before)
        return weights(learner.agent)

    assert torch.equal(first := run("first", 1, 1000), run("evaluated", 1, 33))
    assert not torch.equal(run("other", 2, 1000), first)


@pytest.mark.parametrize("algorithm", HAVE_A_LEARNER)
def test_one_with_a_learner_cannot_be_synchronous(tmp_path, algorithm):
    with pytest.raises(ValueError, match="cannot be synchronous"):
        learn(new_learner(algorithm, tmp_path / "run", "auto"), 100, "sync")
    assert not (tmp_path / "run").exists()
