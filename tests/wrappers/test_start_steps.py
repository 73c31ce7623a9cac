import gymnasium as gym
import numpy as np
import pytest
import torch
from corridor import Corridor
from test_lives_and_starts import FakeGame, Fire, wrapped
from toys import Idle, make_agent, mlp, weights

from asyncrl.experiments import eval_performance
from asyncrl.wrappers import StartSteps


def starts(env, count, seed=0):
    played = []
    for number in range(count):
        obs, _ = env.reset(seed=None if number else seed)
        assert obs[0] == len(env.unwrapped.actions)
        played.append(np.array(env.unwrapped.actions).tolist())
    return played


def alternating(cell):
    return [1, 1, 0, 0] if cell % 2 else [0, 0, 1, 1]


def test_random_starts_take_every_length_and_every_legal_action():
    space = gym.spaces.Discrete(4, start=-1)
    played = starts(StartSteps(Corridor(mask=alternating, space=space), (0, 3)), 60)
    assert {len(actions) for actions in played} == {0, 1, 2, 3}
    assert {tuple(x) for x in played if len(x) == 2} == {(1, -1), (1, 0), (2, -1), (2, 0)}


def test_random_starts_keep_to_each_choices_mask():
    env = Corridor(mask=lambda cell: ([0, 1], [1, 0, 1]), space=gym.spaces.MultiDiscrete([2, 3]))
    assert {tuple(x[0]) for x in starts(StartSteps(env, 1), 20)} == {(1, 0), (1, 2)}


@pytest.mark.parametrize(
    "options", [{}, {"mask": alternating}, {"space": gym.spaces.Box(0, 1, (2,))}]
)
def test_starts_follow_the_seed(options):
    env = StartSteps(Corridor(**options), (2, 8))
    first = starts(env, 3, seed=1)
    assert first[0] != first[1]
    assert first == starts(env, 3, seed=1) != starts(env, 3, seed=2)


def test_starts_follow_a_seed_that_came_before_the_wrapper():
    def played(seed):
        env = Corridor()
        env.reset(seed=seed)
        return starts(StartSteps(env, 8), 2, seed=None)

    assert played(1) == played(1) != played(2)


def test_a_script_plays_repeats_and_stops_at_a_masked_action():
    assert starts(StartSteps(Corridor(), script=[3, 0, 1]), 2) == [[3, 0, 1]] * 2
    assert starts(StartSteps(Corridor(), 5, script=[3, 0]), 1) == [[3, 0, 3, 0, 3]]
    assert starts(StartSteps(Corridor(mask=alternating), script=[3, 0, 1, 0]), 1) == [[3, 0]]


def test_a_policy_sees_each_observation_and_the_mask():
    env = Corridor()
    env.legal_actions = [1, 3]

    def policy(obs, info):
        return np.flatnonzero(info["action_mask"])[int(obs[0] >= 2)]

    assert starts(StartSteps(env, 3, policy=policy), 1) == [[1, 1, 3]]


@pytest.mark.parametrize("passes_act", [False, True])
def test_an_agent_plays_legally_and_does_not_learn(passes_act):
    agent = make_agent(mlp(n_actions=4), backend="torch")
    before = weights(agent)
    env = Corridor(mask=alternating, space=gym.spaces.Discrete(4, start=5))
    played = starts(StartSteps(env, 8, policy=agent.act if passes_act else agent), 3)
    assert set(np.ravel(played)) == {5, 6, 7, 8}
    assert (agent.training, agent.t) == (True, 0)
    assert torch.equal(weights(agent), before)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_game_that_ends_during_the_start_gives_way_to_another(end):
    env = Corridor(3) if end == "terminated" else gym.wrappers.TimeLimit(Corridor(), 3)
    assert {len(x) for x in starts(StartSteps(env, (1, 6)), 20)} == {1, 2}
    assert env.unwrapped.games > 30


@pytest.mark.parametrize("info", [None, lambda cell: {"game_score": sum(range(cell + 1))}])
def test_the_start_is_not_scored(info):
    stats = eval_performance(StartSteps(Corridor(info=info), 7), Idle(), None, 2)
    assert (stats["mean"], stats["length_mean"]) == (8 + 9 + 10, 3)


@pytest.mark.parametrize(("death", "left"), [(4, 40 - 12), (20, 40 - 8)])
def test_a_lost_life_neither_restarts_the_game_nor_gets_a_start(death, left):
    game = FakeGame(deaths=[death], ends=[40])
    stats = eval_performance(StartSteps(wrapped(game), script=[1, 1]), Fire(), None, 1)
    assert (stats["mean"], game.number) == (left / 2, 1)  # A frame pays 1/2.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "steps is None"),
        ({"steps": -1}, "steps is -1"),
        ({"steps": (5, 2)}, "smaller number first"),
        ({"steps": 10}, "100 games in a row ended .* Use fewer steps"),
        ({"script": []}, r"script is \[\]"),
        ({"script": [2, 9]}, r"script holds 9; use an action of Discrete\(4\)"),
        ({"script": [2], "policy": max}, "both a script and a policy"),
        ({"steps": 1, "policy": lambda obs: 2}, r"policy is .* of \(obs, info\)"),
        ({"steps": 1, "policy": lambda obs, info: None}, "policy returned None"),
        ({"steps": 1, "policy": lambda obs, info: 0}, "returned 0; keep it to"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StartSteps(Corridor(mask=alternating), **options).reset(seed=0)
