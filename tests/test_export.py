"""Exported files act as `predict` does, in a process that has only onnxruntime and NumPy."""

import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import nn

from asyncrl import Learner, policies, presets
from asyncrl.cli.main import main
from asyncrl.masks import TRAINED_WITH
from asyncrl.nn import Branched, RecurrentSequential, to_factorized_noisy
from asyncrl.trees import leaves

SERVICE = """
import pickle, sys
import numpy as np
import onnxruntime

results = {}
for path, steps in pickle.load(sys.stdin.buffer).items():
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in session.get_inputs() if x.name != "state"]
    shapes = [x.shape[1:] for x in session.get_inputs() if x.name == "state"]
    state, results[path] = [np.zeros((len(steps[0][0]), *x), np.float32) for x in shapes], []
    for arrays in steps:
        actions, *state = session.run(None, dict(zip([*names, "state"], [*arrays, *state])))
        results[path].append(actions)
assert not {"torch", "asyncrl", "gymnasium"} & sys.modules.keys()
pickle.dump(results, sys.stdout.buffer)
"""
VECTOR, FOUR = spaces.Box(-2, 2, (5,)), spaces.Discrete(4)
FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
BOX = spaces.Box(np.float32([[-1, 0, -np.inf]]), np.float32([[2, 5, 1]]))
CHOICES = spaces.MultiDiscrete([2, 5], np.int16, start=[1, -1])
MIXED = spaces.Dict(
    z=spaces.Box(0, 255, (5, 6, 3), np.uint8),
    a=spaces.Tuple([spaces.Discrete(3, start=-1), CHOICES]),
    b=spaces.Box(np.array([[-np.inf, 0]]), np.array([[np.inf, 1]]), dtype=np.float64),
    c=spaces.MultiBinary(2),
)
SHORT = {"episodic_update_len": 3}
CASES = {
    "mixed": ("a3c", MIXED, CHOICES, {"masked": True}),
    "lstm": ("acer", VECTOR, BOX, {"recurrent": True, "normalize": True}),
    "c51": ("dqn", BOX, spaces.Discrete(4, start=5), {"c51": (0, 1), "dueling": True}),
    "naf": ("dqn", VECTOR, BOX, {}),
    "rmqn": ("dqn", VECTOR, FOUR, {"memory": "rmqn", "masked": True, **SHORT}),
}
OBSERVATIONS = {
    "frames": FRAMES,
    "grey": spaces.Box(0, 255, (16, 17), np.uint8),
    "stack": spaces.Box(0, 1, (2, 4, 4, 3)),
    "discrete": spaces.Discrete(40, start=3),
    "scalar": spaces.Box(-3, 3, ()),
    "huge": spaces.Tuple([spaces.Box(-3e38, 3e38, (1,)), VECTOR]),
    "booleans": spaces.Box(0, 1, (6,), bool),
    "table": spaces.MultiDiscrete([[2, 3], [4, 5]], np.uint8),
}
ACTIONS = {
    "box": BOX,
    "switches": spaces.MultiBinary([2, 2]),
    "choices": spaces.MultiDiscrete([[2, 3], [4, 1]]),
    "whole": spaces.Box(-9, 9, (2,), np.int8),
    "double": spaces.Box(-0.1, 0.3, (2,), np.float64),
    "one-number": spaces.Box(-1, 1, ()),
}
MORE_CASES = {
    **{x: (x, VECTOR, FOUR, {}) for x in presets.ALGORITHMS},
    **{f"{x}-mixed": (x, MIXED, FOUR, {"masked": True}) for x in ("acer", "n-step-q", "dqn")},
    **{
        f"{x}-lstm": (x, MIXED, FOUR, {"recurrent": True}) for x in ("a3c", "ppo", "acer", "impala")
    },
    **{name: ("a3c", x, FOUR, {}) for name, x in OBSERVATIONS.items() if name != "huge"},
    **{name: ("impala", VECTOR, x, {}) for name, x in ACTIONS.items()},
    **{f"dqn-{x}": ("dqn", VECTOR, FOUR, {"memory": x}) for x in ("lstm", "mqn", "rmqn")},
    **{f"short-{x}": ("dqn", MIXED, FOUR, {"memory": x, **SHORT}) for x in ("lstm", "mqn")},
    "no-past": ("dqn", VECTOR, FOUR, {"memory": "rmqn", "episodic_update_len": 1}),
    "long-past": ("dqn", VECTOR, FOUR, {"memory": "rmqn", "episodic_update_len": 14}),
    "naf-lstm": ("dqn", VECTOR, spaces.Box(-1, 1, (1,)), {"memory": "lstm"}),
    "dueling": ("dqn", VECTOR, FOUR, {"dueling": True}),
    "plain-c51": ("dqn", VECTOR, FOUR, {"c51": (-1, 1)}),
    **{f"pong-{x}": (x, FRAMES, "Pong", {}) for x in ("a3c", "impala", "acer", "dqn", "n-step-q")},
    "pong-lstm": ("a3c", FRAMES, "Pong", {"recurrent": True}),
}


def untrained(algorithm, observations, actions, masked=False, **settings):
    """Its weights are wide, so that its actions vary."""
    env = gym.Env()
    env.observation_space, env.action_space = observations, actions
    learner = Learner(algorithm, "Pong" if actions == "Pong" else env, hidden_sizes=[9], **settings)
    for weight in learner.agent.model.parameters():
        deviation = 2 / weight[0].numel() ** 0.5 * (weight.ndim > 1)
        weight.detach().copy_(torch.randn(weight.shape) * deviation)
    for name, buffer in learner.agent.model.named_buffers():
        if name.endswith("mean"):
            buffer += 100 if observations == FRAMES else 0.3
    learner.agent.metadata[TRAINED_WITH] = masked
    return learner


def batch_of(space, rows):
    samples = [space.sample() for _ in range(rows)]
    return concatenate(space, samples, create_empty_array(space, rows))


def serve(steps_by_path):
    result = subprocess.run(
        [sys.executable, "-c", SERVICE],
        input=pickle.dumps({str(path): steps for path, steps in steps_by_path.items()}),
        capture_output=True,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    assert result.returncode == 0, result.stderr.decode()
    return [np.array(x) for x in pickle.loads(result.stdout).values()]


@pytest.mark.parametrize(
    "cases", [CASES, pytest.param(MORE_CASES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_onnxruntime_takes_the_actions_of_predict(tmp_path, cases):
    inputs, wanted, rng = {}, [], np.random.default_rng(0)
    for name, (algorithm, observations, actions, settings) in cases.items():
        learner = untrained(algorithm, observations, actions, **settings)
        learner.export(path := tmp_path / f"{name}.onnx", deterministic=True)
        assert os.path.dirname(torch.__file__).encode() not in path.read_bytes()
        observations.seed(0)
        inputs[path], predicted = [], []
        for _ in range(16):  # More steps than any memory's window.
            batch, mask = batch_of(observations, 3), None
            if settings.get("masked"):
                mask = rng.random((3, spaces.flatdim(actions))) < 0.7
                mask[:, [0, -1]] = True
            inputs[path].append(leaves(batch) + [mask] * (mask is not None))
            predicted.append(learner.predict(batch, deterministic=True, action_mask=mask))
        wanted.append(np.array(predicted))
    for name, got, predicted in zip(cases, serve(inputs), wanted, strict=True):
        assert len(np.unique(predicted.reshape(48, -1), axis=0)) > 1, name
        np.testing.assert_allclose(got, predicted, atol=1e-4, err_msg=name, strict=True)


def test_a_policy_that_draws_in_evaluation_draws_in_its_file(tmp_path):
    obs, inputs, wanted = np.full((4000, 5), 0.2, np.float32), {}, []
    for i, actions in enumerate([FOUR, spaces.MultiBinary(3), spaces.Box(-1, 2, (2,))]):
        learner = untrained("a3c", VECTOR, actions, masked=i == 0)
        learner.agent.found_deterministic = False
        learner.export(path := tmp_path / f"{i}.onnx")
        mask = None if i else np.tile([True, False, True, True], (4000, 1))
        inputs[path] = [[obs] + [mask] * (i == 0)] * 2
        wanted.append(learner.predict(obs, action_mask=mask))
    served = serve(inputs)
    for (first, second), predicted in zip(served, wanted, strict=True):
        assert (first != second).any()
        for moment in (np.mean, np.std):
            np.testing.assert_allclose(moment(first, 0), moment(predicted, 0), atol=0.08)
    assert set(served[0].flat) == {0, 2, 3}


def test_without_a_file_it_takes_the_likeliest_and_warns(caplog):
    learner, obs = untrained("a3c", VECTOR, FOUR), torch.zeros(200, 5)
    learner.agent.found_deterministic = False
    assert len(learner.export(deterministic=False).module()(obs).unique()) == 4
    assert "likeliest" not in caplog.text
    assert len(learner.export().module()(obs).unique()) == 1
    assert "deterministic=False" in caplog.text


def test_the_command_names_the_inputs_and_reads_an_observations_mask(tmp_path, capsys):
    observations = spaces.Dict(action_mask=spaces.MultiBinary(4), x=VECTOR)
    learner = untrained("a3c", observations, FOUR, masked=True, recurrent=True)
    learner.save(tmp_path / "policy")
    out = tmp_path / "new" / "policy.pt2"
    main(["export", str(tmp_path / "policy"), "--out", str(out), "--sample"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:4] == ["obs.action_mask int8 [batch, 4]", "obs.x float32 [batch, 5]"]
    assert lines[4].startswith("state float32 [batch, 2, 9]")
    assert lines[6:8] == ["action int64 [batch]", "next_state float32 [batch, 2, 9]"]
    assert "It draws each action" in lines[-1]
    obs = {"action_mask": torch.eye(4, dtype=torch.int8), "x": torch.ones(4, 5)}
    actions, _ = torch.export.load(out).module()(obs, state=torch.zeros(4, 2, 9))
    assert actions.tolist() == [0, 1, 2, 3]


def test_the_command_exports_a_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learner = Learner("dqn", "CartPole-v1", outdir="run")
    learner.learn(600, mode="in-process", eval_episodes=1, verbose=False)
    main(["export", "run", "--last"])
    assert "Wrote policy.onnx" in capsys.readouterr().out
    batch = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    assert serve({"policy.onnx": [[batch]]})[0][0].tolist() == learner.predict(batch).tolist()


class Own(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.table, self.between = nn.Embedding(5, 8), between
        self.last = nn.Sequential(nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 4))

    def forward(self, x):
        return self.last(self.table(self.between(x).argmax(1)))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x.roll(Counting.calls, 1)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def with_model(model, algorithm="dqn", **settings):
    learner = untrained(algorithm, VECTOR, FOUR, **settings)
    learner.agent.model = model
    return learner


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_models_that_are_not_ours_pass_the_check(tmp_path, suffix):
    to_factorized_noisy(noisy := Own(nn.Identity()))
    policy = nn.Sequential(nn.Linear(6, 4), policies.SoftmaxCategoricalHead())
    learners = [with_model(Own(nn.Identity())), with_model(noisy)]
    for layer in (nn.GRU(5, 6, 2), nn.LSTM(5, 6, 2)):
        model = RecurrentSequential(layer, Branched(policy, nn.Linear(6, 1)))
        learners.append(with_model(model, "a3c", recurrent=True))
    learners.append(untrained("a3c", OBSERVATIONS["huge"], BOX))
    for i, learner in enumerate(learners):
        learner.export(path := tmp_path / f"{i}{suffix}")
        assert path.stat().st_size


@pytest.mark.parametrize(
    ("between", "message"), [(Counting, "differs from predict"), (Branching, "cannot trace")]
)
def test_a_model_that_would_act_otherwise_leaves_the_old_file(tmp_path, between, message):
    (path := tmp_path / "policy.pt2").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        with_model(Own(between())).export(path)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_what_cannot_be_exported_is_explained(tmp_path, monkeypatch):
    learner, twice = untrained("dqn", VECTOR, BOX), [nn.LSTM(5, 5), nn.LSTM(5, 4)]
    with pytest.raises(SystemExit, match=r"policy\.txt; name a file that ends in \.onnx"):
        main(["export", "no-run", "--out", "policy.txt"])
    with pytest.raises(ValueError, match="Only Discrete and MultiDiscrete"):
        learner.export(action_mask=True)
    with pytest.raises(ValueError, match="one plain LSTM"):
        with_model(RecurrentSequential(*twice), memory="lstm").export()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        learner.export(tmp_path / "policy.onnx")
