"""Synchronous training, and training in the caller's process."""

import copy
import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from tiers import slow
from torch import nn
from toys import Cue, Idle, Journal, heads, make_agent, mlp, read_table, score_steps, train, weights

from asyncrl import WorkerError
from asyncrl.agents import A3C
from asyncrl.experiments import LinearInterpolationHook, train_agent_with_evaluation
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.presets import make_agent as default_agent
from asyncrl.utils import set_random_seed


def set_rate(env, agent, value):
    agent.optimizer.param_groups[0]["lr"] = value


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("a3c", "CartPole-v1", {"normalize": True, "recurrent": True}),
        ("a3c", "Pendulum-v1", {"backend": "torch", "normalize": True}),
        ("acer", "CartPole-v1", {"replay_start_size": 20}),
        slow("one-step-sarsa", "CartPole-v1", {"target_update_interval": 50}),
    ],
)
def test_a_synchronous_run_repeats_bit_for_bit_whatever_the_timing(
    tmp_path, algorithm, env, options
):
    def jitter(*_):
        time.sleep(random.SystemRandom().choice([0] * 20 + [0.003]))

    def run(name, seed, **more):
        set_random_seed(seed)
        agent = default_agent(algorithm, gym.make(env), t_max=7, **options)
        hooks = [jitter, LinearInterpolationHook(500, 0.01, 0, set_rate)]
        more |= {"processes": 3, "envs_per_worker": 2, "steps": 500, "eval_interval": 200}
        more |= {"make_env": lambda *_: gym.make(env), "global_step_hooks": hooks}
        train(tmp_path / name, agent=agent, synchronous=True, **more)
        return agent.encode_state(), [
            row["mean"] for row in read_table(tmp_path / name / "scores.txt")
        ]

    first = run("first", 1)
    assert run("again", 1, start_method="spawn" if algorithm == "acer" else "fork") == first
    assert run("other", 2)[0] != first[0]
    assert len(first[1]) == 2


def test_one_update_follows_the_mean_gradient_of_all_rollouts(tmp_path, backend):
    journal, model = Journal(tmp_path / "journal"), mlp()
    reference = copy.deepcopy(model)

    class Recorded(Cue):
        def step(self, action):
            journal.add(self.cue, action)
            return super().step(action)

    def rmsprop(network):
        return SharedRMSpropEpsInsideSqrt(network.parameters(), lr=0.1, eps=0.1)

    agent = A3C(model, rmsprop(model), 12, gamma=0, beta=0.1, max_grad_norm=2, backend=backend)
    options = {"processes": 3, "steps": 36, "make_env": lambda *_: Recorded()}
    train(tmp_path / "run", agent=agent, synchronous=True, **options)

    cues, actions = torch.tensor([list(map(int, row)) for row in journal.read()]).T
    policy, values = reference(torch.eye(2)[cues])
    errors = (cues == actions).float() - values[:, 0]
    losses = -errors.detach() * policy.log_prob(actions) - 0.1 * policy.entropy() + errors**2 / 4
    (losses.sum() / 3).backward()
    assert nn.utils.clip_grad_norm_(reference.parameters(), 2) > 2
    rmsprop(reference).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_synchronous_steps_are_each_taken_once_across_a_resume(tmp_path):
    journal = Journal(tmp_path / "journal")
    options = {"processes": 3, "synchronous": True, "resume": True, "eval_interval": 4}
    options["global_step_hooks"] = [lambda env, agent, step: journal.add(step)]
    for steps in (31, 50):
        train(tmp_path / "run", steps=steps, **options)
    assert sorted(int(step) for (step,) in journal.read()) == list(range(1, 51))
    assert score_steps(tmp_path / "run") == list(range(4, 51, 4))


def test_no_synchronous_update_follows_a_success(tmp_path):
    agent = train(tmp_path, synchronous=True, steps=10_000, eval_interval=30, successful_score=0)
    assert {int(state["step"]) for state in agent.optimizer.state.values()} == {3}
    assert (tmp_path / "successful").exists()


def test_batch_norm_is_trained_synchronously(tmp_path):
    model = nn.Sequential(nn.Unflatten(1, (1, 2)), nn.BatchNorm1d(1), nn.Flatten(), heads(2, 2))
    train(tmp_path, agent=make_agent(model), synchronous=True)
    assert model[1].running_mean.item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: time.sleep(99), "stalled"),
    ],
)
def test_no_worker_waits_for_a_lost_one(tmp_path, fault, message):
    def make_env(index, test):
        return Cue(lambda env: index == 1 and env.total_steps == 23 and fault())

    with pytest.raises(WorkerError, match=f"Worker 1 .*{message}"):
        train(tmp_path, make_env=make_env, processes=3, synchronous=True, stall_timeout=2)
    assert (tmp_path / "60_except").exists()


@pytest.mark.parametrize(
    ("options", "message"), [({"max_restarts": 1}, "resume"), ({"agent": Idle()}, "Use A3C")]
)
def test_what_cannot_be_synchronous_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, synchronous=True, **options)


def train_here(outdir, agent=None, env=None, steps=100, **options):
    agent, env = agent or make_agent(), env or Cue()
    return train_agent_with_evaluation(agent, env, steps, None, 2, 25, outdir, **options)


def test_in_process_training_is_the_same_loop_as_one_workers(tmp_path, backend):
    agent = make_agent(backend=backend)
    twin = copy.deepcopy(agent)
    train(tmp_path / "async", agent=twin, processes=1, steps=100, eval_interval=25)
    returned, history = train_here(tmp_path / "here", agent, eval_env=Cue())
    assert returned is agent
    assert torch.equal(weights(agent), weights(twin))
    rows = read_table(tmp_path / "async/scores.txt")
    assert [x["eval_score"] for x in history] == [row["mean"] for row in rows]
    assert history[-1]["average_value"] == rows[-1]["average_value"]


def test_in_process_takes_any_optimizer_and_leaves_the_caller_as_it_was(tmp_path):
    class Open(Cue):
        def close(self):
            raise AssertionError

    model, pids = mlp(), set()
    agent = A3C(model, torch.optim.Adam(model.parameters(), 0.05), 5, 0)
    handler, state = signal.getsignal(signal.SIGINT), random.getstate()
    hooks = [lambda *_: pids.add(os.getpid())]
    _, history = train_here(tmp_path, agent, Open(), 10_000, successful_score=10, step_hooks=hooks)
    assert history[-1]["eval_score"] == 10
    assert (tmp_path / "successful").exists()
    assert pids == {os.getpid()}
    assert (signal.getsignal(signal.SIGINT), random.getstate()) == (handler, state)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_what_a_hook_sets_in_process_survives_the_saves(tmp_path):
    def halve(agent, **_):
        agent.beta /= 2

    options = {"evaluation_hooks": [halve], "eval_env": Cue(), "checkpoint_freq": 5}
    agent, _ = train_here(tmp_path, make_agent(beta=1), **options)
    assert agent.beta == 1 / 16


@pytest.mark.parametrize("wrap", [lambda _: None, gym.Wrapper])
def test_evaluation_on_the_training_env_waits_for_the_games_end(tmp_path, wrap):
    env = Cue()
    train_here(tmp_path, env=env, eval_env=wrap(env), steps=75, eval_max_episode_len=3)
    assert score_steps(tmp_path) == [25, 50, 75]
    assert [row["length"] for row in read_table(tmp_path / "episodes.csv")] == [10] * 7
    assert max(row["max"] for row in read_table(tmp_path / "scores.txt")) <= 3


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_arrives_as_it_is_after_a_save_that_resumes(tmp_path, error):
    def fail(env, agent, step):
        if step == 57:
            1 / 0 if error is ZeroDivisionError else signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            train_here(tmp_path, step_hooks=[fail])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (tmp_path / "57_except").exists()
    train_here(tmp_path, resume=True)
    assert score_steps(tmp_path) == [25, 50, 75, 100]


def test_a_misfit_is_refused_in_process_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="chooses among 3 actions"):
        train_here(tmp_path / "run", make_agent(mlp(n_actions=3)))
    assert not (tmp_path / "run").exists()
