"""The kernels against torch's own forward pass, autograd and optimizers."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from random_graphs import random_problem
from torch import nn
from toys import heads

from asyncrl.agents import A3C
from asyncrl.losses.loss import Loss
from asyncrl.memory.flat import Moves
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.inputs import CPU, run_sequence
from asyncrl.network.network import Setup
from asyncrl.network.verify import verified_plan
from asyncrl.nn import InputNormalization, RecurrentSequential
from asyncrl.optimizers import (
    SharedAdam,
    SharedRMSprop,
    SharedRMSpropDebiased,
    SharedRMSpropEpsInsideSqrt,
)
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.trees import map_leaves
from asyncrl.utils.batch import batch_states, identity
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(x, marks=pytest.mark.slow) for x in range(quick, slow))]


class GivenGradients(Loss):
    def __init__(self, upstream):
        self.upstream, self.rows = upstream, len(upstream[0])

    def __call__(self, output):
        raise AssertionError("The closed form was passed over.")

    def gradient(self, tables):
        for grads, values in zip(tables.grads, self.upstream, strict=True):
            grads[:] = 0
            grads[:, : values.shape[1]] = values.numpy()
        return {}


def check_outputs_and_gradients(model, frames, at_a_time):
    """`at_a_time` has the size of each call; the last one repeats. Size 1 is a single step."""
    exact, is_recurrent = copy.deepcopy(model), isinstance(model, RecurrentSequential)
    for module in exact.modules():
        if isinstance(module, SoftmaxCategoricalHead):
            module.forward = lambda logits: logits
    batch = batch_states(frames, CPU, identity)
    expected = run_sequence(exact, batch, None, len(frames))[0] if is_recurrent else exact(batch)
    upstream = [torch.randn_like(output) for output in expected]
    sum((x * y).sum() for x, y in zip(expected, upstream, strict=True)).backward()

    # With a rate of 0, Adam's first mean is half the gradient, and the weights stay.
    optimizer = SharedAdam(model.parameters(), lr=0, betas=(0.5, 0.5))
    parts = model, optimizer, identity, batch_states, is_recurrent, len(frames)
    setup = Setup(*parts, in_place=at_a_time[0] > 1)
    network = CompiledNetwork(setup, Moves.TO_SHARED, verified_plan(model, frames[0]))
    for rest in (frames[::-1], frames):  # Nothing of an earlier record may linger.
        network.begin()
        for size in itertools.chain(at_a_time, itertools.repeat(at_a_time[-1])):
            now, rest = rest[:size], rest[size:]
            if size == 1:
                network.step(now[0])
            else:
                network.step_batch(map_leaves(torch.Tensor.numpy, batch_states(now, CPU, identity)))
            if not rest:
                break
    for got, want in zip(network.outputs().arrays, expected, strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=2e-4, atol=5e-5)

    update = network.update(GivenGradients(upstream), None)
    wanted = [torch.zeros_like(p) if p.grad is None else p.grad for p in exact.parameters()]
    norm = torch.cat([grad.flatten() for grad in wanted]).norm().item()
    assert update.problem is None
    assert update.statistics["gradient_norm"] == pytest.approx(norm, rel=2e-4)
    for got, want in zip(model.parameters(), wanted, strict=True):
        gradient = 2 * optimizer.state[got]["exp_avg"]
        torch.testing.assert_close(gradient, want, rtol=2e-4, atol=2e-5 * norm)


@pytest.mark.parametrize("seed", seeds(quick=120, slow=600))
def test_outputs_and_gradients_on_random_graphs(seed):
    is_recurrent = seed % 7 == 0
    model, observations = random_problem(seed, is_recurrent)
    frames = [next(observations) for _ in range([1, 5, 21, 70][seed % 4])]
    calls = [1] if is_recurrent else random.Random(seed).choice([[1], [70], [2], [5, 1, 3, 7]])
    check_outputs_and_gradients(model, frames, calls)


def test_a_record_of_many_rows_through_wide_layers():
    model = nn.Sequential(
        nn.Linear(3, 300), nn.Tanh(), nn.Linear(300, 270), nn.ELU(), heads(270, 2)
    )
    check_outputs_and_gradients(model, list(np.random.randn(1500, 3).astype(np.float32)), [700])


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "exp", "log", "softplus", "gelu", "elu"])
def test_a_function_is_exact_to_rounding_and_keeps_nan(name):
    class Apply(nn.Linear):
        def forward(self, x):
            return function(x) + 0 * self.bias

    function = getattr(nn.functional, name, None) or getattr(torch, name)
    sizes = np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 110, 2000)
    x = np.concatenate([*sizes, *(-x for x in sizes), [np.nan]]).astype(np.float32)[:, None]
    model = CompiledModel(verified_plan(Apply(1, 1), x[2001]), len(x))
    model.append(x)
    want = function(torch.from_numpy(x).double()).float()
    floor = 3e-7 if name == "gelu" else 1e-37
    np.testing.assert_allclose(model.tables.values[0][:, :1], want, rtol=4e-7, atol=floor)


@pytest.mark.parametrize("at_a_time", [1, 4, 20])
@pytest.mark.parametrize("game", ["Breakout", "BeamRider", "noise"])
def test_outputs_and_gradients_on_atari_screens(game, at_a_time):
    if game == "noise":
        frames = list(np.random.randint(0, 256, (20, 4, 84, 84), np.uint8))
    else:
        env = wrap_deepmind(make_atari(game))
        env.reset(seed=0)
        frames = [env.step(t % 4)[0] for t in range(150)][-20:]
    # Tanh in places: among this many ReLUs, one would sit within rounding of its kink.
    model = nn.Sequential(
        InputNormalization(frames[0][0], 4 / 255),
        *(nn.Conv2d(4, 16, 8, 4), nn.Tanh(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(2592, 256), nn.ReLU(), heads(256, 6)),
    )
    check_outputs_and_gradients(model, frames, [at_a_time])


OPTIMIZERS = [
    lambda p: SharedRMSpropEpsInsideSqrt(p, lr=2e-3, eps=0.1, alpha=0.99),
    lambda p: SharedRMSpropEpsInsideSqrt(p, lr=2e-3, eps=0.1, weight_decay=0.1),
    lambda p: SharedRMSprop(p, lr=3e-4, eps=1e-2),
    lambda p: SharedAdam(p, lr=3e-4, eps=1e-3),
    lambda p: SharedAdam(p, lr=3e-4, eps=1e-3, betas=(0.5, 0.9), weight_decay=0.1),
    lambda p: SharedRMSpropDebiased(p, lr=3e-4, eps=1e-4, alpha=0.999),
]


@pytest.mark.parametrize("seed", seeds(quick=7, slow=30))
def test_a_hundred_updates_on_random_networks(seed):
    runs = {}
    for variant in ("compiled", "torch", "plain"):
        model, observations = random_problem(1000 + seed, recurrent := seed % 4 == 0)
        first = copy.deepcopy(model.state_dict())
        optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)](model.parameters())
        if variant == "plain":  # Hooks make the backend use torch's own graphs and step.
            optimizer.register_step_post_hook(lambda *_: None)
            model.register_forward_hook(lambda *_: None)
        backend = "compiled" if variant == "compiled" else "torch"
        agent = A3C(
            model,
            optimizer,
            3,
            0.9,
            gae_lambda=0.8,
            max_grad_norm=3,
            recurrent=recurrent,
            backend=backend,
        )
        random.seed(seed)
        events, obs, updates = np.random.default_rng(seed), next(observations), 0
        while updates < 100:
            agent.act(obs)
            obs, (done, reset) = next(observations), events.random(2) < 0.1
            agent.observe(obs, events.normal(), done, reset)
            updates += not agent.is_mid_rollout()
        moves = [(value - first[name]).flatten() for name, value in model.state_dict().items()]
        runs[variant] = torch.cat(moves), dict(agent.get_statistics())
        assert max(int(state["step"]) for state in optimizer.state.values()) == 100
    want, statistics = runs.pop("plain")
    for got, got_statistics in runs.values():
        assert (got - want).norm() < 1e-3 * want.norm()
        assert got_statistics == pytest.approx(statistics, rel=1e-3, abs=1e-5)
