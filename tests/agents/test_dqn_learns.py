"""Each part of DQN, on a small task where it makes a known difference."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import MODES, make_dqn, q_network, q_of, train_dqn
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from torch import nn
from toys import Catch, Cue, OneState

from asyncrl import explorers, q_functions
from asyncrl.experiments import eval_performance
from asyncrl.nn import Branched, InputNormalization, to_factorized_noisy
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer


def table(states, outputs):
    """One weight for each state and output, from zero."""
    layer = nn.Linear(states, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def one_hot(i, states):
    return np.eye(states, dtype=np.float32)[i]


def at_random(n_actions):
    return explorers.ConstantEpsilonGreedy(1, spaces.Discrete(n_actions, seed=0).sample)


class TwoSteps(gym.Env):
    """The first step pays nothing, and the second a random reward, whatever the actions."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)

    def __init__(self, n_actions, draw):
        self.action_space, self.draw = spaces.Discrete(n_actions), draw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return one_hot(0, 2), {}

    def step(self, action):
        self.t += 1
        reward = self.draw(self.np_random) if self.t == 2 else 0
        return one_hot(1, 2), reward, self.t == 2, False, {}


@pytest.mark.parametrize(("double", "low", "high"), [(False, 0.45, 1), (True, -0.15, 0.15)])
def test_double_q_removes_the_overestimate_of_a_maximum(tmp_path, double, low, high):
    """Every value is 0. The buffer holds 4 rewards an action, whose means err by 1/2 or so."""
    options = {"replay_buffer": ReplayBuffer(80), "target_update_interval": 400, "gamma": 1}
    agent = make_dqn(table(2, 10), explorer=at_random(10), double=double, lr=0.05, **options)
    values = []

    def note(env, agent, step):
        if step > 400 and step % 20 == 0:
            values.append(q_of(agent, [1, 0]).mean())

    env = TwoSteps(10, lambda rng: rng.normal())
    train_dqn("in-process", tmp_path, agent, lambda: env, 4000, hooks=[note])
    assert low < np.mean(values) < high


def updates_to_find_the_reward(buffer):
    """One step in 2,000 pays, at the end of a chain of 3."""
    for i in range(1997):
        buffer.append(one_hot(i % 3, 3), 0, 0, is_state_terminal=True)
    for i in range(3):
        buffer.append(one_hot(i, 3), 1, i == 2, one_hot(min(i + 1, 2), 3), is_state_terminal=i == 2)
    agent = make_dqn(table(3, 2), replay_buffer=buffer, minibatch_size=32, lr=0.02)
    while q_of(agent, one_hot(0, 3))[1] < 0.9 * 0.9**2 and agent.optim_t < 2000:
        for _ in range(10):
            agent._update()
        agent._move_target(1)
    return agent.optim_t


def test_prioritized_replay_finds_a_rare_reward_sooner():
    uniform, prioritized = (
        [updates_to_find_the_reward(kind(2000)) for _ in range(3)]
        for kind in (ReplayBuffer, PrioritizedReplayBuffer)
    )
    assert np.mean(prioritized) < 0.6 * np.mean(uniform)


@pytest.mark.parametrize("mode", MODES)
def test_c51_recovers_a_two_peaked_return(tmp_path, mode):
    model = nn.Sequential(table(2, 9), q_functions.DistributionalHead(9, -4, 4))
    agent = make_dqn(model, n_actions=1, gamma=0.5, lr=0.05, minibatch_size=256, update_interval=4)
    rewards = itertools.cycle([-4, 2, 2, -4, 2, 2, -4, 2, 2, 2])

    def settle(env, agent, step):
        agent.optimizer.param_groups[0]["lr"] = 0.05 if step < 1800 else 0.01

    train_dqn(mode, tmp_path, agent, lambda: TwoSteps(1, lambda _: next(rewards)), 2400, [settle])
    wanted = np.zeros((2, 9))
    wanted[0, [2, 5]] = wanted[1, [0, 6]] = 0.3, 0.7  # One step earlier, the returns are halved.
    np.testing.assert_allclose(model(torch.eye(2)).q_dist[:, 0].detach(), wanted, atol=0.05)


class Corridor(gym.Env):
    """It pays 1 at the far end. With a `key`, any other action than the key's ends the game."""

    action_space = spaces.Discrete(2)

    def __init__(self, length, key=None):
        self.observation_space = spaces.Box(0, 1, (length,), np.float32)
        self.length, self.key = length, key

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return one_hot(0, self.length), {}

    def step(self, action):
        fell, self.place = self.key not in (None, action), self.place + 1
        won = not fell and self.place == self.length
        return one_hot(self.place % self.length, self.length), float(won), fell or won, False, {}


@pytest.mark.parametrize(("num_steps", "value"), [(1, 0), (4, 0.9**7)])
def test_n_step_returns_carry_a_reward_further_with_each_target(tmp_path, num_steps, value):
    buffer = ReplayBuffer(num_steps=num_steps)
    agent = make_dqn(table(8, 2), replay_buffer=buffer, target_update_interval=400, lr=0.02)
    train_dqn("in-process", tmp_path, agent, lambda: Corridor(8), 790)
    assert q_of(agent, one_hot(0, 8)).max() == pytest.approx(value, abs=0.02)


@pytest.mark.parametrize(("dueling", "value"), [(False, 0), (True, 0.8 / 2.8)])
def test_a_dueling_head_values_actions_that_it_has_not_tried(tmp_path, dueling, value):
    """Adam moves every weight by the same x. The tried action gets 2.8 x, and the others 0.8 x."""
    model = table(2, 10)
    if dueling:
        model = nn.Sequential(Branched(model, table(2, 1)), q_functions.DuelingHead())
    agent = make_dqn(model, explorer=explorers.ConstantEpsilonGreedy(1, lambda: 0))
    train_dqn("in-process", tmp_path, agent, lambda: TwoSteps(10, lambda _: 1), 400)
    assert q_of(agent, [0, 1])[9] == pytest.approx(value, abs=0.01)


@pytest.mark.parametrize(
    ("explorer", "finds"),
    [(lambda: at_random(2), False), (lambda: explorers.ParameterNoise(1, 1, 0, scale=1), True)],
)
def test_parameter_noise_keeps_to_one_plan_where_dithering_gets_nowhere(tmp_path, explorer, finds):
    agent = make_dqn(explorer=explorer(), phi=lambda _: np.ones(2, np.float32))
    train_dqn("in-process", tmp_path, agent, lambda: Corridor(30, key=1), 300)
    assert agent.replay_buffer.sample(10_000).rewards.any() == finds


@pytest.mark.parametrize(("noisy", "score"), [(False, 5), (True, 10)])
def test_noisy_layers_explore_where_greed_sticks(tmp_path, noisy, score):
    model = nn.Sequential(table(2, 2))
    if noisy:
        to_factorized_noisy(model, 1)
        nn.init.zeros_(model[0].mu.weight)
    agent = make_dqn(model, explorer=explorers.Greedy(), gamma=0)
    train_dqn("in-process", tmp_path, agent, steps=500)
    assert eval_performance(Cue(), agent, None, 30)["mean"] == pytest.approx(score, abs=1)


class Aim(gym.Env):
    """The best action is twice the observation. Errors that go together cost the most."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Box(-3, 3, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.spot = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.spot, {}

    def step(self, action):
        assert action in self.action_space
        x, y = action - 2 * self.spot
        return self.spot, -0.1 * float(x * x + x * y + y * y), True, False, {}


@pytest.mark.parametrize("mode", MODES)
def test_naf_learns_the_best_real_action(tmp_path, mode):
    model = q_functions.FCQuadraticStateQFunction(2, 2, 32, 1, Aim.action_space)
    explorer = explorers.AdditiveOU(sigma=1.2)
    agent = make_dqn(model, explorer=explorer, minibatch_size=64, update_interval=2)
    train_dqn(mode, tmp_path, agent, Aim, 1500)
    assert eval_performance(Aim(), agent, None, 100)["mean"] > -0.02  # Standing still gets -0.27.
    assert abs(agent.replay_buffer.sample(1000).actions).max() == 3


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_bootstraps(tmp_path, mode):
    buffer = ReplayBuffer(num_steps=3)
    agent = make_dqn(table(2, 2), replay_buffer=buffer, lr=0.05)
    train_dqn(mode, tmp_path, agent, lambda: TimeLimit(OneState(), 5), 1000)
    assert q_of(agent, [1, 1]).max() == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    ("space", "show", "phi"),
    [
        (spaces.Discrete(2), lambda x: int(x[1]), lambda x: one_hot(x, 2)),
        (
            spaces.Dict(cue=Cue.observation_space, extra=spaces.Tuple([spaces.Discrete(9)])),
            lambda x: {"extra": (7,), "cue": x},
            lambda x: x["cue"] * (x["extra"][0] == 7),
        ),
    ],
)
def test_other_observation_spaces(tmp_path, backend, space, show, phi):
    def make_env():
        return TransformObservation(Cue(), show, space)

    agent = make_dqn(phi=phi, gamma=0, backend=backend)
    train_dqn("actor-learner", tmp_path, agent, make_env, envs_per_worker=2)
    assert eval_performance(make_env(), agent, None, 5)["mean"] == 10


def test_all_the_parts_together_learn_from_pixels(tmp_path):
    model = nn.Sequential(
        *(InputNormalization(scale=1 / 255), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten()),
        q_network(480, 3, dueling=True, atoms=(5, -1, 1), width=32),
    )
    buffer = PrioritizedReplayBuffer(5000, num_steps=3)
    options = {"replay_buffer": buffer, "minibatch_size": 32, "update_interval": 4, "lr": 3e-3}
    agent = make_dqn(model, n_actions=3, double=True, **options)
    train_dqn("actor-learner", tmp_path, agent, Catch, 5000)
    assert agent.backend == "compiled"
    assert eval_performance(Catch(), agent, None, 100)["mean"] > 0.5
