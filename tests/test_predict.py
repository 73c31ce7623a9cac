"""`predict` on the kernels gives what it does on torch."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from test_export import BOX, FOUR, VECTOR, untrained
from torch import nn

from asyncrl.network.compiled_model import CompiledModel

IMAGE = spaces.Box(0, 255, (6, 7, 3), np.uint8)
CASES = {
    "softmax": ("a3c", VECTOR, spaces.Discrete(4, start=2), {"normalize": True}),
    "gaussian": ("impala", spaces.Dict(a=VECTOR, b=FOUR), BOX, {}),
    "lstm": ("acer", VECTOR, FOUR, {"recurrent": True}),
    "image": ("n-step-q", IMAGE, FOUR, {}),
    "c51": ("dqn", VECTOR, FOUR, {"c51": (0, 1), "dueling": True}),
    "naf": ("dqn", VECTOR, BOX, {}),
}
ROWS = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)


def one_by_one(learner):
    return [learner.predict(x) for x in ROWS]


def by_the_model(learner):
    return learner.agent.model(torch.from_numpy(ROWS)).argmax(1).tolist()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_take_torchs_actions(case, deterministic, monkeypatch):
    algorithm, observations, actions, settings = CASES[case]
    calls, forward, results = [], CompiledModel.forward, []
    monkeypatch.setattr(CompiledModel, "forward", lambda *x: calls.append(forward(*x)))
    for backend, count in [("torch", 0), ("compiled", 60)]:
        learner = untrained(algorithm, observations, actions, backend=backend, **settings)
        observations.seed(0)
        takes_mask = isinstance(actions, spaces.Discrete)
        masks = [[0, 1, 1, 1] if takes_mask and i % 2 else None for i in range(60)]
        steps = [
            learner.predict(observations.sample(), deterministic, action_mask=x) for x in masks
        ]
        assert len(calls) == count
        results.append(steps)
    assert len({str(x) for x in results[0]}) > 1
    assert type(results[0][0]) is type(results[1][0])
    np.testing.assert_allclose(results[1], results[0], atol=1e-4, strict=True)


def swap_a_layer(agent):
    agent.model[-1] = nn.Linear(9, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.model[-1].weight.data.neg_(),
        lambda agent: agent.model[0].mean.numpy().fill(2),
        lambda agent: setattr(agent.model[-1].weight, "data", torch.randn(4, 9)),
        lambda agent: agent.model.register_forward_hook(lambda _, __, output: -output),
        lambda agent: setattr(agent, "model", nn.Linear(5, 4)),
        swap_a_layer,
    ],
)
def test_a_change_to_the_model_shows_at_the_next_call(change):
    learner = untrained("dqn", VECTOR, FOUR, normalize=True)
    before = one_by_one(learner)
    change(learner.agent)
    assert before != one_by_one(learner) == by_the_model(learner)


def test_a_memory_goes_on_when_the_backend_changes():
    learner = untrained("a3c", VECTOR, BOX, recurrent=True)
    wanted = one_by_one(learner)
    got = [learner.predict(ROWS[0], episode_start=True)]
    for pair in ROWS[1:39].reshape(-1, 2, 5):
        with learner.agent.model.register_forward_hook(lambda *_: None):
            got.append(learner.predict(pair[0]))
        got.append(learner.predict(pair[1]))
    np.testing.assert_allclose(got, wanted[:39], atol=1e-4)


def test_threads_and_copies_predict_on_their_own():
    learner, interval = untrained("dqn", VECTOR, FOUR), sys.getswitchinterval()
    wanted = one_by_one(learner)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(learner.predict, np.tile(ROWS, (50, 1)))) == wanted * 50
    finally:
        sys.setswitchinterval(interval)
    twin = copy.deepcopy(learner)
    twin.agent.model[-1].weight.data.neg_()
    assert one_by_one(learner) == wanted != one_by_one(twin)


def test_torch_runs_one_observation_on_one_thread():
    learner, counts = untrained("dqn", VECTOR, FOUR), []
    learner.agent.model.register_forward_hook(lambda *_: counts.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        learner.predict(ROWS[0])
        assert (counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("obs", [1.5, 6, -1, np.nan, np.inf, "2", None])
def test_a_discrete_observation_must_be_one_of_the_spaces(obs):
    learner = untrained("dqn", spaces.Discrete(4, start=2), FOUR)
    assert learner.predict(5.0) == learner.predict(np.uint8(5))
    with pytest.raises(ValueError, match="no finite observation"):
        learner.predict(obs)
