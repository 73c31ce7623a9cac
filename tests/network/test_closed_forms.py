"""The closed-form gradients of ACER's and the Q-learners' losses, against autograd."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from toys import weights

from asyncrl import policies
from asyncrl.losses.acer import AcerLoss, AcerSettings
from asyncrl.losses.loss import Loss
from asyncrl.losses.outputs import PLAIN, SOFTMAX, Outputs, Tables
from asyncrl.losses.td import Batch, Margin, TdLoss
from asyncrl.masks import NEVER
from asyncrl.memory.flat import Moves
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.network import Setup
from asyncrl.network.torch_network import TorchNetwork
from asyncrl.network.verify import verified_plan
from asyncrl.optimizers import SharedRMSprop
from asyncrl.q_functions import DiscreteActionValue
from asyncrl.utils.batch import batch_states, identity

STEPS, ACTIONS, PADDED = 6, 4, 16


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def random_mask(rng, rows):
    """Action 0 is always legal."""
    legal = (rng.random((rows, ACTIONS)) < 0.6) | (np.arange(ACTIONS) == 0)
    return legal if rng.random() < 0.5 else None


def masked_logits(rng, legal):
    logits = floats(rng, STEPS + 1, ACTIONS)
    return logits if legal is None else np.where(legal, logits, np.float32(NEVER))


def legal_actions(rng, legal):
    choices = np.ones((STEPS, ACTIONS)) if legal is None else legal[:STEPS]
    return np.array([rng.choice(np.flatnonzero(row)) for row in choices])


def acer(rng):
    def head(logits, q):
        policy = policies.SoftmaxCategoricalHead()(logits)
        return policy, DiscreteActionValue(q), (policy.probs * q).sum(1)

    legal, delta = random_mask(rng, STEPS + 1), float(rng.choice([0.05, math.inf]))
    truncation, (opc, terminated, on_policy) = rng.choice([0.8, math.inf]), rng.random(3) < 0.5
    settings = AcerSettings(0.9, 0.3, 0.7, 0.4, float(truncation), delta, bool(opc))
    own, mu, average = (masked_logits(rng, legal) for _ in range(3))
    outputs = Outputs(lambda: head(*[torch.from_numpy(average)] * 2), [average])
    steps = legal_actions(rng, legal), floats(rng, STEPS).tolist(), None if on_policy else mu[:-1]
    more = bool(terminated), legal is not None, outputs if delta < math.inf else None, settings
    return AcerLoss(*steps, *more), (SOFTMAX, PLAIN), [own, floats(rng, STEPS + 1, ACTIONS)], head


def temporal_difference(rng):
    def outputs():
        q = floats(rng, STEPS, ACTIONS)
        return Outputs(lambda: DiscreteActionValue(torch.from_numpy(q)), [q])

    def batch():
        if rng.random() < 0.3:
            return Batch.of_targets(actions, floats(rng, STEPS).tolist())
        known = floats(rng, STEPS), *rng.random((2, STEPS), np.float32)
        return Batch(actions, *known, (outputs(), outputs()), random_mask(rng, STEPS))

    actions = legal_actions(rng, None)
    margin = Margin(0.8, rng.random(STEPS, np.float32)) if rng.random() < 0.5 else None
    loss = TdLoss([batch() for _ in range(rng.integers(1, 3))], bool(rng.integers(2)), margin)
    return loss, (PLAIN,), [floats(rng, STEPS, ACTIONS)], DiscreteActionValue


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("make", [acer, temporal_difference])
def test_the_closed_form_equals_autograd(make, seed):
    loss, heads, arrays, head = make(np.random.default_rng(seed))
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    total, wanted = loss(head(*leaves))
    total.backward()

    values = [np.pad(x, [(0, 0), (0, PADDED - x.shape[1])]) for x in arrays]
    grads = [np.full_like(x, np.nan) for x in values]
    widths = [x.shape[1] for x in arrays]
    found = loss.gradient(Tables(heads, widths, None, values, grads))

    for got, leaf, width in zip(grads, leaves, widths, strict=True):
        np.testing.assert_allclose(got[:STEPS, :width], leaf.grad[:STEPS], rtol=1e-4, atol=1e-5)
        assert not got[:STEPS, width:].any()
        assert not leaf.grad[STEPS:].any()
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


class SumOfSquares(Loss):
    rows = 3

    def __call__(self, output):
        loss = output.q_values[: self.rows].square().sum()
        return loss, {"loss": loss.item()}


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("backend", [CompiledNetwork, TorchNetwork, DeviceNetwork])
def test_a_loss_with_no_closed_form_runs_on_every_backend(backend, parts):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))
        optimizer = SharedRMSprop(model.parameters(), lr=1, eps=10)
        return Setup(model, optimizer, identity, batch_states, False, rows=4)

    setup, reference, sequences = build(), build(), torch.randn(parts, 4, 2)
    plan = [verified_plan(setup.model, np.ones(2))] if backend is CompiledNetwork else []
    network = backend(setup, Moves.TO_SHARED, *plan)
    for i, sequence in enumerate(sequences):
        network.begin()
        network.unroll(list(sequence.numpy()))
        update = network.update(SumOfSquares(), max_grad_norm=0.5, accumulate=i + 1 < parts)
    network.publish(everything=True)

    (loss := reference.model(sequences[:, :3]).square().sum()).backward()
    norm = nn.utils.clip_grad_norm_(reference.model.parameters(), 0.5).item()
    reference.optimizer.step()
    torch.testing.assert_close(weights(setup), weights(reference))
    assert update.statistics == pytest.approx({"loss": loss.item() / parts, "gradient_norm": norm})
