"""Whatever a user does to an agent is honoured, on one backend or the other."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import heads, make_agent, mlp, play, weights

from asyncrl.agents import A3C
from asyncrl.nn import InputNormalization
from asyncrl.optimizers import SharedAdam, SharedRMSprop


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make_model", "reason"),
    [
        (hooked, "hook"),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.Dropout(), heads(4, 2)), "Dropout"),
    ],
)
def test_what_has_no_kernel_runs_on_torch(make_model, reason):
    agent = make_agent(make_model())
    before = weights(agent)
    play(agent, 5)
    assert agent.backend == "torch"
    assert reason in agent.prepare_for_workers()
    assert not torch.equal(weights(agent), before)
    with pytest.raises(ValueError, match=reason):
        make_agent(make_model(), backend="compiled")


def test_a_plain_model_is_compiled():
    assert make_agent().backend == "compiled"


def test_a_hook_added_later_is_called():
    agent, calls = make_agent(), []
    play(agent, 5)
    agent.model[0].register_forward_hook(lambda *_: calls.append(1))
    play(agent, 5)
    assert len(calls) == 6  # Five steps and the bootstrap.


def test_a_parameter_frozen_later_stays_put(backend):
    agent = make_agent(backend="auto" if backend == "compiled" else "torch")
    play(agent, 5)
    agent.model[0].weight.requires_grad_(False)
    weight, bias = agent.model[0].weight.clone(), agent.model[0].bias.clone()
    play(agent, 10)
    assert torch.equal(agent.model[0].weight, weight)
    assert not torch.equal(agent.model[0].bias, bias)


def test_a_gradient_hook_is_applied():
    agent = make_agent()
    agent.model[0].weight.register_hook(torch.zeros_like)
    before = agent.model[0].weight.clone()
    play(agent, 10)
    assert torch.equal(agent.model[0].weight, before)


def test_an_overridden_loss_is_used():
    class ValueOnly(A3C):
        def loss(self, log_probs, entropies, values, advantages, weights):
            return (values - 3).square().sum()

    model = mlp()
    agent = ValueOnly(model, SharedAdam(model.parameters(), lr=0.03), 5, 0.9)
    play(agent, 1000)
    assert model(torch.ones(1, 2))[1].item() == pytest.approx(3, abs=0.05)


def test_each_parameter_group_has_its_own_rate():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    agent = A3C(model, SharedRMSprop(groups), 5, 0.9)
    trunk, everything = model[0].weight.clone(), weights(agent)
    play(agent, 5)
    assert torch.equal(model[0].weight, trunk)
    assert not torch.equal(weights(agent), everything)


@pytest.mark.parametrize("training", [True, False])
def test_edits_to_the_model_take_effect(backend, training):
    model = nn.Sequential(InputNormalization(), heads(2, 2))
    agent, obs = make_agent(model, lr=0, backend=backend, t_max=1), np.ones(2, np.float32)
    agent.training = training
    play(agent, 3)
    with torch.no_grad():
        model[1].child_modules[0][0].weight.copy_(torch.tensor([[-50.0, -50], [50, 50]]))
    assert agent.act(obs) == 1
    agent.observe(obs, 0, True, False)
    model[0].scale.fill_(-1)
    assert agent.act(obs) == 0


def test_evaluation_in_mid_rollout_leaves_the_update_unchanged(backend):
    agents = [make_agent(backend=backend, act_deterministically=True)]
    agents.append(copy.deepcopy(agents[0]))
    for interrupted, agent in enumerate(agents):
        random.seed(0)
        play(agent, 3)
        with agent.eval_mode():
            play(agent, 9 * interrupted, obs=np.zeros(2, np.float32))
        play(agent, 2)
    assert torch.equal(weights(agents[0]), weights(agents[1]))


def test_a_pickled_agent_learns_apart_from_its_original(backend):
    agent = make_agent(backend=backend)
    play(agent, 7)
    twin, before = pickle.loads(pickle.dumps(agent)), weights(agent)
    play(twin, 5)
    assert torch.equal(weights(agent), before)
    assert not torch.equal(weights(twin), before)


@pytest.mark.parametrize(
    "obs",
    [np.ones(2), [1, 1], torch.ones(2), np.ones(4, np.float32)[::2], np.broadcast_to(1.0, 2)],
    ids=["float64", "list", "tensor", "strided", "read-only"],
)
def test_the_kernels_take_whatever_phi_returns(obs):
    agent = make_agent(backend="compiled")
    want = agent.model(torch.ones(1, 2))[1].item()
    play(agent, 1, obs)
    agent.act(obs)
    assert agent._networks.main.values() == pytest.approx([want, want], abs=1e-6)


def test_an_observation_of_the_wrong_size_never_reaches_the_kernels():
    with pytest.raises(ValueError, match=r"cannot take an input of shape \(3,"):
        make_agent(backend="compiled").act(np.ones(3))


def test_an_overridden_loss_may_use_the_parameters():
    class Shrinking(A3C):
        def loss(self, *terms):
            return self.model[0].weight.square().sum()

    model = mlp()
    play(Shrinking(model, SharedAdam(model.parameters(), lr=0.03), 1, 0.9), 200)
    assert model[0].weight.abs().max() < 0.01


def test_another_models_optimizer_is_refused():
    with pytest.raises(ValueError, match="another model's"):
        A3C(mlp(), SharedAdam(mlp().parameters()), 5, 0.9)


def test_batching_a_rollout_on_torch_changes_no_update():
    def train(hook):
        torch.manual_seed(0), random.seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(2, 4, 2, padding=1, dilation=2, groups=2), nn.ELU(inplace=True)),
            *(nn.Conv2d(4, 4, 3, padding="same"), nn.MaxPool2d(2), nn.Linear(3, 3), nn.Flatten()),
            *(nn.Linear(36, 5, bias=False), nn.ReLU(inplace=True), nn.LayerNorm(5), heads(5, 2)),
        )
        model[0].bias.requires_grad_(False)
        if hook:
            model.register_forward_hook(hook)
        agent = A3C(model, torch.optim.SGD(model.parameters(), lr=0.01), 5, 0.9)
        for obs in torch.randn(20, 2, 6, 6):
            play(agent, 1, obs.numpy())
        return weights(agent)

    torch.testing.assert_close(train(None), train(lambda *_: None))
