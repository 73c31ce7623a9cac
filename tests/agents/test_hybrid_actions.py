"""A Dict or a Tuple of actions, from the head to an exported file."""

import itertools
import math
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from asyncrl import Learner, experiments, presets
from asyncrl.cli.main import main
from asyncrl.episodes import Player, action_converter
from asyncrl.masks import TRAINED_WITH, from_mask
from asyncrl.network.actions import restrict
from asyncrl.nn import Branched
from asyncrl.policies import HybridHead, SoftmaxCategoricalHead
from asyncrl.trees import leaves

PAIR = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(1)])
ACTIONS = spaces.Dict(
    [("tool", spaces.Discrete(3, start=5)), ("force", spaces.Box(0, 4, (1,))), ("rest", PAIR)]
)
CUES = np.eye(2, dtype=np.float32)
MASK = {"tool": [1, 1, 0], "rest": ([[0, 1], [1, 0, 1]], None)}
FLAT_MASK = np.array([1, 1, 0, 0, 1, 1, 0, 1], bool)


class Workshop(gym.Env):
    """Each cue asks for its own value of every part."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), ACTIONS

    def __init__(self, mask=None):
        self.mask, self.info = mask, {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.t, self.is_perfect = 0, True
        return CUES[0], self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.mask is None or is_legal(action), action
        (choices, switch), cue = action["rest"], self.t % 2
        right = [
            action["tool"] == 5 + cue,
            abs(action["force"][0] - (0.5 + 3 * cue)) < 1,
            choices.tolist() == [2, 2 * cue - 1],
            switch[0] != cue,
        ]
        self.t, self.is_perfect = self.t + 1, self.is_perfect and all(right)
        info = self.info | {"is_success": self.is_perfect}
        return CUES[self.t % 2], sum(map(float, right)) / 4, self.t == 16, False, info


def is_legal(action):
    choices = action["rest"][0]
    return np.all((action["tool"] != 7) & (choices[..., 0] == 2) & (choices[..., 1] != 0))


@pytest.mark.parametrize("mask", [None, MASK])
def test_log_prob_and_entropy_are_those_of_the_joint_distribution(mask):
    inputs = torch.randn(2, 11, generator=torch.Generator().manual_seed(0))
    legal = None if mask is None else from_mask(mask, ACTIONS)
    policy = restrict(HybridHead(ACTIONS)(inputs), legal)
    for row, x in enumerate(inputs.tolist()):
        mean, variance = 2 + 2 * math.tanh(x[3]), 4 * (math.log1p(math.exp(x[4])) + 1e-3)
        density = math.exp(-((4.5 - mean) ** 2) / 2 / variance) / (2 * math.pi * variance) ** 0.5
        odds = {
            (tool, 4.5, a, b, on): math.exp(x[tool] + x[5 + a] + x[7 + b] + on * x[10])
            for tool, a, b, on in itertools.product(range(3), range(2), range(3), range(2))
            if mask is None or FLAT_MASK[[tool, 3 + a, 5 + b]].all()
        }
        entropy = 0.5 * math.log(2 * math.pi * math.e * variance)
        for action, weight in odds.items():
            chance = weight / sum(odds.values())
            entropy -= chance * math.log(chance)
            got = policy.log_prob(torch.tensor([action] * 2))[row].item()
            assert got == pytest.approx(math.log(chance * density), abs=1e-4)
        assert policy.entropy()[row].item() == pytest.approx(entropy, abs=1e-4)
        tool, _, *rest = max(odds, key=odds.get)
        assert policy.mode[row].tolist() == pytest.approx([tool, mean, *rest], abs=1e-5)


def test_a_vector_becomes_a_member_and_a_member_stays():
    convert = action_converter(ACTIONS)
    action = convert(np.float32([2, 9.5, 1, 0, 1]))
    assert ACTIONS.contains(action)
    assert [np.asarray(x).tolist() for x in leaves(action)] == [7, [4], [2, -1], [1]]
    assert convert(action) is action


@pytest.mark.parametrize(
    ("algorithm", "settings", "running", "mask"),
    [
        ("a3c", {}, {"workers": 2, "mode": "sync"}, None),
        ("impala", {"recurrent": True, "batch_size": 1}, {"workers": 1}, MASK),
    ],
)
def test_every_part_is_learned(tmp_path, algorithm, settings, running, mask):
    learner = Learner(algorithm, Workshop(mask), hidden_sizes=[16], lr=0.02, gamma=0, **settings)
    learner.learn(2400, envs_per_worker=1, eval_episodes=1, **running)
    learner.save(tmp_path / "policy")
    loaded, env = Learner.load(tmp_path / "policy"), Workshop(mask)
    (obs, _), done = env.reset(), False
    while not done:
        obs, _, done, _, info = env.step(loaded.predict(obs, True, action_mask=mask))
    assert info["is_success"]


def test_it_learns_in_process_under_a_mask(tmp_path):
    env, settings = Workshop(FLAT_MASK), {"lr": 0.05, "gamma": 0, "act_deterministically": True}
    agent = presets.make_agent("a3c", env, hidden_sizes=[], **settings)
    assert experiments.eval_performance(env, agent, None, 1)["success_rate"] == 0
    experiments.train_agent_with_evaluation(agent, env, 1000, None, 1, 10**6, tmp_path / "run")
    assert experiments.eval_performance(env, agent, None, 1)["success_rate"] == 1


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "workshop.py").write_text(f"from {__name__} import Workshop")
    main(
        ["train", "a3c", "workshop:Workshop", "--steps", "50", "--workers", "1", "--outdir", "run"]
    )
    main(["resume", "run", "--steps", "100"])
    main(["eval", "run", "--episodes", "2"])
    main(["export", "run", "--out", "policy.pt2", "--sample"])
    assert (tmp_path / "run/100_finish").exists()
    assert "action.rest.0  int64 [batch, 2]" in capsys.readouterr().out


def untrained(**settings):
    learner = Learner("a3c", Workshop(), hidden_sizes=[8], **settings)
    for weight in learner.agent.model.parameters():
        nn.init.normal_(weight, std=0.7)
    return learner


@pytest.mark.parametrize("recurrent", [False, True])
def test_predictions_and_probabilities_have_the_form_of_the_space(recurrent):
    learner, start = untrained(recurrent=recurrent), {"episode_start": True}
    batch = learner.predict(CUES, True, **start)
    ones = [learner.predict(obs, True, **start) for obs in CUES]
    assert all(map(ACTIONS.contains, ones))
    for column, *values in zip(leaves(batch), *map(leaves, ones), strict=True):
        np.testing.assert_allclose(column, np.array(values), atol=1e-5, strict=True)
    assert is_legal(learner.predict([CUES[0]] * 50, False, action_mask=[MASK] * 50))

    tables = learner.action_probability(CUES, **start)
    assert tables["force"] is None
    assert (tables["tool"].argmax(1) + 5 == batch["tool"]).all()
    joint = learner.action_probability(CUES, batch, **start)
    np.testing.assert_allclose(learner.action_probability(CUES, ones, **start), joint, 1e-4)
    each = [learner.action_probability(CUES[0], ones[0] | {"tool": x}, **start) for x in (5, 6, 7)]
    np.testing.assert_allclose(np.array(each) / sum(each), tables["tool"][0], 1e-4)
    with pytest.raises(ValueError, match="give one of Dict"):
        learner.action_probability(CUES[0], {"tool": 5})


@pytest.mark.slow
def test_an_onnx_file_has_an_output_for_each_part(tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    learner = untrained(recurrent=True)
    learner.agent.metadata[TRAINED_WITH] = True
    learner.export(tmp_path / "policy.onnx", deterministic=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = ["action.tool", "action.force", "action.rest.0", "action.rest.1", "next_state"]
    assert [x.name for x in session.get_outputs()] == names
    rng, state = np.random.default_rng(0), np.zeros((9, 2, 8), np.float32)
    for _ in range(3):
        obs, mask = rng.random((9, 2), np.float32), (rng.random((9, 8)) < 0.5) | FLAT_MASK
        *got, state = session.run(None, {"obs": obs, "state": state, "action_mask": mask})
        wanted = leaves(learner.predict(obs, True, action_mask=mask))
        for part, predicted in zip(got, wanted, strict=True):
            np.testing.assert_allclose(part, predicted, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"force": [1]}, "cannot limit actions of Box"),
        ({"tools": [1, 1, 1]}, r"has the parts \['tools'\]"),
        ({"tool": [1, 1]}, "give 3 booleans"),
        ([1, 1, 1], "give 8 booleans"),
        ({"tool": [0, 0, 0]}, "leaves no legal action"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        Player(Workshop(mask), None).reset()


@pytest.mark.parametrize(
    ("head", "width", "message"),
    [
        (SoftmaxCategoricalHead(), 3, "end the policy with HybridHead"),
        (HybridHead(PAIR), 6, "gives actions of 2 parts"),
        (HybridHead(ACTIONS), 9, "got 9 inputs; give it 11"),
        (HybridHead(spaces.Tuple([spaces.Discrete(2)] * 4)), 8, "chooses among 2 actions"),
    ],
)
def test_a_head_for_other_actions_is_refused(head, width, message):
    model = Branched(nn.Sequential(nn.Linear(2, width), head), nn.Linear(2, 1))
    with pytest.raises(ValueError, match=message):
        presets.make_agent("a3c", Workshop(), model=model).check_fit(CUES[0], ACTIONS)


def test_a_policy_file_refuses_the_same_parts_in_another_order(tmp_path):
    untrained().save(tmp_path / "policy")
    env = Workshop()
    env.action_space = spaces.Dict(list(ACTIONS.items())[::-1])
    with pytest.raises(ValueError, match="Dict"):
        Learner.load(tmp_path / "policy", env).evaluate(1)


def test_demonstrations_are_refused_at_the_start():
    with pytest.raises(ValueError, match="Demonstrations are for DQN"):
        experiments.record_demonstrations(Workshop(), lambda obs: ACTIONS.sample(), 1)
