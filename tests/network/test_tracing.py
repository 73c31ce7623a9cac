"""A user's own `forward` runs compiled if it is a fixed formula, and on torch if it is not."""

import argparse
import copy
import logging
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from toys import heads, make_agent, make_q, mlp, play, train, weights

import asyncrl
from asyncrl import presets
from asyncrl.network.record import Record
from asyncrl.nn import Branched, RecurrentSequential, RunningNormalization, to_factorized_noisy
from asyncrl.policies import GaussianHeadWithStateIndependentCovariance

SETTINGS = argparse.Namespace(gain=1.0)
GAIN = 1.0


class Own(nn.Module):
    """`middle(self, hidden)` comes between a layer and the heads."""

    shared_gain = 1.0

    def __init__(self, middle):
        super().__init__()
        self.first, self.heads, self.middle = nn.Linear(2, 4), heads(4, 2), middle
        self.gain, self.calls, self.history, self.gains = 1.0, 0, [], np.ones(1, np.float32)
        self.noise, self.slope = np.random.default_rng(0), nn.LeakyReLU(0.1)
        self.gate, self.first.gain = nn.Parameter(torch.zeros(4)), 1.0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return self.heads(self.middle(self, self.first(x)))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


def count(model, x):
    model.calls += 1
    return x


def store(model, x):
    model.hidden = x
    return x


def forgive(model, x):
    try:
        return x.sin()
    except ValueError:
        return x


def log(model, x):
    model.history.append(1)
    return x


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "branches on data"),
        (lambda m, x: x * float(x[0, 0].detach()), "branches on data"),
        (lambda m, x: x if m.scale > 0 else -x, "branches on a buffer"),
        (lambda m, x: F.dropout(x, 0.1, m.training), "self.training"),
        (lambda m, x: x + torch.randn_like(x), "random numbers"),
        (lambda m, x: x + Normal(0.0, 1.0).rsample(), "random numbers"),
        (lambda m, x: x * np.random.uniform(), "random numbers"),
        (lambda m, x: x.add(x, alpha=2), "add with alpha"),
        (lambda m, x: x * (m.noise.uniform() > 1e-9), "uses noise"),
        (lambda m, x: x * (time.time() > 0), "uses time"),
        (lambda m, x: x + m.scale.add_(0), "changes a buffer"),
        (forgive, "no kernel for sin"),
        (count, "changes calls"),
        (store, "changes hidden"),
        (log, "changes history"),
        (lambda m, x: x.sin(), "no kernel for sin"),
        (lambda m, x: x - x.mean(0), "mixes the rows"),
        (lambda m, x: x / len(x), "torch's outputs"),
        (lambda m, x: x.view(1, 4), "cannot take an input"),
        (lambda m, x: Reversal.apply(x) * (m.scale - 1), "autograd.Function"),
        (lambda m, x: x + x.detach().mul_(0.5), "a shared tensor"),
        (lambda m, x: x * m.gate / len(x), "torch's outputs"),
    ],
)
def test_what_a_trace_would_get_wrong_runs_on_torch(middle, reason):
    runs = []
    for backend in ("auto", "torch"):
        asyncrl.utils.set_random_seed(0)
        agent = make_agent(model := Own(middle), backend=backend)
        play(agent, 10)
        runs.append((weights(agent), model.calls, len(model.history), model.noise.uniform()))
        assert agent.backend == "torch"
        assert reason in agent._choice.reason or backend == "torch"
    torch.testing.assert_close(*runs)  # So trying used no random number, and changed nothing.
    with pytest.raises(ValueError, match=reason):
        play(make_agent(Own(middle), backend="compiled"), 1)


@pytest.mark.parametrize(
    ("middle", "change", "backend"),
    [
        (lambda m, x: x / m.gain, lambda m, set: set(m, "gain", 3.0), "torch"),
        (lambda m, x: -x if m.calls else x, lambda m, set: set(m, "calls", 1), "torch"),
        (lambda m, x: x * m.shared_gain, lambda m, set: set(m, "shared_gain", 3), "torch"),
        (lambda m, x: x * m.shared_gain, lambda m, set: set(Own, "shared_gain", 3), "torch"),
        (lambda m, x: x * m.first.gain, lambda m, set: set(m.first, "gain", 3), "torch"),
        (lambda m, x: x * GAIN, lambda m, set: set(f"{__name__}.GAIN", 3), "torch"),
        (lambda m, x: x * SETTINGS.gain, lambda m, set: set(SETTINGS, "gain", 3), "torch"),
        (lambda m, x: x * torch.tensor(m.gains), lambda m, set: m.gains.fill(3), "torch"),
        (lambda m, x: m.slope(x), lambda m, set: set(m.slope, "negative_slope", 3), "torch"),
        (lambda m, x: x * (2 * m.scale).exp(), lambda m, set: m.scale.fill_(0.3), "compiled"),
        (lambda m, x: x, lambda m, set: set(m, "gain", 3), "compiled"),
    ],
)
def test_a_value_that_changes_later_takes_effect(middle, change, backend, monkeypatch):
    agent, obs = make_agent(model := Own(middle), lr=0), np.ones(2, np.float32)
    play(agent, 5)
    assert agent.backend == "compiled"
    change(model, monkeypatch.setattr)
    agent.act(obs)
    assert agent._networks.main.values()[0] == pytest.approx(model(torch.ones(1, 2))[1].item())
    assert agent.backend == backend


class OwnPolicy(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.layer, self.policy = nn.Linear(2, 4), policy
        self.log_std = nn.Parameter(torch.randn(3) / 4)

    def forward(self, x):
        y = self.layer(x)
        return self.policy(self, y[:, :3]), y[:, 3]


def noisy():
    to_factorized_noisy(model := mlp())
    return model


def with_own_variance(kind):
    head = GaussianHeadWithStateIndependentCovariance(3, kind)
    return Branched(nn.Sequential(nn.Linear(2, 3), head), nn.Linear(2, 1))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: OwnPolicy(lambda m, x: Categorical(logits=x / 2)),
        lambda: OwnPolicy(lambda m, x: Categorical(logits=x + torch.tensor([1.0, 0, 1]).log())),
        lambda: OwnPolicy(lambda m, x: Categorical(F.softmax(x, dim=-1))),
        lambda: OwnPolicy(lambda m, x: Categorical(logits=x.log_softmax(1))),
        lambda: OwnPolicy(lambda m, x: Independent(Normal(x.tanh(), m.log_std.exp()), 1)),
        lambda: OwnPolicy(lambda m, x: Independent(Normal(x, 0.5), 1)),
        lambda: with_own_variance("spherical"),
        lambda: with_own_variance("diagonal"),
        noisy,
    ],
)
def test_own_policies_and_noisy_layers_learn_as_on_torch(make_model):
    model, runs = make_model(), []
    for backend in ("compiled", "torch"):
        asyncrl.utils.set_random_seed(0)
        agent = make_agent(copy.deepcopy(model), backend=backend)
        play(agent, 20)
        runs.append(weights(agent))
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-3)


def test_a_target_network_takes_over_the_buffers(backend):
    model = Own(lambda m, x: x * m.scale)
    model.heads = nn.Linear(4, 2)
    agent = make_q(model=model, target_update_interval=5, backend=backend)
    play(agent, 5)
    model.scale.fill_(3)
    play(agent, 10)
    assert getattr(agent, agent.model_copies[0]).scale == 3


def test_the_check_allows_for_workers_that_change_the_model_meanwhile(monkeypatch):
    model = RecurrentSequential(RunningNormalization(2), nn.GRU(2, 4), heads(4, 2))
    agent, begin = make_agent(model, recurrent=True, backend="compiled"), Record.begin

    def update_and_begin(*arguments):
        for tensor in (*model.parameters(), model[0].mean):
            tensor.detach().numpy()[:] += 0.1
        begin(*arguments)

    monkeypatch.setattr(Record, "begin", update_and_begin)
    agent.act(np.ones(2))
    want = model(pack_sequence([torch.ones(1, 2)]), None)[0][1].data.item()
    assert agent._networks.main.values()[0] == pytest.approx(want, abs=1e-5)


class Keyed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.heads = function, heads(2, 2)

    def forward(self, obs):
        return self.heads(self.function(obs["x"]))


@pytest.mark.parametrize(("function", "is_torch"), [(torch.tanh, False), (torch.sin, True)])
def test_workers_learn_whatever_their_first_observation_shows(function, is_torch, tmp_path, caplog):
    agent = make_agent(Keyed(function), lr=0.05, phi=lambda x: {"x": x})
    assert agent.backend == "compiled"
    with caplog.at_level(logging.INFO):
        train(tmp_path, agent=agent, steps=1500)
    assert ("torch backend after all: there is no kernel for sin" in caplog.text) == is_torch
    assert agent.model({"x": torch.eye(2)})[0].probs.diag().min() > 0.8


def test_an_index_outside_an_embedding_is_an_error():
    agent = make_agent(nn.Sequential(nn.Embedding(3, 4), heads(4, 2)), backend="compiled")
    play(agent, 2, 2)
    with pytest.raises(IndexError, match="3 entries"):
        agent.act(3)


def test_an_observation_of_another_shape_never_reaches_the_kernels():
    play(agent := make_agent(), 5)
    with pytest.raises(ValueError, match=r"changed to float64 \(1,\)"):
        agent.act(np.ones(1))


IMAGE, SMALL_IMAGE = spaces.Box(0, 255, (40, 40, 3), np.uint8), spaces.Box(0, 1, (2, 5, 5))
MIXED = spaces.Dict(a=IMAGE, b=SMALL_IMAGE, c=spaces.Discrete(3))
BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
HYBRID = spaces.Tuple([BOX, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "settings"),
    [
        *((name, MIXED, CHOICE, {}) for name in presets.ALGORITHMS),
        ("a3c", MIXED, HYBRID, {"recurrent": True}),
        ("ppo", BOX, BOX, {"normalize": True}),
        ("impala", IMAGE, spaces.MultiDiscrete([2, 3]), {"recurrent": True}),
        ("acer", SMALL_IMAGE, CHOICE, {"recurrent": True}),
        ("dqn", CHOICE, BOX, {}),
        ("dqn", IMAGE, CHOICE, {"dueling": True, "c51": (0, 1)}),
    ],
)
def test_a_default_network_is_compiled(algorithm, observations, actions, settings):
    agent = presets.make_agent(algorithm, Noise(observations, actions), **settings)
    with agent.eval_mode():
        agent.act(observations.sample())
    assert agent._current_networks().main.name == "compiled", agent._choice.reason
