"""A3C's update against the paper's formulas, written out the slow way."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
from torch import nn
from toys import heads, make_agent, mlp, play, weights

from asyncrl.agents import A3C
from asyncrl.losses.actor_critic import generalized_advantages
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt


def n_step_return(rewards, bootstrap, gamma):
    return sum(gamma**i * r for i, r in enumerate(rewards)) + gamma ** len(rewards) * bootstrap


@pytest.mark.parametrize("steps", [1, 5, 20])
@pytest.mark.parametrize("mix", [0.0, 0.7, 1.0])
def test_gae_is_the_weighted_mean_of_n_step_advantages(steps, mix):
    rewards, values = np.random.randn(steps).tolist(), np.random.randn(steps + 1).tolist()
    for t, got in enumerate(generalized_advantages(rewards, values, 0.9, mix)):
        returns = [n_step_return(rewards[t:n], values[n], 0.9) for n in range(t + 1, steps + 1)]
        shares = [(1 - mix) * mix**k for k in range(len(returns) - 1)] + [mix ** (len(returns) - 1)]
        assert got == pytest.approx(np.dot(shares, returns) - values[t])


@pytest.mark.parametrize(("steps", "end"), [(5, None), (3, "done"), (3, "reset"), (5, "both")])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pi_loss_coef": 0.3, "v_loss_coef": 2.0, "beta": 0.5},
        {"keep_loss_scale_same": True},
        {"normalize_grad_by_t_max": True},
        {"max_grad_norm": 0.1},
    ],
    ids=str,
)
def test_one_update_follows_algorithm_s3(backend, steps, end, options):
    model = mlp(3, 4)
    exact = copy.deepcopy(model).double()
    optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=0.1, eps=0.1, alpha=0.9)
    agent = A3C(model, optimizer, 5, 0.9, backend=backend, **options)
    states, rewards, actions = torch.randn(steps + 1, 3), torch.randn(steps).tolist(), []
    done, reset = end in ("done", "both"), end in ("reset", "both")
    for t in range(steps):
        actions.append(agent.act(states[t].numpy()))
        last = t == steps - 1
        agent.observe(states[t + 1].numpy(), rewards[t], last and done, last and reset)

    loss, bootstrap = 0, 0 if done else exact(states[-1:].double())[1].item()
    for t in range(steps):
        policy, value = exact(states[t : t + 1].double())
        p, error = policy.probs[0], n_step_return(rewards[t:], bootstrap, 0.9) - value[0, 0]
        objective = p[actions[t]].log() * error.item() - options.get("beta", 0.01) * p @ p.log()
        loss += options.get("v_loss_coef", 0.5) * error**2 / 2
        loss -= options.get("pi_loss_coef", 1) * objective
    loss *= 5 / steps if "keep_loss_scale_same" in options else 1
    loss /= steps if "normalize_grad_by_t_max" in options else 1
    grads = torch.autograd.grad(loss, list(exact.parameters()))
    norm = math.sqrt(sum(g.square().sum() for g in grads))
    for got, before, grad in zip(model.parameters(), exact.parameters(), grads, strict=True):
        grad = grad * min(1, options.get("max_grad_norm", math.inf) / norm)
        want = before - 0.1 * grad / (0.1 * grad**2 + 0.1).sqrt()
        torch.testing.assert_close(got, want.float(), atol=1e-5, rtol=1e-4)


def test_actions_are_sampled_from_the_policy(backend):
    agent = make_agent(nn.Sequential(heads(2, 3)), backend=backend)
    obs = np.array([2, -1], np.float32)
    want = agent.model(torch.tensor(obs)[None])[0].probs[0].detach()
    with agent.eval_mode():
        counts = np.bincount([agent.act(obs) for _ in range(4000)], minlength=3)
        agent.act_deterministically = True
        assert {agent.act(obs) for _ in range(20)} == {want.argmax().item()}
    np.testing.assert_allclose(counts / 4000, want, atol=0.03)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["reward", "observation", "learning rate"])
def test_a_non_finite_value_drops_one_update(backend, bad, source, caplog):
    agent = make_agent(backend=backend)
    play(agent, 7)
    before, state = weights(agent), copy.deepcopy(agent.optimizer.state_dict()["state"])
    obs = np.array([1, bad if source == "observation" else 1], np.float32)
    play(agent, 1, obs, reward=bad if source == "reward" else 1)
    agent.optimizer.param_groups[0]["lr"] = bad if source == "learning rate" else 0.01
    with caplog.at_level(logging.WARNING):
        play(agent, 2)
    assert f"non-finite {source}" in caplog.text
    assert torch.equal(weights(agent), before)
    torch.testing.assert_close(agent.optimizer.state_dict()["state"], state, atol=0, rtol=0)
    agent.optimizer.param_groups[0]["lr"] = 0.01
    play(agent, 5)
    assert weights(agent).isfinite().all()
    assert not torch.equal(weights(agent), before)


def test_a_nan_observation_does_not_spoil_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Flatten(), heads(2, 2))
    agent = make_agent(model)
    play(agent, 5, np.array([[1, np.nan]], np.float32))
    play(agent, 5, np.array([[1, 3]], np.float32))
    assert model[0].running_mean.item() == pytest.approx(2 * (1 - 0.9**6))


@pytest.mark.parametrize(
    "options",
    [{"t_max": 0}, {"gamma": 1.5}, {"beta": math.nan}, {"gae_lambda": -1}, {"backend": "gpu"}],
    ids=str,
)
def test_bad_arguments_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} is {value!r}; use"):
        make_agent(**options)
