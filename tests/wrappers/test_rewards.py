"""What the agent is paid, and what the logs show."""

import copy
import itertools
import pickle
import re
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from corridor import Corridor
from toys import Idle, Journal, make_agent, mlp, read_table, train

from asyncrl import wrappers
from asyncrl.experiments import LinearInterpolationHook, eval_performance
from asyncrl.own_rewards import wrappers_of
from asyncrl.wrappers import PotentialShaping, ScaleReward


class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.env.unwrapped.cell


CHANGERS = [
    lambda env: ScaleReward(env, 0.1),
    lambda env: wrappers.TransformReward(env, lambda reward: reward - 7),
    lambda env: gym.wrappers.ClipReward(env, -1, 1),
    gym.wrappers.NormalizeReward,
    lambda env: PotentialShaping(env, lambda obs: obs[0] + 1, 0.9),
    lambda env: wrappers.Shield(env, lambda obs, action: False, "penalise"),
    lambda env: wrappers.ActionRepeat(env, 3),
    lambda env: wrappers.TransformInfo(env, lambda info: {}),
    Bonus,
]


def stacked(layers):
    env = Corridor()
    for layer in layers:
        env = layer(env)
    return env


def scores(env):
    stats = eval_performance(env, Idle(), None, 2)
    return {stats["min"], stats["max"]}


def test_the_score_is_the_envs_own_under_any_three_wrappers():
    for layers in itertools.product(CHANGERS, repeat=3):
        env = stacked(layers)
        assert scores(env) == {55}, env


def test_a_plain_wrapper_may_define_the_task():
    class Task(gym.Wrapper):
        def step(self, action):
            obs, _, *rest = self.env.step(action)
            return obs, 2.0, *rest

    for changer in CHANGERS:
        assert scores(changer(Task(Corridor()))) == {20}


def test_scaling_reports_the_raw_score_in_info():
    env = ScaleReward(Corridor(), 0.1)
    env.reset()
    assert [env.step(0)[4]["game_score"] for _ in range(3)] == [1, 3, 6]


def test_both_logs_of_a_run_show_the_envs_own_score(tmp_path):
    def make_env(index, test):
        return stacked(CHANGERS[:: -1 if test else 1])

    train(tmp_path, agent=Idle(), make_env=make_env, steps=40, eval_interval=20, envs_per_worker=2)
    assert {row["score"] for row in read_table(tmp_path / "episodes.csv")} == {55}
    assert [row["mean"] for row in read_table(tmp_path / "scores.txt")] == [55, 55]


def test_an_env_that_is_played_again_is_counted_once():
    env = ScaleReward(Corridor(), 2)
    assert scores(env) == {55}
    inner = env.env
    assert scores(env) == {55}
    assert env.env is inner


def test_a_wrapper_still_reaches_the_env_that_is_counted():
    class Skipper(gym.RewardWrapper):
        def step(self, action):
            assert isinstance(self.env, Corridor)
            self.env.cell += 1
            return self.env.step(action)

    assert scores(ScaleReward(Skipper(Corridor()), 0)) == {2 + 4 + 6 + 8 + 10}


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
def test_looking_ahead_on_a_copy_moves_neither_the_game_nor_the_score(twin):
    def is_safe(obs, action):
        return all(twin(x).step(action)[1] == obs[0] + 1 for x in (env.env, env.unwrapped))

    env = wrappers.Shield(Corridor(), is_safe, "penalise")
    assert scores(env) == {55}
    env.reset()
    assert env.step(0)[1] == 1


def test_an_env_with_gymnasiums_usual_wrappers_is_left_alone():
    env = gym.wrappers.FlattenObservation(gym.make("CartPole-v1"))
    layers = list(map(type, wrappers_of(env))), type(wrappers_of(env)[-1].env)
    assert min(scores(env)) > 5
    assert (list(map(type, wrappers_of(env))), type(wrappers_of(env)[-1].env)) == layers


def test_the_score_runs_on_through_a_lost_life():
    class Lives(gym.Wrapper):
        goes_on = False

        def reset(self, **arguments):
            return self.unwrapped.show() if self.goes_on else self.env.reset(**arguments)

        def step(self, action):
            obs, reward, ended, _, _ = self.env.step(action)
            self.goes_on = obs[0] == 4
            return obs, reward, ended or self.goes_on, False, {"life_lost": self.goes_on}

    assert scores(ScaleReward(Lives(Corridor()), 0.1)) == {55}


def test_a_wrapper_can_set_the_score():
    env = wrappers.TransformInfo(ScaleReward(Corridor(), 2), lambda info: {"game_score": 3})
    assert scores(env) == {3}


def test_a_vector_reward_is_scored_as_its_wrapper_sums_it():
    class TwoGoals(Corridor):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.array([reward, 1]), *rest

    assert scores(wrappers.TransformReward(TwoGoals(), np.sum)) == {65}


def test_scaling_and_the_transforms_reach_the_agent_and_the_env():
    env = Corridor(mask=lambda cell: [1, 1, 1, 0], info=lambda cell: {"cell": cell, "noise": 0})
    env = wrappers.TransformReward(ScaleReward(env, -3), lambda reward: reward + 1)
    env = wrappers.TransformObservation(env, lambda obs: obs * 5, None)
    env = wrappers.TransformAction(env, lambda action: action + 2, None)
    env = wrappers.TransformInfo(env, lambda info: {"next": info["cell"] + 1})
    assert env.reset()[1] == {"next": 1, "action_mask": [1, 1, 1, 0]}
    obs, reward, _, _, info = env.step(0)
    assert (obs.tolist(), reward, env.unwrapped.actions) == ([5, 5], -2, [2])
    assert info == {"next": 2, "action_mask": [1, 1, 1, 0], "game_score": 1}


@pytest.mark.parametrize("gamma", [0.5, 0.99, 1])
@pytest.mark.parametrize("limit", [6, 10, 99])
def test_shaping_telescopes_under_a_moving_weight(gamma, limit):
    rng = np.random.default_rng(0)
    table = rng.normal(size=11)
    env = gym.wrappers.TimeLimit(Corridor(), limit)
    env = PotentialShaping(env, lambda obs: table[int(obs[0])], gamma)
    for _ in range(2):
        length = min(limit, 10)
        weights, gain = rng.random(length + 1), 0.0
        env.weight = weights[0]
        env.reset()
        for t in range(length):
            env.weight = weights[t + 1]
            gain += gamma**t * (env.step(0)[1] - (t + 1))
        left = gamma**length * weights[-1] * table[length] if length < 10 else 0
        assert gain == pytest.approx(left - weights[0] * table[0])


def test_a_shaped_step_by_hand_and_no_potential_is_asked_of_a_terminal():
    env = PotentialShaping(Corridor(2), lambda obs: [10, 40][int(obs[0])], 0.5, weight=2)
    env.reset()
    assert [env.step(0)[1] for _ in range(2)] == [1 + 40 - 20, 2 - 80]


def test_the_weight_follows_the_global_step_in_each_env_and_after_a_resume(tmp_path):
    journal = Journal(tmp_path / "weights")

    def make_env(index, test):
        return ScaleReward(PotentialShaping(Corridor(), lambda obs: 1, 0.9), 2)

    hooks = [
        LinearInterpolationHook(101, 1.0, 0.0, PotentialShaping.set_weight),
        lambda env, agent, step: journal.add(step, env.env.weight),
    ]
    options = {"make_env": make_env, "global_step_hooks": hooks, "envs_per_worker": 2}
    for steps in (50, 120):
        train(
            tmp_path / "run",
            agent=make_agent(mlp(n_actions=4)),
            steps=steps,
            resume=True,
            **options,
        )
    seen = {int(step): float(weight) for step, weight in journal.read()}
    assert seen == pytest.approx({step: max(101 - step, 0) / 100 for step in range(1, 121)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda env: PotentialShaping(env, 3, 0.9), r"potential is 3; .* of \(obs\)"),
        (lambda env: PotentialShaping(env, sum, 9), "gamma is 9"),
        (lambda env: PotentialShaping(env, sum, 1, weight=-1), "weight is -1"),
        (lambda env: PotentialShaping(env, abs, 1).reset(), "potential returned array"),
        (lambda env: PotentialShaping(env, lambda _: np.inf, 1).reset(), "returned inf"),
        (lambda env: PotentialShaping.set_weight(env, None, 1), "has no PotentialShaping"),
        (lambda env: wrappers.TransformInfo(env, dict.clear).reset(), "returned None"),
        (lambda env: wrappers.TransformInfo(env, lambda: 0), r"func is .* of \(info\)"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(Corridor())


def test_the_documented_program_logs_cartpoles_own_scores(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "wrappers.md").read_text()
    (tmp_path / "first.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.chdir(tmp_path)
    runpy.run_path("first.py", run_name="__main__")
    games = read_table(tmp_path / "results/shaped/episodes.csv")
    assert len(games) > 10
    assert all(game["score"] == game["length"] for game in games)
