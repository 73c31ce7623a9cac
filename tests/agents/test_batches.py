"""A3C on several envs at once."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Cue, Journal, make_agent, mlp, read_table, score_steps, train, weights

from asyncrl.agents import A3C
from asyncrl.episodes import Steps
from asyncrl.experiments import eval_performance
from asyncrl.nn import RecurrentSequential, RunningNormalization
from asyncrl.optimizers import SharedRMSprop

ENVS, T_MAX, GAMMA, LAMBDA, BETA = 4, 6, 0.9, 0.8, 0.1


class Weighted(A3C):
    """Its terms tell the order of the steps that they are given."""

    def loss(self, log_probs, *rest):
        order = torch.arange(len(log_probs))
        return super().loss(log_probs, *rest) + rest[-1].policy * (order * log_probs).sum()

    def extra_loss(self, rollout):
        return self.model(rollout.observations[:1])[1].sum() * rollout.rewards[-1]


def stretch_loss(model, steps, is_own):
    """Of (observation, mask, action, reward, next observation, done) rows, by the forward sum."""
    seen, legal, actions, rewards, after, done = (torch.tensor(np.array(x)) for x in zip(*steps))  # noqa: B905
    policy, values = model(seen)
    policy = torch.distributions.Categorical(logits=policy.logits.masked_fill(~legal, -1e9))
    later = torch.where(done, 0, model(after.nan_to_num())[1][:, 0])
    errors = (rewards + GAMMA * later - values[:, 0]).detach()
    total = values[0, 0] * rewards[-1] * is_own
    for t, log_prob in enumerate(policy.log_prob(actions)):
        advantage = sum((GAMMA * LAMBDA) ** k * error for k, error in enumerate(errors[t:]))
        total = total + (t * is_own - advantage) * log_prob - BETA * policy.entropy()[t]
        total = total + 0.25 * (advantage + values[t, 0].detach() - values[t, 0]) ** 2
    return total


@pytest.mark.parametrize("kind", [A3C, Weighted])
@pytest.mark.parametrize("seed", range(3))
def test_an_update_is_the_mean_of_each_envs_own(backend, kind, seed):
    rng, reference = np.random.default_rng(seed), copy.deepcopy(model := mlp(n_actions=3))
    own, optimizer = (SharedRMSprop(x.parameters(), lr=1, eps=10) for x in (model, reference))
    agent = kind(model, own, T_MAX, GAMMA, BETA, gae_lambda=LAMBDA, backend=backend)
    agent.env_count, envs, loss = ENVS, np.arange(ENVS), 0
    observations, stretches = rng.normal(size=(ENVS, 2)).astype("f"), [[] for _ in envs]
    for t in range(T_MAX):
        legal = np.arange(3) != rng.integers(4, size=(len(envs), 1))
        actions = agent.batch_act(seen := observations[envs], legal)
        after = rng.normal(size=(len(envs), 2)).astype("f")
        rewards, (done, cut) = rng.normal(size=len(envs)), rng.random((2, len(envs))) < 0.15
        after[done] = np.nan  # Nothing may read a terminal observation.
        for i, env in enumerate(envs):
            stretches[env].append((seen[i], legal[i], actions[i], rewards[i], after[i], done[i]))
            if done[i] or cut[i] or t == T_MAX - 1:
                loss = loss + stretch_loss(reference, stretches[env], kind is Weighted) / ENVS
                stretches[env] = []
        agent.batch_observe(Steps(envs, after, rewards, done, cut))
        observations[envs] = np.where((done | cut)[:, None], 0.5, after)
        envs = np.setdiff1d(np.arange(ENVS), envs[done | cut])  # They spend a step on the reset.
    loss.backward()
    optimizer.step()
    assert agent.updates_made == 1
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-6)


def test_it_learns_and_hooks_see_each_step_in_its_own_env(tmp_path):
    journal = Journal(tmp_path / "journal")
    agent = make_agent(torch.nn.Sequential(RunningNormalization(2), mlp()), batch_envs=True)

    def hook(env, agent, step):
        journal.add(step, env.t, int(agent.last_step.done), agent.env_index, agent.updates_made)

    options = {"envs_per_worker": 3, "eval_interval": 1000, "global_step_hooks": [hook]}
    train(tmp_path / "run", agent=agent, steps=3001, **options)
    steps, times, ends, envs, updates = np.array(journal.read(), int).T
    assert sorted(steps) == list(range(1, 3002))
    assert ((times == 10) == ends).all()  # Before the reset.
    assert set(envs) == {0, 1, 2}
    assert updates.max() <= 3001 // 15
    assert score_steps(tmp_path / "run") == [1000, 2000, 3000]
    assert len(read_table(tmp_path / "run/episodes.csv")) == ends.sum()
    assert agent.model[0].mean.tolist() == pytest.approx([0.5, 0.5], abs=0.1)
    assert eval_performance(Cue(), agent, None, 20)["mean"] > 9


def test_a_synchronous_run_repeats_itself_and_learns_from_a_short_last_round(tmp_path):
    first, results = make_agent(batch_envs=True), []
    for name, steps in [("a", 77), ("b", 77), ("c", 60)]:
        options = {"envs_per_worker": 3, "synchronous": True, "steps": steps}
        agent = train(tmp_path / name, agent=copy.deepcopy(first), **options)
        results.append((weights(agent), int(agent.optimizer.state_dict()["state"][0]["step"])))
    assert torch.equal(results[0][0], results[1][0])
    assert [updates for _, updates in results] == [3, 3, 2]


def test_what_cannot_be_batched_is_refused():
    class Shaped(A3C):
        def observe(self, obs, reward, *rest):
            super().observe(obs, 2 * reward, *rest)

    model = RecurrentSequential(torch.nn.LSTM(2, 2), mlp())
    with pytest.raises(ValueError, match="batch_envs is True, but the model is recurrent"):
        make_agent(model, recurrent=True, batch_envs=True)
    with pytest.raises(ValueError, match="but act or observe is replaced"):
        Shaped(model := mlp(), SharedRMSprop(model.parameters()), 5, 0.9, batch_envs=True)


def test_a_nan_in_one_env_drops_the_update_and_is_named(tmp_path):
    def make_env(index, test):
        return gym.wrappers.TransformReward(Cue(), lambda reward: np.nan if index else reward)

    options = {"processes": 1, "envs_per_worker": 2, "make_env": make_env}
    with pytest.raises(FloatingPointError, match="dropped for NaN or infinity in the reward"):
        train(tmp_path, agent=make_agent(batch_envs=True), **options)
