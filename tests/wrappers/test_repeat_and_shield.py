"""Wrappers that change which actions the env gets."""

import gymnasium as gym
import numpy as np
import pytest
from corridor import Corridor
from toys import make_agent, mlp, read_table, train

from asyncrl.wrappers import ActionRepeat, Shield


def started(env, seed=0):
    env.reset(seed=seed)
    return env


def is_odd(obs, action):
    return action % 2 == 1


def test_a_repeat_sums_rewards_and_stops_at_the_end():
    env = started(ActionRepeat(Corridor(), 4))
    steps = [env.step(action) for action in (1, 2, 3)]
    assert [(x[0][0], x[1], x[2]) for x in steps] == [(4, 10, 0), (8, 26, 0), (10, 19, 1)]
    assert env.unwrapped.actions == [1] * 4 + [2] * 4 + [3] * 2


def test_a_repeat_sums_amounts_and_keeps_states():
    def info(cell):
        amounts = {"cost": cell / 2, "hits": np.uint8(200), **({"coin": 1} if cell == 1 else {})}
        states = {"game_score": cell, "lives": 3, "is_success": 1.0, "height": cell}
        others = {"flag": True, "other_flag": np.True_, "name": "x", "place": np.array([cell])}
        return amounts | states | others

    env = started(ActionRepeat(Corridor(info=info), 3, keep_last=["height"]))
    assert env.step(0)[4] == {**info(3), "cost": 3, "hits": 600, "coin": 1}


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Corridor(mask=lambda cell: [cell < 2, 1, 1, 1]),
        lambda: Corridor(info=lambda cell: {"needs_reset": cell == 2}),
        lambda: gym.wrappers.TimeLimit(Corridor(), 2),
        lambda: Shield(Corridor(), lambda obs, action: action or obs[0] < 2, "mask"),
    ],
)
def test_a_repeat_stops_at_a_cut_off_or_an_illegal_action(make_env):
    assert started(ActionRepeat(make_env(), 5)).step(0)[1] == 1 + 2


def test_a_repeat_counts_a_shields_interventions():
    assert started(ActionRepeat(Shield(Corridor(), is_odd), 3)).step(0)[4]["unsafe"] == 3


@pytest.mark.parametrize("mode", ["replace", "mask"])
def test_an_unsafe_action_gives_way_to_a_safe_legal_one_by_the_seed(mode):
    def replacements(seed):
        space = gym.spaces.Discrete(6, start=10)
        env = Corridor(30, mask=lambda cell: [1, 0, 1, 1, 1, 1], space=space)
        env = started(Shield(env, is_odd, mode), seed)
        for cell in range(1, 31):
            _, reward, _, _, info = env.step(10)
            assert (reward, info["unsafe"]) == (cell, 1)
        return env.unwrapped.actions

    assert set(replacements(0)) == {13, 15}
    assert replacements(0) == replacements(0) != replacements(1)


def test_a_fallback_sees_the_current_observation_and_only_unsafe_actions():
    env = Corridor(space=gym.spaces.Box(-9, 9, (1,)))
    env = Shield(env, lambda obs, a: a[0] <= obs[0], fallback=lambda obs, a: [-obs[0]], penalty=5)
    started(env)
    assert [env.step(np.float32([a]))[1] for a in (0, 4, 2)] == [1, 2 - 5, 3]
    assert np.ravel(env.unwrapped.actions).tolist() == [0, -1, 2]


def test_a_penalised_action_happens():
    env = started(Shield(Corridor(), is_odd, "penalise"))
    steps = [env.step(action) for action in (1, 2)]
    assert [(step[1], step[4]["unsafe"]) for step in steps] == [(1, 0), (2 - 1, 1)]
    assert env.unwrapped.actions == [1, 2]


@pytest.mark.parametrize("form", ["info", "attribute"])
def test_a_shields_mask_combines_with_the_envs(form):
    game = Corridor(mask=(lambda cell: [1, 1, 1, 0]) if form == "info" else None)
    if form == "attribute":
        game.legal_actions = [0, 1, 2]
    env = Shield(game, lambda obs, action: action > obs[0], "mask")
    seen = [env.reset()[1], env.step(2)[4], env.step(2)[4]]
    all_legal = [1, 1, 1, 0]  # Only the illegal action is safe by then.
    assert [x["action_mask"].tolist() for x in seen] == [[0, 1, 1, 0], [0, 0, 1, 0], all_legal]
    assert env.step(1)[4]["unsafe"] == 1
    assert game.actions == [2, 2, 1]


def test_an_agent_never_chooses_what_the_shield_masks(tmp_path):
    class Strict(gym.Wrapper):
        def step(self, action):
            assert action == 1
            return self.env.step(action)

    def make_env(index, test):
        return Strict(Shield(Corridor(mask=lambda cell: [1, 1, 1, 0]), is_odd, "mask"))

    train(tmp_path, agent=make_agent(mlp(n_actions=4)), make_env=make_env, processes=1, steps=50)
    assert [game["score"] for game in read_table(tmp_path / "episodes.csv")] == [55] * 5


BOX = gym.spaces.Box(0, 1, (1,))


def with_fallback(action):
    env = Corridor(mask=lambda cell: [1, 1, 1, 0])
    return started(Shield(env, is_odd, fallback=lambda obs, _: action))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ActionRepeat(Corridor(), 0), "times is 0"),
        (lambda: ActionRepeat(Corridor(), 2, keep_last=None), "keep_last is None"),
        (lambda: Shield(Corridor(), lambda obs: True), r"is_safe is .* of \(obs, action\)"),
        (lambda: Shield(Corridor(), is_odd, "block"), "mode is 'block'"),
        (lambda: Shield(Corridor(), is_odd, penalty=-1), "penalty is -1"),
        (lambda: Shield(Corridor(), is_odd, fallback=0), r"fallback is .* of \(obs, action\)"),
        (lambda: Shield(Corridor(), is_odd, "penalize", fallback=is_odd), "uses no fallback"),
        (lambda: Shield(Corridor(space=BOX), is_odd, "mask"), "needs Discrete actions"),
        (lambda: Shield(Corridor(space=BOX), is_odd), "pass a fallback"),
        (lambda: started(Shield(Corridor(), lambda obs, _: obs > 0, "mask")), "is_safe returned"),
        (lambda: with_fallback(7).step(0), r"returned 7; use an action of Discrete\(4\)"),
        (lambda: with_fallback(3).step(0), "returned 3, which is masked"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
