"""The Q-learning agents' updates, against the paper's algorithms run one step at a time."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance
from torch import nn
from toys import Cue, Journal, make_q, play, train, weights

from asyncrl.agents import NStepQ, OneStepQ, OneStepSarsa

KINDS = [OneStepQ, OneStepSarsa, NStepQ]


@torch.no_grad()
def target_of(kind, t, end, steps, target_model, next_action):
    """For step t of a rollout whose last step is `end`."""
    last = end if kind is NStepQ else t
    total = sum(0.9 ** (s - t) * steps[s]["reward"] for s in range(t, last + 1))
    q = target_model(steps[last]["next"]) * (not steps[last]["done"])
    return total + 0.9 ** (last + 1 - t) * (q[next_action] if kind is OneStepSarsa else q.max())


@pytest.mark.parametrize("kind", KINDS)
def test_sixty_steps_of_updates(kind, backend):
    agent = make_q(
        kind, backend=backend, t_max=4, target_update_interval=7, final_exploration_steps=30
    )
    model = copy.deepcopy(agent.model)
    target_model, before = copy.deepcopy(model), weights(agent)
    optimizer = type(agent.optimizer)(model.parameters(), lr=0.01)
    steps, obs = [], torch.randn(2)
    for t in range(61):
        step = {"obs": obs, "action": agent.act(obs.numpy()), "next": torch.randn(2)}
        steps.append(step | {"reward": math.sin(t), "done": t % 11 == 10})
        obs = step["next"]
        if t < 60:
            agent.observe(obs.numpy(), math.sin(t), t % 11 == 10, False)

    start = 0
    for end in range(60):
        if end - start == 3 or steps[end]["done"]:
            optimizer.zero_grad()
            for t in range(start, end + 1):
                target = target_of(kind, t, end, steps, target_model, steps[t + 1]["action"])
                (0.5 * (target - model(steps[t]["obs"])[steps[t]["action"]]) ** 2).backward()
            optimizer.step()
            if any((t + 1) % 7 == 0 for t in range(start, end + 1)):
                target_model.load_state_dict(model.state_dict())
            start = end + 1
    want = torch.cat([p.detach().flatten() for p in model.parameters()])
    assert (weights(agent) - want).norm() < 1e-3 * (want - before).norm()
    torch.testing.assert_close(
        agent.target_model.state_dict(), target_model.state_dict(), atol=1e-4, rtol=0
    )


def test_final_epsilons_have_the_papers_odds():
    agent, counts = make_q(), Counter()
    for seed in range(3000):
        agent.enter_worker(0, seed)
        counts[agent.final_epsilon] += 1 / 3000
    assert counts == pytest.approx({0.1: 0.4, 0.01: 0.3, 0.5: 0.3}, abs=0.03)


def test_each_worker_has_its_own_epsilon_which_follows_the_global_step_across_a_resume(tmp_path):
    journal = Journal(tmp_path / "journal")

    def note(env, agent, step):
        journal.add(step, agent.epsilon, agent.process_idx, agent.final_epsilon)

    for steps in (500, 1000):
        options = {"processes": 6, "synchronous": True, "global_step_hooks": [note]}
        agent = make_q(final_exploration_steps=800)
        train(tmp_path / "run", agent=agent, steps=steps, resume=True, **options)
    rows = [list(map(float, row)) for row in journal.read()]
    assert sorted(step for step, *_ in rows) == list(range(1, 1001))
    assert len({final for *_, final in rows}) > 1
    assert len({(worker, final) for *_, worker, final in rows}) == 6
    for step, epsilon, _, final in rows:
        assert epsilon == pytest.approx(np.interp(step, [0, 800], [1, final]))


def test_the_target_is_shared_and_saved(tmp_path, backend):
    agent = make_q(backend=backend, target_update_interval=150)
    first = agent.target_model[0].weight.clone()
    train(tmp_path, agent=agent, make_env=lambda *_: Cue())
    assert not torch.equal(agent.target_model[0].weight, first)
    assert not torch.equal(agent.target_model[0].weight, agent.model[0].weight)
    other = make_q()
    other.load(tmp_path)
    torch.testing.assert_close(other.target_model.state_dict(), agent.target_model.state_dict())


@pytest.mark.parametrize(("epsilon", "kinds_of_action"), [(0, 1), (0.5, 2)])
def test_evaluation_has_its_own_epsilon(backend, epsilon, kinds_of_action):
    agent = make_q(backend=backend, eval_epsilon=epsilon)
    with agent.eval_mode():
        actions = Counter(agent.act(np.ones(2)) for _ in range(200))
    assert len(actions) == kinds_of_action
    assert actions.most_common(1)[0][0] == agent.model(torch.ones(2)).argmax()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spoilt", ["reward", "observation"])
def test_a_nan_never_reaches_the_weights(kind, backend, spoilt, caplog):
    agent = make_q(kind, backend=backend)
    before = weights(agent)
    play(agent, 5, **({"reward": math.inf} if spoilt == "reward" else {"obs": np.full(2, np.nan)}))
    assert torch.equal(weights(agent), before)
    assert f"non-finite {spoilt}" in caplog.text


def test_odds_that_do_not_add_up_are_refused():
    with pytest.raises(ValueError, match=r"final_epsilon_probs is \[0.5\]"):
        make_q(final_epsilons=[0.1], final_epsilon_probs=[0.5])


def test_a_model_with_dropout_learns_on_torch():
    agent = make_q(model=nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 2)), gamma=0)
    play(agent, 1500)
    assert agent.backend == "torch"
    assert agent.model.eval()(torch.ones(2)).tolist() == pytest.approx([1, 1], abs=0.2)


def test_named_tuples_reach_phi_as_they_are():
    agent, obs = make_q(phi=lambda graph: graph.nodes), GraphInstance(np.ones(2), None, None)
    before = weights(agent)
    play(agent, 5, obs)
    assert not torch.equal(weights(agent), before)
