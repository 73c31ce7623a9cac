"""The kernels against torch's own forward pass, autograd and optimizers."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import heads

from asyncrl.agents import A3C
from asyncrl.losses.loss import Loss
from asyncrl.memory.flat import Moves
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.network import Setup
from asyncrl.nn import Branched, InputNormalization
from asyncrl.optimizers import SharedAdam, SharedRMSprop, SharedRMSpropEpsInsideSqrt
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.utils.batch import batch_states, identity
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


def random_body(rng, shape):
    """Random layers for observations of `shape`, and the width that they end with."""
    layers, probe = [], torch.zeros(1, *shape)

    def add(layer):
        nonlocal probe
        probe = layer(probe)
        layers.extend([layer, rng.choice([nn.ReLU, nn.ReLU, nn.Tanh, nn.Identity])()])

    for _ in range(rng.randint(0, 3) if len(shape) == 3 else 0):
        padding = rng.randint(0, 3), rng.randint(0, 3)
        room = [size + 2 * pad for size, pad in zip(probe.shape[2:], padding, strict=True)]
        window = [rng.randint(1, min(size, 5)) for size in room]
        stride, bias = (rng.randint(1, 3), rng.randint(1, 3)), rng.random() < 0.8
        add(nn.Conv2d(probe.shape[1], rng.randint(1, 35), window, stride, padding, bias=bias))
    layers.append(nn.Flatten())
    probe = probe.flatten(1)
    for _ in range(rng.randint(0, 2)):
        add(nn.Linear(probe.shape[1], rng.randint(1, 70), bias=rng.random() < 0.8))
    return layers, probe.shape[1]


def random_problem(seed):
    """A model, and a stream of observations in which nothing, a little or all may change."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    torch.manual_seed(seed)
    image = rng.randint(1, 5), rng.randint(1, 24), rng.randint(1, 40)
    shape = rng.choice([image, image, image, (rng.randint(1, 40),), image[1:]])
    as_bytes, n_actions = rng.random() < 0.5, rng.randint(1, 20)
    mean = noise.uniform(0, 255, shape[rng.randrange(len(shape)) :])
    first = [InputNormalization(mean, 0.01, limit=1.2)] if as_bytes else []
    body, width = random_body(rng, shape)
    if rng.random() < 0.7:
        model = nn.Sequential(*first, *body, heads(width, n_actions))
    else:
        other_body, other_width = random_body(rng, shape)
        policy = nn.Sequential(*body, nn.Linear(width, n_actions), SoftmaxCategoricalHead())
        value = nn.Sequential(*other_body, nn.Linear(other_width, 1))
        model = nn.Sequential(*first, Branched(policy, value))

    def observations():
        obs = noise.random(shape)
        while True:
            moving = noise.random(shape) < rng.choice([0, 0.002, 0.02, 0.2, 1])
            obs = np.where(moving, noise.random(shape) * (noise.random(shape) < 0.7), obs)
            yield (obs * 255).astype(np.uint8) if as_bytes else obs.astype(np.float32)

    return model, observations()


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


def check_outputs_and_gradients(model, frames, batched):
    exact = copy.deepcopy(model).double()
    for module in exact.modules():
        if isinstance(module, SoftmaxCategoricalHead):
            module.forward = lambda logits: logits
    expected = exact(torch.tensor(np.array(frames)).double())
    upstream = [torch.randn_like(output) for output in expected]
    torch.autograd.backward(expected, upstream)

    # With a rate of 0, Adam's first mean is half the gradient, and the weights stay.
    optimizer = SharedAdam(model.parameters(), lr=0, betas=(0.5, 0.5))
    setup = Setup(model, optimizer, identity, batch_states, False, len(frames), in_place=batched)
    network = CompiledNetwork(setup, Moves.TO_SHARED)
    if batched:
        network.forward(np.array(frames[::-1]))  # Nothing of an earlier batch may linger.
        network.forward(np.array(frames))
    else:
        network.unroll(frames)
    for got, want in zip(network.outputs().arrays, expected, strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=1e-4, atol=2e-5)

    update = network.update(GivenGradients(upstream), None)
    norm = torch.cat([p.grad.flatten() for p in exact.parameters()]).norm().item()
    assert update.problem is None
    assert update.statistics["gradient_norm"] == pytest.approx(norm, rel=1e-4)
    for got, want in zip(model.parameters(), exact.parameters(), strict=True):
        gradient, tolerance = 2 * optimizer.state[got]["exp_avg"].double(), 1e-5 * norm
        torch.testing.assert_close(gradient, want.grad, rtol=1e-4, atol=tolerance)


step_by_step_and_batched = pytest.mark.parametrize("batched", [False, True], ids=["steps", "batch"])


@step_by_step_and_batched
@pytest.mark.parametrize("seed", range(120))
def test_outputs_and_gradients_on_random_networks(seed, batched):
    model, observations = random_problem(seed)
    check_outputs_and_gradients(
        model, [next(observations) for _ in range([1, 5, 21, 40][seed % 4])], batched
    )


@step_by_step_and_batched
@pytest.mark.parametrize("game", ["Breakout", "BeamRider", "noise"])
def test_outputs_and_gradients_on_atari_screens(game, batched):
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
    check_outputs_and_gradients(model, frames, batched)


OPTIMIZERS = [
    lambda p: SharedRMSpropEpsInsideSqrt(p, lr=2e-3, eps=0.1, alpha=0.99),
    lambda p: SharedRMSpropEpsInsideSqrt(p, lr=2e-3, eps=0.1, weight_decay=0.1),
    lambda p: SharedRMSprop(p, lr=3e-4, eps=1e-2),
    lambda p: SharedAdam(p, lr=3e-4, eps=1e-3),
    lambda p: SharedAdam(p, lr=3e-4, eps=1e-3, betas=(0.5, 0.9), weight_decay=0.1),
]


@pytest.mark.parametrize("seed", range(15))
def test_a_hundred_updates_on_random_networks(seed):
    runs = {}
    for variant in ("compiled", "torch", "plain"):
        model, observations = random_problem(1000 + seed)
        first = copy.deepcopy(model.state_dict())
        optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)](model.parameters())
        if variant == "plain":  # Hooks make the backend use torch's own graphs and step.
            optimizer.register_step_post_hook(lambda *_: None)
            model.register_forward_hook(lambda *_: None)
        backend = "compiled" if variant == "compiled" else "torch"
        agent = A3C(model, optimizer, 3, 0.9, gae_lambda=0.8, max_grad_norm=3, backend=backend)
        random.seed(seed)
        events, obs, updates = np.random.default_rng(seed), next(observations), 0
        while updates < 100:
            agent.act(obs)
            obs, (done, reset) = next(observations), events.random(2) < 0.1
            agent.observe(obs, events.normal(), done, reset)
            updates += not agent.is_mid_rollout()
        moves = [(value - first[name]).flatten() for name, value in model.state_dict().items()]
        runs[variant] = torch.cat(moves), dict(agent.get_statistics())
        assert {int(state["step"]) for state in optimizer.state.values()} == {100}
    want, statistics = runs.pop("plain")
    for got, got_statistics in runs.values():
        assert (got - want).norm() < 1e-3 * want.norm()
        assert got_statistics == pytest.approx(statistics, rel=1e-3, abs=1e-5)
