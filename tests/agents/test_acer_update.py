"""ACER's maths, against sums written out term by term."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from toys import acer_head, make_acer, play, train, weights

from asyncrl.losses.acer import (
    AcerSettings,
    discrete_acer_loss,
    gaussian_acer_loss,
    retrace,
    trust_region_step,
)
from asyncrl.nn import RecurrentSequential
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.policies import ACERContinuousActionHead, GaussianHeadWithFixedCovariance
from asyncrl.replay_buffers import EpisodicReplayBuffer


def retrace_as_a_sum(rewards, q, values, traces, gamma):
    """Munos et al. 2016, eq. 3: Q plus discounted, traced one-step errors."""
    errors = [r + gamma * values[s + 1] - q[s] for s, r in enumerate(rewards)]
    return [
        q[t]
        + sum(
            gamma ** (s - t) * math.prod(traces[t + 1 : s + 1]) * errors[s]
            for s in range(t, len(q))
        )
        for t in range(len(q))
    ]


@pytest.mark.parametrize("steps", [1, 2, 9])
def test_retrace(steps):
    rewards, q, values, traces = (np.random.rand(steps + n).tolist() for n in (0, 0, 1, 0))
    got = retrace(rewards, *map(torch.tensor, (q, values, traces)), 0.9)
    assert got.tolist() == pytest.approx(
        retrace_as_a_sum(rewards, q, values, traces, 0.9), abs=1e-5
    )


@pytest.mark.parametrize(("delta", "want"), [(1, [1.2, -1.2]), (2, [1.6, -1.6]), (9, [2, -2])])
def test_the_trust_region_on_two_actions_worked_on_paper(delta, want):
    """pi = (1/2, 1/2), the average is k = (3/4, 1/4), and action 0 has an advantage of -4.

    The loss's gradient for log pi is g = (4, 0), so k . g = 3 and |k|^2 = 5/8. With delta 1,
    z = g - (16/5) k = (1.6, -0.8); with 2, z = (2.8, -0.4); from 3 on, z = g. The logits get
    z - pi sum(z): (1.2, -1.2), (1.6, -1.6) and (2, -2).
    """
    logits = torch.zeros(1, 2, requires_grad=True)
    settings = AcerSettings(0.9, 0, 1, 0, 10, delta, False)
    average, q_values = torch.tensor([[0.75, 0.25]]).log(), torch.zeros(1, 2)
    loss, _ = discrete_acer_loss(
        logits.log_softmax(1), q_values, 0, average, None, torch.tensor([0]), [-4], settings
    )
    loss.backward()
    assert logits.grad[0].tolist() == pytest.approx(want)


def test_the_trust_region_step_is_the_nearest_allowed_one():
    g, k = torch.randn(200, 3) * 3, torch.randn(200, 3)
    k[0] = 0
    z, others = trust_region_step(g, k, 1), torch.randn(500, 200, 3) * 3
    assert ((k * z).sum(1) <= 1 + 1e-5).all()
    allowed = (k * others).sum(2) <= 1
    assert ((others - g).norm(dim=2) >= (z - g).norm(dim=1) - 1e-5)[allowed].all()


def random_settings(seed):
    pick = random.Random(seed).choice
    return AcerSettings(
        0.9, 0.3, 0.7, 0.4, pick([0.8, 1.5, math.inf]), pick([0.05, math.inf]), pick([0, 1])
    )


def projected(g, k, delta):
    return g if delta == math.inf else g - max(0, (k @ g - delta) / (k @ k)) * k


@pytest.mark.parametrize("seed", range(20))
def test_the_discrete_gradient(seed):
    torch.manual_seed(seed)
    s, on_policy = random_settings(seed), seed % 4 == 0
    logits, q = (torch.randn(6, 3, requires_grad=True) for _ in range(2))
    average, mu = torch.randn(2, 6, 3).softmax(2)
    actions, rewards = torch.randint(3, [6]), torch.randn(6).tolist()
    log_mu = None if on_policy else mu.log()
    loss, _ = discrete_acer_loss(
        logits.log_softmax(1), q, 0.5, average.log(), log_mu, actions, rewards, s
    )
    loss.backward()

    pi, table = logits.detach().softmax(1), q.detach()
    values, taken = [*(pi * table).sum(1).tolist(), 0.5], table[range(6), actions].tolist()
    rho = torch.ones(6, 3) if on_policy else pi / mu
    traces = rho[range(6), actions].clamp(max=1).tolist()
    q_ret = retrace_as_a_sum(rewards, taken, values, traces, s.gamma)
    q_opc = retrace_as_a_sum(rewards, taken, values, [1] * 6, s.gamma)
    c = math.inf if on_policy else s.truncation
    for t, a in enumerate(actions):
        g = -torch.tensor(
            [max(0, 1 - c / rho[t, b]) * pi[t, b] * (table[t, b] - values[t]) for b in range(3)]
        )
        g[a] -= min(c, rho[t, a]) * ((q_opc if s.use_q_opc else q_ret)[t] - values[t])
        z, log_pi = projected(g, average[t], s.delta), pi[t].log()
        want = z - pi[t] * z.sum() + s.beta * pi[t] * (log_pi - pi[t] @ log_pi)
        torch.testing.assert_close(logits.grad[t], s.policy_weight * want, atol=1e-4, rtol=1e-4)
        want = s.q_weight * (taken[t] - q_ret[t]) * torch.eye(3)[a]
        torch.testing.assert_close(q.grad[t], want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_the_gaussian_gradient(seed, monkeypatch):
    torch.manual_seed(seed)
    s, on_policy, learns_scale = random_settings(seed), seed % 4 == 0, seed % 3 > 0
    mean, values, level = (torch.randn(x, requires_grad=True) for x in ([5, 2], [5], [5]))
    scale = (torch.rand(5, 2) + 0.7).requires_grad_(learns_scale)
    average, mu = (Normal(torch.randn(5, 2), torch.rand(5, 2) + 1) for _ in range(2))
    actions, fresh, rewards = torch.randn(5, 2), torch.randn(5, 2), torch.randn(5).tolist()
    monkeypatch.setattr(Normal, "sample", lambda _: fresh)

    def q_function(a):
        return level + a.sum(1)

    pi = Normal(mean, scale)
    known = values, 0.5, average, None if on_policy else mu, actions, rewards, s
    gaussian_acer_loss(pi, q_function, *known)[0].backward()

    with torch.no_grad():

        def ratio(a):
            return (
                torch.ones(5)
                if on_policy
                else (pi.log_prob(a).exp() / mu.log_prob(a).exp()).prod(1)
            )

        def score(a):  # The gradient of log pi(a), for the means and then the deviations.
            return torch.cat([(a - mean) / scale**2, ((a - mean) ** 2 - scale**2) / scale**3], 1)

        v, taken, c = (
            [*values.tolist(), 0.5],
            q_function(actions),
            math.inf if on_policy else s.truncation,
        )
        traces = ratio(actions).sqrt().clamp(max=1).tolist()
        q_ret = torch.tensor(retrace_as_a_sum(rewards, taken.tolist(), v, traces, s.gamma))
        q_opc = torch.tensor(retrace_as_a_sum(rewards, taken.tolist(), v, [1] * 5, s.gamma))
        first = ratio(actions).clamp(max=c) * ((q_opc if s.use_q_opc else q_ret) - values)
        second = (1 - c / ratio(fresh)).clamp(min=0) * (q_function(fresh) - values)
        g = -first[:, None] * score(actions) - second[:, None] * score(fresh)
        gap = average.loc - mean
        k = torch.cat([gap / scale**2, (gap**2 + average.scale**2) / scale**3 - 1 / scale], 1)
        width = 4 if learns_scale else 2
        z = torch.stack([projected(g[t, :width], k[t, :width], s.delta) for t in range(5)])
        pairs = [
            (mean.grad, s.policy_weight * z[:, :2]),
            (level.grad, s.q_weight * (taken - q_ret)),
            (values.grad, s.q_weight * ratio(actions).clamp(max=1) * (taken - q_ret)),
        ]
        if learns_scale:
            pairs.append((scale.grad, s.policy_weight * (z[:, 2:] - s.beta / scale)))
    for got, want in pairs:
        torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)


def test_the_dueling_head_has_no_advantage_on_average():
    class Square(nn.Module):
        def forward(self, pair):
            return pair[1] ** 2

    head = ACERContinuousActionHead(
        GaussianHeadWithFixedCovariance(2), nn.Identity(), Square(), 4000
    )
    _, q, _ = head(torch.ones(1, 1))
    assert q.evaluate_actions(torch.tensor([[3.0]])).item() == pytest.approx(1 + 9 - 5, abs=0.4)


@pytest.mark.parametrize("seed", range(12))
def test_the_kernels_update_as_torch_does(seed):
    pick, runs = random.Random(seed).choice, []
    options = {
        "truncation_threshold": pick([None, 1, 10]),
        "use_trust_region": seed % 4 > 0,
        "use_Q_opc": pick([False, True]),
        "disable_online_update": seed == 5,
        "normalize_loss_by_steps": pick([False, True]),
        "recurrent": seed % 3 == 0,
    }
    for backend in ("compiled", "torch"):
        torch.manual_seed(seed), random.seed(seed)
        body = nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten()
        if options["recurrent"]:
            model = RecurrentSequential(*body, nn.LSTM(27, 27), acer_head(27, 3))
        else:
            model = nn.Sequential(*body, acer_head(27, 3))
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=0.01, eps=0.1)
        agent = make_acer(
            model, optimizer, trust_region_delta=0.01, max_grad_norm=2, backend=backend, **options
        )
        before, events = weights(agent), np.random.default_rng(seed)
        obs = events.random((2, 5, 5))
        for _ in range(100):
            agent.act(obs)
            obs, (done, reset) = events.random((2, 5, 5)), events.random(2) < 0.07
            agent.observe(obs, events.normal(), done, reset)
        average = nn.utils.parameters_to_vector(
            x.contiguous() for x in agent.shared_average_model.parameters()
        )
        runs.append((weights(agent) - before, average.detach() - before, agent.get_statistics()))
    (*got, got_statistics), (*want, statistics) = runs
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()
    assert dict(got_statistics) == pytest.approx(dict(statistics), rel=1e-2, abs=1e-6)


def test_each_rollout_makes_its_replays_and_each_update_moves_the_average(backend):
    agent = make_acer(
        n_times_replay=3, replay_start_size=6, trust_region_alpha=0.75, backend=backend
    )
    first = copy.deepcopy(agent.model.state_dict())
    play(agent, 5)
    for name, value in agent.shared_average_model.state_dict().items():
        torch.testing.assert_close(
            value, 0.75 * first[name] + 0.25 * agent.model.state_dict()[name]
        )
    agent.act(np.ones(2))
    agent.observe(np.ones(2), 1, True, False)
    play(agent, 5)
    assert {int(state["step"]) for state in agent.optimizer.state.values()} == {1 + 4 + 4}


def test_a_save_holds_the_average_policy(tmp_path, backend):
    agent, other = make_acer(backend=backend), make_acer(backend=backend)
    play(agent, 20)
    agent.save(tmp_path)
    other.load(tmp_path)
    want = agent.shared_average_model.state_dict()
    torch.testing.assert_close(other.shared_average_model.state_dict(), want)
    assert not torch.equal(want["0.weight"], agent.model[0].weight)

    (tmp_path / "shared_average_model.pt").unlink()
    with pytest.raises(ValueError, match=r"shared_average_model\.pt"):
        other.load(tmp_path)
    (tmp_path / "manifest.json").unlink()  # As PFRL saves it.
    other.load(tmp_path)
    torch.testing.assert_close(other.shared_average_model.state_dict(), agent.model.state_dict())


@pytest.mark.parametrize("spoilt", ["reward", "observation"])
def test_a_nan_reaches_neither_the_weights_nor_the_replay(backend, spoilt, caplog):
    agent = make_acer(backend=backend, replay_start_size=1)
    play(agent, 5)
    before = weights(agent)
    play(agent, 5, **({"reward": math.nan} if spoilt == "reward" else {"obs": np.full(2, np.inf)}))
    assert torch.equal(weights(agent), before)
    assert f"non-finite {spoilt}" in caplog.text
    assert len(agent.replay_buffer) == 5
    play(agent, 50)
    assert agent.updates_dropped == 1


def test_a_replay_from_another_game_never_reaches_the_kernels():
    buffer = EpisodicReplayBuffer()
    buffer.append(np.ones(2), 7, 1.0, np.ones(2), is_state_terminal=True, mu=np.zeros(9))
    with pytest.raises(ValueError, match="the model has 2 actions"):
        play(make_acer(replay_buffer=buffer, replay_start_size=1), 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_start_size": 5000}, "holds only 1000 steps"),
        ({"replay_buffer": None, "disable_online_update": True}, "nothing to learn from"),
        ({"trust_region_alpha": 2}, "trust_region_alpha is 2"),
        ({"recurrent": True}, "RecurrentSequential"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        make_acer(**options)


def test_a_policy_may_mask_actions_with_minus_infinity():
    head = acer_head(2, 3)
    head.pi[0].register_forward_hook(lambda _, __, logits: logits - torch.tensor([0, 0, math.inf]))
    agent = make_acer(head, replay_buffer=EpisodicReplayBuffer(10))
    play(agent, 50)
    assert not agent.updates_dropped
    assert agent.average_value > 0


def test_a_missing_head_is_named(tmp_path):
    model = acer_head(2, 2)
    model.q = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"^ACERDiscreteActionHead lacks a head"):
        train(tmp_path, agent=make_acer(model))
