"""The env that trains is the one that was given, and `predict` acts as evaluation does."""

import pickle
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from toys import Cue, read_table, train

from asyncrl import Learner, wrappers
from asyncrl.experiments import eval_performance, record_demonstrations
from asyncrl.learner.envs import EnvMaker
from asyncrl.presets import ALGORITHMS, make_agent
from asyncrl.wrappers.deepmind import ClipReward, EpisodicLife

QUICK = {"workers": 1, "envs_per_worker": 2, "eval_episodes": 2, "verbose": False}


class Engine:
    """Like a native object, it cannot be pickled."""

    def __init__(self):
        self.lock, self.boost = threading.Lock(), 0


class Lander(Cue, EzPickle):
    """Each step pays its gravity."""

    def __init__(self, gravity=-10):
        Cue.__init__(self)
        EzPickle.__init__(self, gravity)
        self.gravity, self.engine = gravity, Engine()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.gravity + self.engine.boost, *rest


@pytest.mark.parametrize("mode", ["async", "in-process"])
def test_what_was_set_on_an_env_object_reaches_training(tmp_path, mode):
    env = gym.wrappers.TimeLimit(Lander(), 10)
    env.unwrapped.gravity = -1.5
    learner = Learner("a3c", env, outdir=tmp_path)
    learner.learn(60, mode=mode, workers=1, envs_per_worker=1, eval_episodes=1)
    assert {row["score"] for row in read_table(tmp_path / "episodes.csv")} == {-15}
    assert learner.evaluate(1)["mean"] == -15


def test_it_also_reaches_a_worker_that_gets_the_env_by_pickle():
    env = Lander()
    env.gravity = -1.5
    maker = pickle.loads(cloudpickle.dumps(EnvMaker(env)))
    assert maker().unwrapped.gravity == -1.5


def test_a_change_that_no_copy_can_have_is_refused():
    env = Lander()
    env.engine.boost = 3
    with pytest.raises(ValueError, match=r"another game.*Pass a function that makes it"):
        Learner("a3c", env)


def test_a_wrappers_function_reads_the_copy_that_it_wraps():
    bare = Cue()
    bare.reset()
    env = gym.wrappers.TransformReward(bare, lambda _: bare.t)
    seen = []
    hook = [lambda env, agent, step: seen.append(agent.last_step.reward)]
    Learner("a3c", env).learn(10, hooks=hook, mode="in-process", eval_episodes=1)
    assert seen == list(range(1, 11))


class Faint(Cue):
    """The cue is a small change in a large number."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def _show(self):
        return 100 + super()._show() / 10


def normalized():
    return NormalizeObservation(Faint())


def clipped():
    return TransformObservation(normalized(), lambda obs: obs.clip(-10, 10), None)


def predicted_score(learner, make_env):
    """Each game has a new env, whose wrapper has seen nothing yet."""
    score = 0
    for seed in range(10):
        env = make_env()
        obs, _ = env.reset(seed=seed)
        for _ in range(10):
            obs, reward, *_ = env.step(learner.predict(obs, deterministic=True))
            score += reward / 10
    return score


@pytest.mark.parametrize(
    ("algorithm", "make_env"), [("a3c", normalized), ("a3c", clipped), ("dqn", normalized)]
)
def test_a_wrappers_statistics_are_saved_with_the_weights(tmp_path, algorithm, make_env):
    learner = Learner(algorithm, make_env, outdir=tmp_path / "run", lr=0.01, gamma=0)
    learner.learn(1000, **QUICK)
    learner = Learner.load(tmp_path / "run", make_env)
    learner.learn(1000, **QUICK)
    learner.save(tmp_path / "policy")
    for each in [learner, Learner.load(tmp_path / "policy", make_env)]:
        assert each.evaluate(5)["mean"] > 9
        assert predicted_score(each, Faint) == pytest.approx(10)
        assert predicted_score(each, make_env) == pytest.approx(10)
    assert learner.export().module()(100 + torch.eye(2) / 10).tolist() == [0, 1]


def test_predict_knows_an_observation_that_was_clipped_after_the_wrapper():
    learner = Learner("a3c", clipped)
    learner.learn(40, **QUICK)
    env = clipped()
    env.env.obs_rms.mean[:], env.env.obs_rms.var[:], env.env.obs_rms.count = 100, 1e-6, 1e9
    obs, _ = env.reset()
    raw = 100 + np.eye(2)[env.unwrapped.cue] / 10
    assert obs.max() == 10
    assert (learner.action_probability(obs) == learner.action_probability(raw)).all()


def test_the_trainer_takes_that_wrapper_only_with_a_model_that_keeps_statistics(tmp_path):
    with pytest.raises(ValueError, match="build the agent with normalize=True"):
        train(tmp_path / "a", make_env=lambda *_: normalized())
    agent = make_agent("a3c", normalized(), normalize=True)
    train(tmp_path / "b", make_env=lambda *_: normalized(), agent=agent)
    assert agent.model[0].mean.tolist() == pytest.approx([100.05] * 2, abs=0.03)


def test_a_run_that_began_without_the_statistics_goes_on_with_the_wrappers(tmp_path):
    agent = make_agent("a3c", normalized(), normalize=True)
    train(tmp_path, agent=agent, steps=20)
    train(tmp_path, agent=agent, make_env=lambda *_: normalized(), resume=True)
    assert agent.model[0].mean.abs().max() < 1


def test_demonstrations_are_recorded_from_under_the_wrapper(tmp_path):
    shown = record_demonstrations(normalized(), lambda obs: int(obs[1] > obs[0]), 2)
    learner = Learner("dqn", normalized, demonstrations=shown)
    learner.learn(20, mode="in-process", eval_episodes=1)
    assert learner.agent.model[0].mean.tolist() == pytest.approx([100.05] * 2, abs=0.05)


def test_a_wrapper_that_changes_normalized_observations_is_refused():
    def stacked():
        return gym.wrappers.FrameStackObservation(normalized(), 2)

    with pytest.raises(ValueError, match="Put NormalizeObservation outside that wrapper"):
        Learner("a3c", stacked).learn(50, **QUICK)


class Masked(Cue):
    """Only the cue's action is legal."""

    def action_masks(self):
        return np.arange(2) == self.cue

    def step(self, action):
        assert action == self.cue
        return super().step(action)


class MaskInInfo(Cue):
    """Its first observation has no mask."""

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"action_mask": np.arange(2) == self.cue}


class MaskInObservation(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Cue())
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))

    def observation(self, obs):
        return {"action_mask": obs.astype(np.int8)}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_action_masks_method_is_obeyed_through_wrappers(algorithm):
    learner = Learner(algorithm, lambda: wrappers.StartSteps(Masked(), 2))
    learner.learn(40, mode="in-process", eval_episodes=1)
    assert learner.evaluate(3)["mean"] == 8


@pytest.mark.parametrize(("algorithm", "env"), [("a3c", Masked), ("dqn", MaskInInfo)])
def test_after_masked_training_predict_and_export_want_the_mask(tmp_path, algorithm, env):
    learner = Learner(algorithm, env, outdir=tmp_path / "run")
    learner.learn(100, eval_interval=50, **QUICK)
    learner.save(tmp_path / "policy")
    obs = np.float32([1, 0])
    for each in [learner, Learner.load(tmp_path / "run", env), Learner.load(tmp_path / "policy")]:
        assert [each.predict(obs, action_mask=x) for x in ([1, 0], [0, 1])] == [0, 1]
        with pytest.raises(ValueError, match="Pass action_mask="):
            each.predict(obs)
        with pytest.raises(ValueError, match="action_mask=True"):
            each.export(action_mask=False)
    masks = torch.eye(2, dtype=torch.bool)
    assert learner.export().module()(torch.ones(2, 2), action_mask=masks).tolist() == [0, 1]


def test_a_mask_in_the_observation_needs_no_argument():
    learner = Learner("a3c", MaskInObservation, lr=0)
    learner.learn(40, **QUICK)
    assert learner.evaluate(3)["mean"] == 10
    assert learner.predict({"action_mask": np.eye(2, dtype=np.int8)}).tolist() == [0, 1]


def test_multidiscrete_actions_export_with_a_mask():
    env = Cue()
    env.action_space = spaces.MultiDiscrete([2, 3])
    policy = Learner("a3c", env).export(action_mask=True).module()
    masks = torch.tensor([[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]], dtype=torch.bool)
    assert policy(torch.eye(2), action_mask=masks).tolist() == [[1, 2], [0, 1]]


class ThreeLives(Cue):
    """Each of its 9 steps pays 2, and every third costs a life."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"lives": 3}

    def step(self, action):
        obs, *_ = super().step(action)
        return obs, 2.0, self.t == 9, False, {"lives": 3 - self.t // 3}


@pytest.mark.parametrize("outer", [gym.Wrapper, ClipReward, lambda x: wrappers.ScaleReward(x, 3)])
def test_the_idle_step_after_a_lost_life_is_scored(outer):
    env = outer(EpisodicLife(ThreeLives()))
    stats = eval_performance(env, make_agent("a3c", env), None, 2)
    assert (stats["min"], stats["max"]) == (18, 18)
