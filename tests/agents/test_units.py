"""The size of rewards and of observations does not matter to any default recipe."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Cue, Dial, train

from asyncrl import Learner
from asyncrl.agents.reward_scale import RewardScale, RunningReturns
from asyncrl.experiments import eval_performance, train_agent_with_evaluation
from asyncrl.presets import ALGORITHMS, make_agent
from asyncrl.utils import set_random_seed

QUICK = {
    "ppo": {"update_interval": 128, "epochs": 4},
    "acer": {"n_times_replay": 1, "replay_start_size": 100},
    "dqn": {"replay_start_size": 100, "update_interval": 4},
}


def in_units(env, reward, scale, offset):
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    env = gym.wrappers.TransformObservation(env, lambda x: x * scale + offset, space)
    return gym.wrappers.TransformReward(env, lambda x: x * reward)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_agent_learns_the_same_in_any_units(algorithm, tmp_path):
    outputs = []
    for i, units in enumerate([(1, 1, 0), (1000, 100, 500), (0.001, 0.01, 0)]):
        set_random_seed(0)
        env, settings = in_units(Cue(), *units), QUICK.get(algorithm, {})
        agent = make_agent(algorithm, env, hidden_sizes=[16], gamma=0.5, lr=0.01, **settings)
        train_agent_with_evaluation(agent, env, 700, None, None, None, tmp_path / str(i))
        agent.act_deterministically = True
        assert eval_performance(env, agent, None, 5)["mean"] == 10  # Scores are raw.
        statistics = dict(agent.get_statistics())
        outputs.append(statistics.get("average_value", statistics.get("average_q")) / units[0])
    assert outputs == pytest.approx([outputs[0]] * 3, rel=0.1)  # In the env's own units.


def slow_unit(episodes, gamma):
    sums = [
        sum(gamma ** (t - k) * x[k] for k in range(t + 1)) for x in episodes for t in range(len(x))
    ]
    return max(np.std(sums), abs(np.mean(sums)) / 10, abs(np.concatenate(episodes)).max() / 10)


@pytest.mark.parametrize(("mean", "spread", "rare"), [(0, 1, 0), (1000, 1, 0), (0, 0, -50)])
@pytest.mark.parametrize("length", [1, 7, 400])
def test_the_unit_is_the_spread_of_the_discounted_sums(mean, spread, rare, length):
    rewards = np.random.normal(mean, spread, (400, 2))
    rewards[-1, 0] += rare
    ended = np.zeros((400, 2), bool)
    ended[length - 1 :: length] = True
    one, batch, returns = RewardScale(), RewardScale(), RunningReturns()
    for (t, env), reward in np.ndenumerate(rewards):
        one.add(returns.measure(env, [reward], 0.9, ended[t, env]))
    for rows in np.split(np.arange(400), 80):
        batch.add(returns.measure_batch(rewards[rows], 0.9 * ~ended[rows], steps=10))
    episodes = [x[t : t + length] for x in rewards.T for t in range(0, 400, length)]
    assert [one.unit(), batch.unit()] == pytest.approx([slow_unit(episodes, 0.9)] * 2)


def test_what_is_not_finite_leaves_the_unit_alone():
    scale, returns = RewardScale(), RunningReturns()
    for reward in (0.0, np.nan, 1e200):
        scale.add(returns.measure(0, [reward], 0.9, False))
        scale.add(returns.measure_batch(np.array([[reward]]), np.ones((1, 1)), steps=1))
    assert (scale.unit(), scale.sums.tolist()) == (1, [2, 0, 0, 0])


@pytest.mark.parametrize("algorithm", ["a3c", "impala"])
def test_workers_share_the_statistics_and_a_resume_goes_on_from_them(algorithm, tmp_path):
    def make_env(*_):
        return in_units(Dial(), 1000, 100, 500)

    for steps in (640, 1280):
        agent = make_agent(algorithm, make_env())
        train(tmp_path, agent=agent, make_env=make_env, steps=steps, resume=True)
    assert agent.reward_scale.sums[0] == pytest.approx(1280, rel=0.1)
    assert agent.reward_unit > 1000
    torch.testing.assert_close(agent.model[0].mean, torch.full([2], 550.0), rtol=0.02, atol=0)


@pytest.mark.parametrize("settings", [{"c51": (0, 1)}, {"preset": "pfrl"}])
def test_settings_in_the_envs_units_keep_its_rewards(settings):
    assert not Learner("dqn", Cue, **settings).agent.scale_rewards
