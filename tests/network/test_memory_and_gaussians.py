"""The LSTM and Gaussian kernels, and running normalisation, against torch."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from toys import heads, make_agent, play, train, weights

from asyncrl.agents import A3C
from asyncrl.nn import Branched, RecurrentSequential, RunningNormalization
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.policies import (
    BoundedGaussianHead,
    GaussianHeadWithDiagonalCovariance,
    MultiCategoricalHead,
)


def random_model(rng):
    """Reads 5 numbers, through up to 2 LSTMs, and ends in a softmax or a Gaussian."""
    layers, width = [RunningNormalization(5)] * rng.randint(0, 1), 5
    for _ in range(rng.randint(1, 3)):
        size, bias = rng.randint(1, 40), rng.random() < 0.8
        lstm = [nn.LSTM(width, size, bias=bias)]
        layers += rng.choice([lstm, [nn.Linear(width, size), nn.Tanh()]])
        width = size
    size = rng.randint(1, 10)
    bounded = BoundedGaussianHead(-1, [rng.choice([0.5, 3, np.inf]) for _ in range(size)], 0.1)
    gaussian = rng.choice([bounded, GaussianHeadWithDiagonalCovariance()])
    continuous = Branched(nn.Sequential(nn.Linear(width, 2 * size), gaussian), nn.Linear(width, 1))
    return RecurrentSequential(*layers, rng.choice([continuous, heads(width, size)]))


@pytest.mark.parametrize("seed", range(20))
def test_both_backends_make_the_same_updates_and_play_alike(seed):
    runs = []
    for backend in ("compiled", "torch"):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        model = random_model(random.Random(seed))
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=3e-3, eps=0.1)
        agent = A3C(model, optimizer, 4, 0.9, 0.1, recurrent=True, max_grad_norm=3, backend=backend)
        before, events = weights(agent), np.random.default_rng(seed)
        actions, obs = [], events.normal(size=5)
        for t in range(170):
            agent.training = t < 150
            actions.append(agent.act(obs))
            obs, (done, reset) = events.normal(size=5), events.random(2) < 0.05
            agent.observe(obs, events.normal(), done, reset)
        runs.append((weights(agent) - before, actions, dict(agent.get_statistics())))
    (got, got_actions, got_statistics), (want, actions, statistics) = runs
    assert (got - want).norm() < 1e-3 * want.norm()
    np.testing.assert_allclose(got_actions, actions, atol=1e-2)
    assert got_statistics == pytest.approx(statistics, rel=1e-3, abs=1e-5)


def test_each_env_keeps_its_own_memory_until_its_episode_ends(backend):
    model = RecurrentSequential(nn.LSTM(2, 8), heads(8, 2))
    agent = make_agent(model, lr=0, t_max=3, recurrent=True, backend=backend)
    streams = torch.randn(2, 7, 2)
    for start in (0, 3):
        for agent.env_index, stream in enumerate(streams.numpy()):
            for t in range(start, start + 3):
                agent.act(stream[t])
                agent.observe(stream[t + 1], 0, False, agent.env_index == 1 and t == 5)
    for agent.env_index, history in enumerate([streams[0], streams[1, 6:]]):
        agent._rewards = []
        agent.act(history[-1].numpy())
        (_, want), _ = model(pack_sequence([history]), None)
        assert agent._networks.main.values()[-1] == pytest.approx(want.data[-1].item(), abs=1e-5)


def test_recurrent_sequential_equals_its_layers_on_sequences_of_unequal_length():
    model = RecurrentSequential(nn.Linear(2, 3), nn.GRU(3, 4), nn.Tanh(), nn.LSTM(4, 2))
    sequences = [torch.randn(2, 2), torch.randn(5, 2)]
    packed, state = model(pack_sequence(sequences, enforce_sorted=False), None)
    for got, sequence in zip(nn.utils.rnn.unpack_sequence(packed), sequences, strict=True):
        torch.testing.assert_close(got, model[3](model[1](model[0](sequence))[0].tanh())[0])
    assert len(state) == 2


@pytest.mark.parametrize("layer", [nn.RNN(2, 4), nn.LSTM(2, 8, proj_size=4)])
def test_other_recurrent_layers_run_on_torch(layer):
    agent = make_agent(RecurrentSequential(layer, heads(4, 2)), recurrent=True)
    before = weights(agent)
    play(agent, 10)
    assert agent.backend == "torch"
    assert not torch.equal(weights(agent), before)


def test_a_nan_does_not_stay_in_the_memory_or_the_statistics(backend):
    model = RecurrentSequential(RunningNormalization(2), nn.LSTM(2, 4), heads(4, 2))
    agent = make_agent(model, recurrent=True, backend=backend)
    play(agent, 5, np.full(2, np.nan, np.float32))
    play(agent, 20)
    assert agent.updates_dropped == 1
    assert model[0].count == 20


def test_running_statistics_equal_those_of_all_the_data():
    layer, data = (
        RunningNormalization(3, limit=2),
        np.random.normal([5, -1, 0], [9, 0.1, 1], (500, 3)),
    )
    for batch in np.split(data, [1, 2, 40, 300]):
        layer.update(batch)
    want = ((data - data.mean(0)) / data.std(0)).clip(-2, 2)
    np.testing.assert_allclose(layer(torch.tensor(data)), want, atol=1e-4)


def test_workers_share_the_statistics(tmp_path, backend):
    model = nn.Sequential(RunningNormalization(2), heads(2, 2))
    train(tmp_path, agent=make_agent(model, backend=backend), steps=1000, synchronous=True)
    assert model[0].count == 1000
    assert model[0].mean.tolist() == pytest.approx([0.5, 0.5], abs=0.06)


def test_a_normalisation_that_nothing_would_update_is_refused():
    with pytest.raises(ValueError, match="first layer"):
        make_agent(nn.Sequential(nn.Linear(2, 2), RunningNormalization(2), heads(2, 2)))


def test_several_choices_have_the_summed_log_probability_and_entropy():
    logits, actions = torch.randn(4, 5), torch.tensor([[1, 2]] * 4)
    policy = MultiCategoricalHead([2, 3])(logits)
    first, second = logits[:, :2].log_softmax(1), logits[:, 2:].log_softmax(1)
    torch.testing.assert_close(policy.log_prob(actions), first[:, 1] + second[:, 2])
    both = torch.cat([first, second], 1)
    torch.testing.assert_close(policy.entropy(), -(both.exp() * both).sum(1))
    assert policy.sample([200]).amax((0, 1)).tolist() == [1, 2]
