"""DQfD: its losses, its pre-training, and its replay."""

import copy
import logging
import os
import re
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import MODES, make_dqn, q_network, train_dqn
from puzzles import Chain, Nim
from toys import Cue, weights

from asyncrl import presets
from asyncrl.agents import Imitation
from asyncrl.experiments import eval_performance, record_demonstrations
from asyncrl.losses.td import margin_losses
from asyncrl.optimizers import SharedRMSprop
from asyncrl.q_functions import DiscreteActionValue
from asyncrl.replay_buffers import Demonstrations, PrioritizedReplayBuffer, ReplayBuffer


def shown(episodes=2):
    return record_demonstrations(Cue(), np.argmax, episodes)


def imitator(updates=10, **options):
    imitation = Imitation(pretrain_updates=updates)
    return make_dqn(**{"demonstrations": shown(), "imitation": imitation, **options})


def test_the_margin_loss_by_hand():
    values = DiscreteActionValue(torch.tensor([[1.0, 3, 2], [1, 3, 2.5], [1, 3, 2]]))
    losses = margin_losses(values, torch.tensor([1, 1, 0]), 0.8)
    assert losses.tolist() == pytest.approx([0, 2.5 + 0.8 - 3, 3 + 0.8 - 1])


@pytest.mark.parametrize("dueling", [False, True])
def test_an_update_follows_the_paper(backend, dueling):
    """Each step is told by its number, so the oracle takes nothing else from the batch."""
    rng, gamma, size = np.random.default_rng(0), 0.8, 16
    states = np.float32([[t, *rng.normal(size=1)] for t in range(18)]) / np.float32([16, 1])
    actions, rewards = rng.integers(2, size=18), rng.normal(size=18)
    demonstrations = Demonstrations()
    demonstrations.add_episode(states[:9], actions[:8], rewards[:8], terminated=True)
    settings = {"margin_weight": 0.5, "n_steps": 4, "n_step_weight": 2, "l2": 0.1}
    model = q_network(dueling=dueling)
    reference = copy.deepcopy(model)
    optimizers = [SharedRMSprop(x.parameters(), lr=1, eps=10) for x in (model, reference)]
    options = {"optimizer": optimizers[0], "gamma": gamma, "minibatch_size": size, "double": True}
    options |= {"imitation": Imitation(pretrain_updates=0, **settings), "clip_delta": False}
    agent = make_dqn(model, demonstrations=demonstrations, backend=backend, **options)
    agent.pretrain(Cue())
    agent.target_model.load_state_dict(q_network(dueling=dueling).state_dict())
    buffer = agent.replay_buffer
    for t in range(9, 17):  # The agent's own episode, which is cut off.
        buffer.append(states[t], actions[t], rewards[t], states[t + 1])
    buffer.stop_current_episode()
    batches, sample = [], buffer.sample
    buffer.sample = lambda n: batches.append(sample(n)) or batches[-1]

    def q(network, t):
        return network(torch.from_numpy(states[t : t + 1]))[0]

    def td_loss(t, n):
        stop = min(t + n, 8 if t < 8 else 17)
        goal = sum(gamma ** (k - t) * rewards[k] for k in range(t, stop))
        if stop != 8:
            goal += (
                gamma ** (stop - t)
                * q(agent.target_model, stop)[q(reference, stop).argmax()].item()
            )
        return (q(reference, t)[actions[t]] - goal) ** 2 / 2

    for _ in range(3):
        agent._update()
        drawn = [round(16 * state[0]) for state in batches[-1].states]
        assert min(drawn) < 8 < max(drawn)
        total = 0.1 * sum(p.square().sum() for p in reference.parameters()) / 2
        for t in drawn:
            values = q(reference, t)
            rival = max(values[a] + 0.8 * (a != actions[t]) for a in range(2))
            margin = (rival - values[actions[t]]) * (t < 8)
            total = total + (td_loss(t, 1) + 2 * td_loss(t, 4) + 0.5 * margin) / size
        optimizers[1].zero_grad()
        total.backward()
        optimizers[1].step()
        wanted = torch.cat([p.detach().flatten() for p in reference.parameters()])
        torch.testing.assert_close(weights(agent), wanted, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("mode", MODES)
def test_it_learns_a_chain_that_plain_dqn_cannot(tmp_path, mode):
    def success(name, steps, **options):
        agent = presets.make_agent("dqn", env, lr=1e-3, hidden_sizes=[32], **options)
        train_dqn(mode, tmp_path / name, agent, lambda: Chain(20), steps)
        return eval_performance(env, agent, None, 1)["success_rate"]

    env = Chain(20)
    demonstrations = record_demonstrations(env, env.expert, 1)
    imitation = Imitation(pretrain_updates=600)
    assert success("dqfd", 200, demonstrations=demonstrations, imitation=imitation) == 1
    if mode == "in-process":
        assert success("plain", 1900) == 0


@pytest.mark.parametrize(
    "options", [{"c51": (-1, 1), "dueling": True}, {"memory": "mqn"}, {"normalize": True}]
)
def test_it_combines_with_other_options_and_with_masks(options):
    env = Nim(7)
    demonstrations = record_demonstrations(env, lambda stones: stones % 4, 30)
    options = {"imitation": Imitation(pretrain_updates=80), "minibatch_size": 16, **options}
    agent = presets.make_agent("dqn", env, lr=0.01, demonstrations=demonstrations, **options)
    agent.pretrain(env)
    assert eval_performance(env, agent, None, 20)["success_rate"] == 1


def test_naf_imitates_real_actions():
    class Aim(Cue):
        def step(self, action):
            obs, _, *rest = super().step(0)
            return obs, 0.0, *rest

    env = Aim()
    env.action_space = gym.spaces.Box(-1, 1, (1, 2))
    demonstrations = record_demonstrations(env, lambda obs: obs[None] - 0.5, 2)
    options = {"demonstrations": demonstrations, "imitation": Imitation(pretrain_updates=150)}
    agent = presets.make_agent("dqn", env, lr=0.01, **options)
    agent.pretrain(env)
    with agent.eval_mode():
        np.testing.assert_allclose(agent.act(np.float32([1, 0])), [0.5, -0.5], atol=0.1)


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_they_stay_in_a_buffer_that_has_turned_over(tmp_path, kind):
    agent = imitator(replay_buffer=kind(20), update_interval=5)
    train_dqn("in-process", tmp_path, agent, steps=200)
    batch = agent.replay_buffer.sample(2000)
    assert (batch.rewards[-batch.demonstrated :] == 1).all()
    assert len(agent.replay_buffer) == 20
    if kind is ReplayBuffer:
        assert batch.demonstrated == pytest.approx(1000, abs=100)
    else:  # They have the bonus.
        assert batch.demonstrated > 1100


@pytest.mark.parametrize("mode", MODES)
def test_pretraining_comes_first_and_once(tmp_path, mode):
    def check(env, agent, step):
        assert agent.pretraining.updates == 30

    for steps in (40, 80):
        agent = train_dqn(mode, tmp_path, imitator(30), steps=steps, hooks=[check], resume=True)
        assert (agent.optim_t, len(agent.replay_buffer)) == (steps, steps)
    assert agent.optimizer.state_dict()["state"][0]["step"] == 30 + 80


@pytest.mark.parametrize("mode", MODES)
def test_the_progress_line_counts_pretraining_and_then_steps(tmp_path, mode, caplog, monkeypatch):
    for name in ("_SECONDS_BETWEEN_DRAWS", "_SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(f"asyncrl.experiments.supervisor.progress.{name}", 0.001)
    caplog.set_level(logging.INFO)
    agent = imitator(30)
    agent.phi = lambda obs: time.sleep(0.001) or obs
    train_dqn(mode, tmp_path, agent, steps=40)
    assert re.search(r"(?s)Pre-training: \d+/30 updates.*/40 steps", caplog.text)


@pytest.mark.parametrize("mode", MODES)
def test_a_signal_during_pretraining_loses_none_of_it(tmp_path, mode):
    caller, agent = os.getpid(), imitator(10**9)

    def interrupt(obs):
        if agent.pretraining.updates == 20 and not (tmp_path / "sent").exists():
            (tmp_path / "sent").touch()
            os.kill(caller, signal.SIGINT)
        return obs

    agent.phi = interrupt
    with pytest.raises(KeyboardInterrupt):
        train_dqn(mode, tmp_path / "run", agent)
    done = int(torch.load(tmp_path / "run/0_except/pretraining.pt")["updates"])
    assert done > 20
    resumed = train_dqn(mode, tmp_path / "run", imitator(done + 5), steps=10, resume=True)
    assert resumed.optimizer.state_dict()["state"][0]["step"] == done + 5 + 10


@pytest.mark.parametrize("mode", MODES)
def test_a_misfit_is_refused_before_anything_is_written(tmp_path, mode):
    demonstrations = shown()
    demonstrations.add_episode(np.ones((2, 2), np.float32), [7], [0], True)
    demonstrations.save(tmp_path / "shown.npz")
    with pytest.raises(ValueError, match=r"Episode 2 of .*shown.npz.*actions hold 7"):
        train_dqn(mode, tmp_path / "run", imitator(demonstrations=tmp_path / "shown.npz"))
    assert not (tmp_path / "run").exists()


def test_spawned_workers_share_the_demonstrations(tmp_path):
    agent = imitator()
    train_dqn("actor-learner", tmp_path, agent, steps=20, processes=1, start_method="spawn")
    assert (agent.pretraining.updates, len(agent.replay_buffer.demonstrated)) == (10, 20)


def test_a_loop_of_ones_own_is_told_to_pretrain():
    agent, obs = imitator(), np.ones(2, np.float32)
    agent.act(obs)
    with pytest.raises(RuntimeError, match=r"agent.pretrain\(env\)"):
        agent.observe(obs, 0, False, False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Imitation(margin=-1), "margin is -1"),
        (lambda: make_dqn(imitation=Imitation()), "nothing to imitate"),
        (lambda: make_dqn(demonstrations=Demonstrations()), "no episode"),
        (lambda: make_dqn(demonstrations="absent.npz"), "absent.npz"),
        (lambda: make_dqn().pretrain(Cue()), "nothing to pre-train"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
