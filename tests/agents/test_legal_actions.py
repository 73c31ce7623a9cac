"""With a mask, no agent sends an illegal action, or counts on one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import MODES, make_dqn, q_network, q_of, train_dqn
from gymnasium import spaces
from toys import Cue

from asyncrl import WorkerError, explorers, presets
from asyncrl.experiments import eval_performance
from asyncrl.nn import to_factorized_noisy
from asyncrl.replay_buffers import EpisodicReplayBuffer, ReplayBuffer


class Strict(Cue):
    """Five actions, of which a random few are legal. Action 0 pays, so agents come to want it."""

    def __init__(self, tells="info", space=None):
        super().__init__()
        self.action_space, self.tells = space or spaces.Discrete(5, start=-2), tells

    def reset(self, **options):
        return super().reset(**options)[0], self._draw()

    def step(self, action):
        assert self.action_space.contains(action)
        places = np.ravel(action - self.action_space.start)
        assert self.mask[np.arange(len(places)), places].all(), "An illegal action"
        obs, _, done, *_ = super().step(0)
        return obs, float(places[0] == 0), done, False, self._draw()

    def _draw(self):
        count = np.size(self.action_space.start)
        self.mask = self.np_random.random((count, 5)) < 0.3
        self.mask[np.arange(count), self.np_random.integers(5, size=count)] = True
        if self.tells == "info":
            return {"action_mask": self.mask.ravel().astype(np.int8)}
        listed = (np.flatnonzero(self.mask) - 2).tolist()
        self.legal_actions = {"list": listed, "method": lambda: set(listed)}[self.tells]
        return {}


def quick(algorithm, env, **options):
    early = {"replay_start_size": 20} if algorithm in ("acer", "dqn") else {}
    early |= {"update_interval": 50} if algorithm == "ppo" else {}
    return presets.make_agent(algorithm, env, lr=0.01, hidden_sizes=[8], **early, **options)


def exercise(outdir, agent, make_env=Strict, mode="in-process", steps=200):
    """The env raises at an illegal action."""
    train_dqn(mode, outdir, agent, make_env, steps, eval_interval=steps // 2)
    assert eval_performance(make_env(), agent, None, 5)["length_mean"] == 10


@pytest.mark.parametrize("algorithm", presets.ALGORITHMS)
def test_each_agent_keeps_to_the_mask(tmp_path, algorithm, backend):
    exercise(tmp_path, quick(algorithm, Strict(), backend=backend))


@pytest.mark.parametrize("algorithm", ["a3c", "acer"])
def test_a_policy_that_is_sampled_in_evaluation_keeps_to_it(tmp_path, algorithm, backend):
    options = {"act_deterministically": False, "recurrent": algorithm == "a3c", "backend": backend}
    exercise(tmp_path, quick(algorithm, Strict(), **options))


@pytest.mark.parametrize(("algorithm", "tells"), [("a3c", "list"), ("dqn", "method")])
def test_legal_actions_serves_too_and_in_workers(tmp_path, algorithm, tells):
    exercise(tmp_path, quick(algorithm, Strict()), lambda: Strict(tells), "actor-learner")


def test_each_choice_of_a_multi_discrete_action_keeps_to_its_mask(tmp_path):
    def make_env():
        return Strict(space=spaces.MultiDiscrete([5, 5]))

    exercise(tmp_path, quick("a3c", make_env()), make_env)


@pytest.mark.parametrize("variant", ["boltzmann", "parameter noise", "noisy", "c51", "memory"])
def test_each_kind_of_dqn_keeps_to_it(tmp_path, variant):
    model, explorer = q_network(2, 5, dueling=True, atoms=(5, 0, 9)), explorers.Greedy()
    if variant == "noisy":
        to_factorized_noisy(model)
    elif variant == "boltzmann":
        explorer = explorers.Boltzmann(100)
    elif variant == "parameter noise":
        explorer = explorers.ParameterNoise(1, 1, 1)
    agent = make_dqn(model, explorer=explorer, eval_epsilon=0.5, update_interval=4)
    if variant == "memory":
        agent = quick("dqn", Strict(), memory="mqn", update_interval=20)
    exercise(tmp_path, agent, steps=100)


def test_exploration_is_uniform_over_the_legal_actions():
    explorer = explorers.ConstantEpsilonGreedy(1, spaces.Discrete(5, seed=0).sample)
    agent, info = make_dqn(n_actions=5, explorer=explorer), {"action_mask": [0, 1, 0, 0, 1]}
    counts = np.bincount([agent.act(np.ones(2, np.float32), info) for _ in range(2000)])
    np.testing.assert_allclose(counts / 2000, [0, 0.5, 0, 0, 0.5], atol=0.04)


class Gate(gym.Env):
    """Two steps. The second pays 1 for action 0, and action 1 is never legal there."""

    observation_space, action_space = Cue.observation_space, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([1, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0, 1]), self.t - 1.0, self.t == 2, False, {"action_mask": [1, 0]}


@pytest.mark.parametrize("variant", ["dqn", "double dqn", "dueling dqn", "one-step-q"])
def test_the_target_takes_the_best_legal_action(tmp_path, variant, backend):
    """Nothing ever lowers the illegal action's first value, 50."""
    options = {"gamma": 0.5, "backend": backend, "target_update_interval": 20, "lr": 0.02}
    options |= {"normalize": False, "scale_rewards": False}
    if variant == "one-step-q":
        agent = presets.make_agent(variant, Gate(), hidden_sizes=[], t_max=1, **options)
    else:
        options |= {"double": "double" in variant, "dueling": "dueling" in variant, "num_steps": 1}
        options |= {"replay_start_size": 10, "minibatch_size": 8, "update_interval": 1}
        agent = presets.make_agent("dqn", Gate(), hidden_sizes=[], **options)
    with torch.no_grad():
        next(x for x in agent.model.parameters() if x.shape == (2, 2))[1, 1] = 50
        if "dueling" in variant:
            next(x for x in agent.model.parameters() if x.shape == (1, 2))[0, 1] = 25
    train_dqn("in-process", tmp_path, agent, Gate, 500)
    assert q_of(agent, [0, 1])[1] > 30
    np.testing.assert_allclose(q_of(agent, [1, 0]), 0.5, atol=0.15)


@pytest.mark.parametrize("algorithm", ["a3c", "acer"])
def test_a_policy_learns_nothing_about_an_action_that_is_never_legal(tmp_path, algorithm, backend):
    class Narrow(Strict):
        def _draw(self):
            self.mask = np.array([[True, True, True, True, False]])
            return {"action_mask": self.mask[0]}

    agent = quick(algorithm, Narrow(), backend=backend)
    bias = next(x for x in agent.model.parameters() if x.shape == (5,))
    before = bias.detach().clone()
    agent.optimizer.param_groups[0]["eps"] = 0.01  # Or Adam would make steps of rounding errors.
    train_dqn("in-process", tmp_path, agent, Narrow, 100)
    assert ((bias - before).abs() > 1e-5).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("mask", "message"), [([0] * 5, "no legal action"), ([1, 1], "give 5"), ([2] * 5, "give 5")]
)
def test_a_bad_mask_is_a_clear_error(tmp_path, mode, mask, message):
    class Stuck(Strict):
        def _draw(self):
            return {"action_mask": mask} if self.t == 3 else super()._draw()

    with pytest.raises((ValueError, WorkerError), match=message):
        train_dqn(mode, tmp_path, quick("a3c", Stuck()), Stuck)


def test_an_episode_may_end_with_no_legal_action(tmp_path):
    class Mate(Strict):
        def _draw(self):
            return {"action_mask": [0] * 5} if self.t == 10 else super()._draw()

    exercise(tmp_path, quick("dqn", Mate()), Mate)


@pytest.mark.parametrize("source", ["new", "fixture"])
def test_replay_files_keep_the_masks(tmp_path, source, fixtures):
    masks, states = np.eye(3, dtype=bool)[[0, 1, 2, 0]], np.float32([[0], [1], [2], [3]])
    transitions, episodes = ReplayBuffer(5), EpisodicReplayBuffer()
    for t in range(3):
        step = states[t], t, 0.0, states[t + 1]
        transitions.append(*step, next_legal=None if t == 1 else masks[t + 1])
        episodes.append(*step, is_state_terminal=t == 2, legal=masks[t : t + 2])
    transitions.save(tmp_path / "transitions-format-2.npz")
    episodes.save(tmp_path / "replay-format-2.npz")

    folder = tmp_path if source == "new" else fixtures
    transitions, episodes = ReplayBuffer(5), EpisodicReplayBuffer()
    transitions.load(folder / "transitions-format-2.npz")
    episodes.load(folder / "replay-format-2.npz")
    batch = transitions.sample(50)
    wanted = np.array([masks[1], [True] * 3, masks[3]])
    np.testing.assert_equal(batch.next_legal, wanted[batch.actions])
    np.testing.assert_equal(episodes.episodes[0].legal, masks)
