"""Every agent accepts and refuses the same observations, and starts inside any Box."""

import functools
import logging
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from parallel_games import Meet
from tiers import slow

from asyncrl import Learner, multiagent
from asyncrl.experiments import (
    record_demonstrations,
    train_agent_with_evaluation,
)
from asyncrl.presets import ALGORITHMS, make_agent
from asyncrl.trees import map_leaves

EARLY = {
    "ppo": {"update_interval": 8, "epochs": 1},
    "dqn": {"replay_start_size": 8, "minibatch_size": 4},
    "acer": {"replay_start_size": 8},
}
BOX_ALGORITHMS = ("a3c", "ppo", "acer", "impala", "dqn")


class Showing(gym.Env):
    """Six steps. `show(t)` gives each observation."""

    def __init__(self, space, show, actions=None):
        self.observation_space, self.show, self.taken = space, show, []
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(0), {}

    def step(self, action):
        self.t += 1
        self.taken.append(action)
        return self.show(self.t), float(self.t % 2), self.t == 6, False, {}


def agent_for(algorithm, env):
    torch.manual_seed(0)
    return make_agent(algorithm, env, hidden_sizes=[4], **EARLY.get(algorithm, {}))


def trained(algorithm, env, outdir, steps=24, agent=None, **options):
    agent = agent or agent_for(algorithm, env)
    train_agent_with_evaluation(agent, env, steps, None, 1, None, outdir, **options)
    return agent


def random_space(rng, depth=0):
    shape = rng.choice([(1,), (3,), (2, 2)])
    leaves = [
        spaces.Box(0, 9, shape, rng.choice([np.float16, np.float32, np.float64])),
        spaces.Box(0, 9, shape, rng.choice([np.uint8, np.int8, np.int32, np.int64])),
        spaces.Box(0, 1, shape, bool),
        spaces.Discrete(5, start=rng.choice([0, -2, 3])),
        spaces.MultiDiscrete([2, 4], start=[rng.choice([0, 1]), 0]),
        spaces.MultiBinary(rng.choice([3, 100])),
    ]
    if depth == 2 or rng.random() < 0.4:
        return rng.choice(leaves)
    children = [random_space(rng, depth + 1) for _ in range(2)]
    children += [spaces.Text(5)] * (rng.random() < 0.5)
    rng.shuffle(children)
    if rng.random() < 0.5:
        return spaces.Tuple(children)
    return spaces.Dict({f"k{i}": child for i, child in enumerate(children)})


def whole_sample(space):
    return map_leaves(lambda x: x.round() if np.asarray(x).dtype.kind == "f" else x, space.sample())


def respelled(obs, rng):
    """The same numbers, in other types."""
    ways = [functools.partial(np.array, dtype=x) for x in ("f4", "f8", "i2", "i8")]
    ways += [lambda x: np.asarray(x).tolist(), lambda x: np.asarray(x, "f8")[()]]
    return map_leaves(lambda x: x if isinstance(x, str) else rng.choice(ways)(x), obs)


def spoiled(obs, space, rng):
    """With one field that its space cannot hold."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        key = rng.choice([k for k in keys if not isinstance(space[k], spaces.Text)])
        items = {k: spoiled(obs[k], space[k], rng) if k == key else obs[k] for k in keys}
        return items if isinstance(space, spaces.Dict) else tuple(items.values())
    faults = [np.zeros(7), None]
    if space.dtype.kind != "f":
        faults += [obs + 0.9] * 2
    if not isinstance(space, spaces.Box):
        faults += [obs + 5] * 2
    return rng.choice(faults)


@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 12))])
def test_all_agents_read_and_refuse_the_same_observations(tmp_path, seed):
    rng = random.Random(seed)
    space = random_space(rng)
    space.seed(seed)
    exact = [whole_sample(space) for _ in range(7)]
    loose = [respelled(x, rng) for x in exact]
    faulty, t = list(exact), rng.randrange(6)
    faulty[t] = spoiled(exact[t], space, rng)
    for algorithm in ALGORITHMS:
        envs = [Showing(space, shown.__getitem__) for shown in (exact, loose, faulty)]
        first, second = (trained(algorithm, envs[i], tmp_path / f"{algorithm}{i}") for i in (0, 1))
        weights = first.model.state_dict(), second.model.state_dict()
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        untrained = agent_for(algorithm, envs[0]).model.state_dict()
        assert any((untrained[name] != x).any() for name, x in weights[0].items())
        with pytest.raises(ValueError, match=r"The env's observation.* but its space is"):
            trained(algorithm, envs[2], tmp_path / f"{algorithm}2")
        assert len(envs[2].taken) == t


def test_an_int_field_that_holds_a_fraction_is_refused_everywhere():
    space = spaces.Dict(cue=spaces.Box(0, 1, (2,), np.int64))
    obs = {"cue": np.array([0.9, 0.0])}
    learner = Learner("a3c", lambda: Showing(space, lambda _: obs))
    uses = [lambda: learner.learn(50, workers=1), learner.evaluate, lambda: learner.predict(obs)]
    for use in uses:
        with pytest.raises(ValueError, match=r"observation\['cue'\] holds 0.9.*Box of float32"):
            use()


@pytest.mark.parametrize("value", [5, -1])
def test_a_discrete_observation_past_its_space_is_named(tmp_path, value):
    env = Showing(spaces.Discrete(5), lambda t: value if t == 3 else 0)
    with pytest.raises(ValueError, match=rf"observation is {value}, but its space is Discrete\(5"):
        trained("a3c", env, tmp_path)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_observation_after_a_true_end_may_be_anything(tmp_path, algorithm):
    env = Showing(spaces.Discrete(6), lambda t: None if t == 6 else t)
    trained(algorithm, env, tmp_path)
    assert len(env.taken) == 24


def test_ints_at_reset_and_floats_later_train_with_actors():
    def show(t):
        return np.array([0.5, t / 7]) if t else np.array([0, 1])

    learner = Learner("dqn", lambda: Showing(spaces.Box(0, 1, (2,)), show), **EARLY["dqn"])
    learner.learn(60, workers=1, eval_episodes=1)
    assert learner.steps == 60


def test_a_replay_of_other_dtypes_than_the_space_is_taken_up(tmp_path):
    env = Showing(spaces.Box(0, 1, (2,)), lambda t: np.array([0.5, t / 7]))
    agent = agent_for("dqn", env)
    agent.replay_buffer.append(env.show(0), 0, 1.0, env.show(1), is_state_terminal=True)
    assert len(trained("dqn", env, tmp_path, agent=agent).replay_buffer) == 25


def test_an_image_with_its_axes_in_another_order_is_refused(tmp_path):
    env = Showing(spaces.Box(0, 255, (3, 8, 9), np.uint8), lambda _: np.zeros((8, 9, 3), np.uint8))
    with pytest.raises(ValueError, match=r"has shape \(8, 9, 3\), but its space"):
        trained("a3c", env, tmp_path)


def mission():
    space = spaces.Dict(cue=spaces.Discrete(7), mission=spaces.Text(9))
    return Showing(space, lambda t: {"cue": t, "mission": "go" * t})


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "impala", "dqn"])
def test_text_is_left_out_of_training_files_and_export(tmp_path, caplog, algorithm):
    learner = Learner(algorithm, mission, **EARLY.get(algorithm, {}))
    with caplog.at_level(logging.INFO):
        learner.learn(60, workers=1, envs_per_worker=2, eval_episodes=1)
    assert sum("Leaving out observation['mission']" in x for x in caplog.messages[:3]) == 1
    learner.save(tmp_path / "policy")
    loaded, shown = Learner.load(tmp_path / "policy"), [mission().show(t) for t in range(7)]
    actions = [learner.predict(x, deterministic=True) for x in shown]
    assert loaded.predict(shown, deterministic=True).tolist() == actions
    assert loaded.export().module()({"cue": torch.arange(7)}).tolist() == actions


def test_a_users_own_policy_sees_text_that_its_recording_lacks(tmp_path):
    shown = record_demonstrations(mission(), lambda obs: len(obs["mission"]) % 4 // 2, 1)
    shown.check(mission())
    assert len(shown) == 6


class Chatting(Meet):
    shown = spaces.Tuple([spaces.Text(5), spaces.Discrete(3)])
    offset = 0

    def observations(self):
        return {k: ("hello", x + self.offset) for k, x in super().observations().items()}


class Overflowing(Chatting):
    offset = 3


def test_players_observations_are_read_as_a_single_agents_are(tmp_path):
    team = multiagent.Team(Chatting(), lambda x: make_agent("dqn", x, **EARLY["dqn"]))
    multiagent.train_async(tmp_path / "a", 1, lambda *_: Chatting(), team, steps=20)
    assert (tmp_path / "a/20_finish").exists()
    with pytest.raises(ValueError, match=r"Player 'a': The env's observation\[1\] is"):
        multiagent.train_async(tmp_path / "b", 1, lambda *_: Overflowing(), team, steps=20)


def acting_in(low, high, dtype=np.float32):
    actions = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
    return Showing(spaces.Discrete(7), lambda t: t, actions)


@pytest.mark.parametrize("algorithm", BOX_ALGORITHMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_float_is_no_bound(tmp_path, algorithm, dtype):
    envs = [acting_in([-x, 10], [x, x], dtype) for x in (np.inf, np.finfo(dtype).max)]
    for i, env in enumerate(envs):
        trained(algorithm, env, tmp_path / str(i))
    np.testing.assert_array_equal(envs[0].taken, envs[1].taken)
    assert (np.mean(np.array(envs[1].taken) > 10, axis=0) > [-1, 0.5]).all()


@pytest.mark.parametrize("algorithm", BOX_ALGORITHMS)
def test_actions_start_inside_every_bound(tmp_path, algorithm):
    low, high = np.array([10, -np.inf, 30]), np.array([np.inf, -20, 40])
    trained(algorithm, env := acting_in(low, high), tmp_path)
    taken = np.array(env.taken)
    assert (((low < taken) & (taken < high)).mean(0) > 0.5).all()


@pytest.mark.parametrize("algorithm", ["a3c", "dqn"])
def test_weights_from_a_head_that_was_centred_on_zero_act_as_they_did(tmp_path, algorithm):
    # An unbounded head saves nothing of its own, and has that centre.
    old, new = (agent_for(algorithm, acting_in([low], [np.inf])) for low in (-np.inf, -0.5))
    old.save(tmp_path / "old")
    with old.eval_mode(), new.eval_mode():
        for agent in (old, new):
            agent.act_deterministically = True
        assert new.act(3) == pytest.approx(old.act(3) + 0.5)
        new.load(tmp_path / "old")
        assert new.act(3) == old.act(3)
