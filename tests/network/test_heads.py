"""Every policy head on the kernels, against its torch distribution, for steps and batches."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import weights

from asyncrl import policies
from asyncrl.errors import MisfitError
from asyncrl.losses.actor_critic import ActorCriticLoss, LossWeights, actor_critic_loss
from asyncrl.memory.flat import Moves
from asyncrl.network.actions import restrict
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.network import Setup
from asyncrl.network.torch_network import TorchNetwork
from asyncrl.network.verify import verified_plan
from asyncrl.nn import Branched
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.utils.batch import batch_states, identity

HYBRID = spaces.Tuple(
    [
        spaces.Box(-1, 3, (2,)),
        spaces.Discrete(2),
        spaces.MultiBinary(2),
        spaces.MultiDiscrete([3, 2]),
    ]
)
DIAGONAL = policies.GaussianHeadWithDiagonalCovariance
# The head, its width, and how many actions each of its choices has.
HEADS = {
    "softmax": (policies.SoftmaxCategoricalHead(), 4, 4),
    "multi": (policies.MultiCategoricalHead([3, 1, 18]), 22, [3, 1, 18]),
    "bernoulli": (policies.BernoulliHead(), 3, None),
    "bounded": (policies.BoundedGaussianHead([-1, -np.inf], [3, np.inf], 0.1), 4, None),
    "softplus": (DIAGONAL(), 4, None),
    "exp": (DIAGONAL(lambda x: torch.exp(2 * x)), 4, None),
    "fixed": (policies.GaussianHeadWithFixedCovariance(torch.tensor([0.5, 2])), 2, None),
    "hybrid": (policies.HybridHead(HYBRID), 13, [2, 3, 2]),
    "on torch": (DIAGONAL(lambda x: torch.exp(x.clamp(max=0.1))), 4, None),
}
WEIGHTS = LossWeights(0.7, 0.3, 0.4)


class Impure(nn.Identity):
    """Torch keeps the graph of each step of a model that has this."""


def build(name, backend, first=nn.Identity):
    torch.manual_seed(0)
    head, width, _ = copy.deepcopy(HEADS[name])
    ends = Branched(nn.Sequential(nn.Linear(5, width), head), nn.Linear(5, 1))
    model = nn.Sequential(first(), nn.Linear(3, 5), nn.Tanh(), ends)
    optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=1, eps=100)
    setup = Setup(model, optimizer, identity, batch_states, False, rows=4001)
    plan = [verified_plan(model, np.ones(3))] if backend is CompiledNetwork else []
    return setup, backend and backend(setup, Moves.TO_SHARED, *plan)


def random_masks(rng, rows, counts):
    if counts is None:
        return None
    limits = np.array(counts)[..., None]
    draws = rng.random((rows, *limits.shape[:-1], np.max(counts))) * (
        np.arange(np.max(counts)) < limits
    )
    return draws >= 0.6 * draws.max(-1, keepdims=True)


def own_formula(log_probs, entropies, values, advantages, weights, errors):
    return (log_probs * advantages).tanh().sum() + (entropies * (values + errors)).sum()


@pytest.mark.parametrize("formula", [None, own_formula])
@pytest.mark.parametrize(
    "backend", [(CompiledNetwork,), (TorchNetwork,), (TorchNetwork, Impure)], ids=str
)
@pytest.mark.parametrize("name", HEADS)
def test_an_update_from_batches_of_steps_equals_autograd(name, backend, formula):
    (setup, network), (reference, _) = build(name, *backend), build(name, None)
    rng, actions, buffer = np.random.default_rng(0), [], np.empty((7, 3), np.float32)
    states, legal = rng.normal(0, 2, (13, 3)), random_masks(rng, 13, HEADS[name][2])
    if legal is not None:
        legal[3:10] = np.arange(legal.shape[-1]) < np.array(HEADS[name][2])[..., None]
    network.begin()
    for start, stop in [(0, 3), (3, 10), (10, 11), (11, 13)]:
        buffer[: stop - start] = states[start:stop]
        mask = None if legal is None or start == 3 else legal[start:stop]
        network.step_batch(network.prepare(buffer[: stop - start]), mask)
        actions.append(network.sample_batch())
    actions, steps = np.concatenate(actions)[:11], np.array([0, 1, 2, 4, 5, 8, 10])
    advantages, errors = rng.normal(size=(2, len(steps))).astype(np.float32)
    found = network.log_probs(actions), network.values()
    update = network.update(
        ActorCriticLoss(actions, advantages, WEIGHTS, errors, steps, formula), None
    )

    policy, values = reference.model(torch.tensor(states[:11], dtype=torch.float32))
    policy = restrict(policy, None if legal is None else legal[:11])
    log_probs = policy.log_prob(torch.tensor(actions))
    known = log_probs[steps], policy.entropy()[steps], values[steps, 0], torch.tensor(advantages)
    (loss := (formula or actor_critic_loss)(*known, WEIGHTS, torch.tensor(errors))).backward()
    reference.optimizer.step()
    assert log_probs.min() > -100  # No action was illegal.
    np.testing.assert_allclose(found[0], log_probs.detach(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(found[1][:11], values.detach()[:, 0], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(weights(setup), weights(reference), rtol=1e-4, atol=1e-5)
    wanted = {"loss": loss / 7, "entropy": known[1].mean(), "mean_value": known[2].mean()}
    for key, value in wanted.items():
        assert update.statistics[key] == pytest.approx(value.item(), 1e-4, 1e-5)
    if backend == (CompiledNetwork,):
        assert network._tables.is_actor_critic == (name != "on torch")


@pytest.mark.parametrize("name", HEADS)
def test_draws_follow_the_policy_and_agree_between_backends(name):
    (setup, compiled), (_, on_torch) = build(name, CompiledNetwork), build(name, TorchNetwork)
    states, found = np.tile(np.float32([2, -1, 3]), (4000, 1)), []
    mask = random_masks(np.random.default_rng(1), 1, HEADS[name][2])
    legal = None if mask is None else mask.repeat(len(states), 0)
    for network in (compiled, on_torch):
        np.random.seed(0)
        network.begin()
        network.step_batch(network.prepare(states), legal, for_update=False)
        found.append([network.sample_batch(), network.sample_batch(deterministic=True)])
        network.step(states[0], None if mask is None else mask[0])
        found[-1].append(np.array(network.sample(deterministic=True)))
    for own, other in zip(*found, strict=True):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        assert np.isclose(own, other, 1e-4, 1e-5).mean() > 0.999

    policy = restrict(setup.model(torch.from_numpy(states))[0], legal)
    (draws, modes, _), wanted = found[0], policy.sample().float().numpy()
    np.testing.assert_allclose(modes, policy.mode.detach(), rtol=1e-4, atol=1e-5)
    assert (abs(draws.mean(0) - wanted.mean(0)) <= 0.1 * wanted.std(0)).all()
    np.testing.assert_allclose(draws.std(0), wanted.std(0), rtol=0.1)


@pytest.mark.parametrize("backend", [CompiledNetwork, TorchNetwork])
@pytest.mark.parametrize("name", HEADS)
def test_a_nan_gives_a_finite_and_legal_action(name, backend):
    _, network = build(name, backend)
    legal = random_masks(np.random.default_rng(0), 8, HEADS[name][2])
    network.begin()
    network.step_batch(network.prepare(np.full((8, 3), np.nan, np.float32)), legal)
    for deterministic in (False, True):
        actions = network.sample_batch(deterministic)
        assert np.isfinite(actions).all()
        if legal is not None:
            choices = actions[:, [2, 5, 6]].astype(int) if name == "hybrid" else actions
            assert np.take_along_axis(legal, choices[..., None], -1).all()


@pytest.mark.parametrize("name", ["multi", "bounded", "on torch"])
def test_a_mask_that_does_not_fit_is_refused(name):
    _, network = build(name, CompiledNetwork)
    network.begin()
    with pytest.raises(MisfitError, match="action mask"):
        network.step(np.zeros(3, np.float32), np.ones(4, bool)) or network.sample()


def test_a_fixed_deviation_may_be_set_anew():
    setup, network = build("fixed", CompiledNetwork)
    for scale in (0.1, 3.0):
        setup.model[-1].child_modules[0][1].scale = scale
        network.begin()
        network.step_batch(np.zeros((2000, 3), np.float32))
        np.testing.assert_allclose(network.sample_batch().std(0), scale, rtol=0.1)
