import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import make_dqn, q_network
from torch import nn
from toys import weights

from asyncrl import explorers
from asyncrl.nn import FactorizedNoisyLinear
from asyncrl.q_functions import DiscreteActionValue


@pytest.mark.parametrize(("t", "epsilon"), [(0, 0.9), (25, 0.7), (100, 0.1), (10**6, 0.1)])
def test_epsilon_falls_linearly(t, epsilon):
    explorer = explorers.LinearDecayEpsilonGreedy(0.9, 0.1, 100, lambda: 1)
    share = np.mean([explorer.select_action(t, lambda: 0) for _ in range(10_000)])
    assert share == pytest.approx(epsilon, abs=0.02)


def test_a_space_that_starts_above_zero_gives_actions_from_zero():
    explorer = explorers.ConstantEpsilonGreedy(1, gym.spaces.Discrete(2, start=5).sample)
    assert {explorer.select_action(0, None) for _ in range(50)} == {0, 1}


def test_boltzmann_draws_from_the_softmax():
    value = DiscreteActionValue(torch.tensor([[1000.0, 1002.0, 999.0]]))
    actions = [explorers.Boltzmann(2).select_action(0, None, value) for _ in range(10_000)]
    wanted = np.exp([0, 1, -0.5]) / np.exp([0, 1, -0.5]).sum()
    np.testing.assert_allclose(np.bincount(actions) / 10_000, wanted, atol=0.02)


def test_ou_noise_is_stationary_from_its_first_step():
    explorer = explorers.AdditiveOU(mu=2, theta=0.3, sigma=0.5)
    noise = [explorer.select_action(t, lambda: np.ones(20_000)) - 1 for t in range(10)]
    for x in (noise[0], noise[-1]):
        assert x.mean() == pytest.approx(2, abs=0.02)
        assert x.var() == pytest.approx(0.25 / (1 - 0.7**2), rel=0.04)
    assert np.corrcoef(noise[3], noise[4])[0, 1] == pytest.approx(0.7, abs=0.02)


def test_a_noisy_layer_equals_its_noisy_weights():
    layer, x = FactorizedNoisyLinear(nn.Linear(9, 4), 0.6), torch.randn(5, 9)
    assert (layer.sigma.weight == 0.6 * 9**-0.5).all()
    nn.init.normal_(layer.sigma.weight)
    torch.manual_seed(1)
    found = layer(x)
    torch.manual_seed(1)
    noise = torch.tensor([math.copysign(abs(n) ** 0.5, n) for n in torch.randn(13).tolist()])
    weight = layer.mu.weight + layer.sigma.weight * torch.outer(noise[9:], noise[:9])
    torch.testing.assert_close(found, x @ weight.T + layer.mu.bias + layer.sigma.bias * noise[9:])


def test_parameter_noise_lasts_for_an_episode():
    explorer = explorers.ParameterNoise(0.5, 0.5, 0, scale=5)
    agent, obs = make_dqn(explorer=explorer, lr=0), np.ones(2, np.float32)
    actions = []
    for t in range(200):
        actions.append(agent.act(obs))
        agent.observe(obs, 0, t % 20 == 9, t % 20 == 19)
    episodes = np.reshape(actions, (20, 10))
    assert (episodes == episodes[:, :1]).all()
    assert set(episodes[:, 0]) == {0, 1}


@pytest.mark.parametrize("epsilon", [0.05, 0.5])
def test_parameter_noise_adapts_to_the_kl_of_epsilon_greedy(epsilon):
    explorer = explorers.ParameterNoise(epsilon, epsilon, 0, adapt_interval=1, adapt_factor=1.02)
    model = q_network(n_actions=4)
    agent = make_dqn(model, explorer=explorer, replay_start_size=10**4)
    states = np.random.normal(size=(500, 2)).astype(np.float32)
    for obs in states:
        agent.act(obs)
    batch, distances = torch.from_numpy(states), []
    with torch.no_grad():
        plain, saved = model(batch).softmax(1), weights(agent)
        for _ in range(200):
            twin = q_network(n_actions=4)
            noise = explorer.scale * torch.randn_like(saved)
            nn.utils.vector_to_parameters(saved + noise, twin.parameters())
            distances.append((plain * (plain / twin(batch).softmax(1)).log()).sum(1).mean())
    assert np.median(distances) == pytest.approx(-math.log(1 - 0.75 * epsilon), rel=0.35)
