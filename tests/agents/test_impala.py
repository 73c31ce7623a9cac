"""V-trace and IMPALA's update, against the paper's formulas written out the slow way."""

import copy
import math
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Cue, Journal, mlp, read_table, train, weights

from asyncrl import presets
from asyncrl.agents import IMPALA
from asyncrl.experiments import eval_performance
from asyncrl.losses.actor_critic import generalized_advantages
from asyncrl.losses.vtrace import VTraceSettings, vtrace
from asyncrl.network.actions import restrict
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.inputs import run_sequence
from asyncrl.optimizers import SharedAdam, SharedRMSprop


def oracle(ratios, rewards, values, gamma, rho_bar, c_bar):
    """Equation 1, and the advantages of section 4.2."""
    steps, rho, c = len(rewards), np.minimum(ratios, rho_bar), np.minimum(ratios, c_bar)
    deltas = [rho[t] * (rewards[t] + gamma * values[t + 1] - values[t]) for t in range(steps)]
    targets = [
        values[s] + sum(gamma ** (t - s) * math.prod(c[s:t]) * deltas[t] for t in range(s, steps))
        for s in range(steps + 1)
    ]
    advantages = [rho[s] * (rewards[s] + gamma * targets[s + 1] - values[s]) for s in range(steps)]
    return targets[:-1], advantages


@pytest.mark.parametrize("steps", [1, 5, 20])
@pytest.mark.parametrize(("rho_bar", "c_bar"), [(1, 1), (3, 0.7), (100, 100)])
def test_vtrace_follows_the_paper(steps, rho_bar, c_bar):
    logs, rewards, values = (
        np.random.randn(steps),
        np.random.randn(steps),
        np.random.randn(steps + 1),
    )
    errors, advantages = vtrace(logs, rewards, values, VTraceSettings(0.9, rho_bar, c_bar, 1))
    wanted = oracle(np.exp(logs), rewards, values, 0.9, rho_bar, c_bar)
    np.testing.assert_allclose([errors + values[:-1], advantages], wanted)


def test_on_policy_it_gives_n_step_returns_and_with_a_lambda_gae():
    rewards, values = np.random.randn(6), np.random.randn(7)
    errors, advantages = vtrace([0] * 6, rewards, values, VTraceSettings(0.9, 1, 1, 1))
    returns = [0.9 ** np.arange(7 - t) @ [*rewards[t:], values[6]] for t in range(6)]
    np.testing.assert_allclose([errors, advantages], [returns - values[:6]] * 2)
    found = vtrace([0] * 6, rewards, values, VTraceSettings(0.9, 1, 1, 0.6))
    np.testing.assert_allclose(found, [generalized_advantages(rewards, values, 0.9, 0.6)] * 2)


class Tray(list):
    """An outbox."""

    version, send = 0, list.append


def off_policy_pair(kind, backend, **options):
    """An actor, and a learner with other weights."""
    env = Cue()
    env.action_space = gym.spaces.Box(-2, 1, (2,)) if kind == "box" else gym.spaces.Discrete(3)
    settings = {"hidden_sizes": [6], "recurrent": kind == "lstm", "t_max": 4, "backend": backend}
    settings |= {"gamma": 0.8, "beta": 0.3, "trace_lambda": 1, "rho_bar": 1.5, "c_bar": 0.9}
    settings |= {"normalize": False, "scale_rewards": False}
    pair = [presets.make_agent("impala", env, **settings, **options) for _ in range(2)]
    for weight in [*pair[0].model.parameters(), *pair[1].model.parameters()]:
        torch.nn.init.normal_(weight, std=0.3)
    pair[0].send_rollouts(Tray(), env.action_space)
    return pair


@pytest.mark.parametrize("kind", ["discrete", "masked", "box", "lstm"])
@pytest.mark.parametrize(
    ("runs_on", "batch"), [("compiled", 1), ("compiled", 3), ("torch", 3), ("device", 3)]
)
def test_an_update_follows_the_oracle(kind, runs_on, batch):
    """The CPU stands in for the GPU."""
    actor, learner = off_policy_pair(kind, runs_on.replace("device", "torch"), batch_size=batch)
    reference = copy.deepcopy(learner.model)
    optimizers = [SharedRMSprop(x.parameters(), lr=1, eps=10) for x in (learner.model, reference)]
    learner.optimizer = optimizers[0]
    if runs_on == "device":
        learner.device = torch.device("cpu:0")
        assert isinstance(learner._current_networks().learner, DeviceNetwork)
    states, rewards, actions = torch.randn(11, 2), np.random.randn(10), []
    legal = (
        np.array([[t % 3 != a for a in range(3)] for t in range(11)]) if kind == "masked" else None
    )
    for t in range(10):
        info = None if legal is None else {"action_mask": legal[t]}
        actions.append(actor.act(states[t].numpy(), info))
        actor.observe(states[t + 1].numpy(), rewards[t], t == 9, False)
    assert [learner.absorb_rollout(x) for x in actor._outbox[:batch]] == [0] * (batch - 1) + [1]

    def run(model, start, stop):
        if kind != "lstm":
            policy, values = model(states[start:stop])
            return restrict(policy, None if legal is None else legal[start:stop]), values[:, 0]
        with torch.no_grad():  # A rollout starts from the actor's state.
            memory = run_sequence(actor.model, states[:start], None, start)[1] if start else None
        policy, values = run_sequence(model, states[start:stop], memory, stop - start)[0]
        return policy, values[:, 0]

    loss = 0
    for start, stop in [(0, 4), (4, 8), (8, 10)][:batch]:
        (policy, values), taken = (
            run(reference, start, stop),
            torch.tensor(np.array(actions[start:stop])),
        )
        log_probs, last = policy.log_prob(taken), run(reference, start, stop + 1)[1][-1].item()
        ratios = (log_probs - run(actor.model, start, stop)[0].log_prob(taken)).exp().tolist()
        known = oracle(
            ratios, rewards[start:stop], [*values.tolist(), last * (stop < 10)], 0.8, 1.5, 0.9
        )
        targets, advantages = torch.tensor(known, dtype=torch.float32)
        loss = loss + 0.25 * (targets - values).square().sum() - advantages @ log_probs
        loss = loss - 0.3 * policy.entropy().sum()
    (loss / batch).backward()
    optimizers[1].step()
    wanted = torch.cat([p.detach().flatten() for p in reference.parameters()])
    torch.testing.assert_close(weights(learner), wanted, rtol=1e-3, atol=2e-5)


def make_impala(model=None, **options):
    model = model or mlp()
    return IMPALA(model, SharedAdam(model.parameters(), lr=0.02), **{"t_max": 5, **options})


def test_it_values_its_own_policy_from_anothers_play(backend):
    """The actor is right half the time. Without the correction, the value would be about 2."""
    actor, learner, env = make_impala(), make_impala(gamma=0.75, beta=0, backend=backend), Cue()
    torch.nn.init.zeros_(next(actor.model.parameters()))
    actor.send_rollouts(tray := Tray(), env.action_space)
    obs, _ = env.reset(seed=0)
    for _ in range(2500):
        obs, reward, *_ = env.step(actor.act(obs))
        actor.observe(obs, reward, False, False)
    for rollout in tray:
        learner.absorb_rollout(rollout)
    assert learner.model(torch.eye(2))[1].tolist() == [[pytest.approx(4, abs=0.4)]] * 2


def test_actors_and_a_learner_learn_and_log_their_lag(tmp_path, backend):
    agent = make_impala(gamma=0.5, backend=backend, act_deterministically=True, batch_size=2)
    train(tmp_path, agent=agent, steps=2000, eval_interval=1000, envs_per_worker=2)
    assert eval_performance(Cue(), agent, None, 5)["mean"] == 10
    assert agent.optimizer.state_dict()["state"][0]["step"] in range(198, 201)
    lags = [row["policy_lag"] for row in read_table(tmp_path / "progress.csv")]
    assert 0 < np.nanmean(lags) < 20
    assert read_table(tmp_path / "scores.txt")[-1]["average_value"] != 0


def test_a_killed_learner_or_actor_is_replaced(tmp_path):
    journals, caller = [Journal(tmp_path / name) for name in ("learner", "actor")], os.getpid()

    def phi(obs):
        if os.getpid() != caller and agent.process_idx == 0 and agent._outbox is None:
            is_learner = agent.average_value != 0
            if is_learner and journals[0].first_time():
                os.kill(os.getpid(), signal.SIGKILL)
        return obs

    def kill(env, agent, step):
        if step >= 500 and journals[1].first_time():
            os.kill(os.getpid(), signal.SIGKILL)

    agent = make_impala(gamma=0.5, phi=phi, act_deterministically=True)
    train(tmp_path / "run", agent=agent, steps=3000, global_step_hooks=[kill], max_restarts=2)
    assert not any(journal.first_time() for journal in journals)
    assert eval_performance(Cue(), agent, None, 5)["mean"] == 10


def test_a_nan_reward_is_dropped_by_the_learner(tmp_path, caplog):
    def make_env(index, test):
        return gym.wrappers.TransformReward(
            Cue(), lambda x: math.nan if np.random.random() < 0.01 else x
        )

    agent = train(tmp_path, agent=make_impala(), make_env=make_env, steps=1000)
    assert "The learner: Dropped an update for a non-finite reward" in caplog.text
    assert weights(agent).isfinite().all()
