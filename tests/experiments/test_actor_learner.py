"""DQN under the trainer, with real processes."""

import logging
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import MODES, make_dqn, q_network, train_dqn
from processes import exit_code, job, live_members, wait_until
from toys import Cue, Journal, make_agent, read_table, score_steps, train, weights

from asyncrl import WorkerError, explorers, q_functions
from asyncrl.agents import DQN, CategoricalDQN
from asyncrl.experiments import LinearInterpolationHook, train_agent_async
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer

TESTS = Path(__file__).parents[1]
SAMPLE = gym.spaces.Discrete(2).sample


def before_each_update(action):
    class Watched(DQN):
        def _update(self):
            action(self)
            super()._update()

    return Watched


@pytest.mark.parametrize("slow", ["env", "learner"])
def test_the_ratio_of_updates_to_steps_is_held(tmp_path, slow):
    kind = before_each_update(lambda _: time.sleep(0.002 * (slow == "learner")))
    agent, journal = make_dqn(kind=kind, update_interval=4), Journal(tmp_path / "ratios")

    def note(env, agent, step):
        if step % 500 == 0:
            journal.add(step / 4 - agent.optim_t, agent.optim_t - agent.cumulative_steps / 4)

    def make_env():
        return Cue(lambda _: slow == "env" and time.sleep(0.001))

    train_dqn("actor-learner", tmp_path / "run", agent, make_env, 2000, hooks=[note])
    assert agent.cumulative_steps == 2000
    assert abs(agent.optim_t - 496) <= 1  # Learning starts at 20 transitions, where actors race.
    behind, ahead = np.array(journal.read(), float).max(0)
    assert behind <= 40 and ahead <= 0


def test_a_hooks_learning_rate_reaches_the_learner(tmp_path, backend):
    journal = Journal(tmp_path / "weights")

    def set_rate(env, agent, value):
        agent.optimizer.param_groups[0]["lr"] = value

    kind = before_each_update(lambda agent: journal.add(weights(agent).sum().item()))
    hooks = [LinearInterpolationHook(500, 0.01, 0, set_rate)]
    agent = make_dqn(kind=kind, backend=backend)
    train_dqn("actor-learner", tmp_path / "run", agent, steps=1000, hooks=hooks)
    sums = [line[0] for line in journal.read()]
    assert len(set(sums[:400])) > 350
    assert len(set(sums[490:])) == 1


@pytest.mark.parametrize("mode", MODES)
def test_the_budget_may_count_updates(tmp_path, mode, caplog):
    for budget in (50, 80, 80):
        agent = make_dqn(update_interval=2, n_times_update=3)
        with caplog.at_level(logging.INFO):
            train_dqn(mode, tmp_path, agent, steps=10**9, max_updates=budget, resume=True)
        assert agent.optim_t == agent.optimizer.state_dict()["state"][0]["step"] == budget
        assert abs(agent.cumulative_steps - (20 + 2 * budget / 3)) <= 6
    assert caplog.text.count("already complete") == 1


def test_the_learner_moves_the_target_by_its_updates(tmp_path, backend):
    agent = make_dqn(update_interval=4, target_update_interval=40, backend=backend)
    for budget, is_fresh in [(19, False), (20, True), (21, False)]:
        train_dqn("actor-learner", tmp_path, agent, steps=999, max_updates=budget, resume=True)
        assert torch.equal(agent.target_model[0].weight, agent.model[0].weight) == is_fresh


def raise_error():
    raise KeyError("the cause")


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def block_for_ever():
    time.sleep(1000)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (raise_error, "in raise_error.*KeyError: 'the cause'"),
        (kill_self, "was killed by SIGKILL"),
        (block_for_ever, "stalled.*in block_for_ever"),
    ],
)
def test_a_failure_of_the_learner_raises_and_saves(tmp_path, fault, report):
    agent = make_dqn(kind=before_each_update(lambda agent: agent.optim_t == 10 and fault()))
    with pytest.raises(WorkerError, match=f"(?s)^The learner .*{report}"):
        train_dqn("actor-learner", tmp_path, agent, steps=10**9, stall_timeout=2)
    (save,) = tmp_path.glob("*_except")
    (fresh := make_dqn()).load(save)
    assert fresh.optim_t == 10
    assert not multiprocessing.active_children()


def test_a_killed_learner_and_a_killed_actor_are_replaced(tmp_path):
    first, second = Journal(tmp_path / "learner"), Journal(tmp_path / "actor")
    kind = before_each_update(lambda x: x.optim_t == 50 and first.first_time() and kill_self())
    hooks = [lambda env, agent, step: step == 200 and second.first_time() and kill_self()]
    agent = make_dqn(kind=kind, replay_buffer=PrioritizedReplayBuffer(1000))
    train_dqn("actor-learner", tmp_path / "run", agent, steps=400, hooks=hooks, max_restarts=2)
    assert len(agent.replay_buffer) == 400
    assert agent.optim_t in (380, 381, 382)


def in_pfrls_way(outdir, agent, steps=400, options=None, **setup):
    make_actor, learner, poller, exception_event = agent.setup_actor_learner_training(2, **setup)
    poller.start()
    learner.start()
    try:
        train_agent_async(
            outdir,
            processes=2,
            make_agent=make_actor,
            make_env=lambda index, test: Cue(),
            steps=steps,
            eval_interval=200,
            eval_n_episodes=5,
            stop_event=learner.stop_event,
            exception_event=exception_event,
            **(options or {}),
        )
    finally:
        for thread in (learner, poller):
            thread.stop()
            thread.join()


def test_pfrls_contract(tmp_path):
    explorer = explorers.LinearDecayEpsilonGreedy(1, 0, 400, SAMPLE)
    agent = make_dqn(update_interval=2, explorer=explorer)
    steps, updates, sums = [], [], []

    def after_update(*arguments):
        updates.append(arguments)
        sums.append(weights(agent).sum().item())
        agent.optimizer.param_groups[0]["lr"] = 0.01 * (len(updates) < 100)

    assert agent.cumulative_steps == 0
    hooks = {"step_hooks": [lambda *x: steps.append(x)], "optimizer_step_hooks": [after_update]}
    in_pfrls_way(tmp_path, agent, **hooks)
    assert agent.cumulative_steps == 400
    assert 190 <= agent.optim_t <= 192
    assert updates == [(None, agent, i + 1) for i in range(agent.optim_t)]
    assert steps == [(None, agent, 2 * (i + 1)) for i in range(agent.optim_t)]
    assert (len(set(sums[:100])), len(set(sums[99:]))) == (100, 1)
    assert (tmp_path / "400_finish").exists()
    # Each of the two actors explores by its own share of the steps.
    assert read_table(tmp_path / "scores.txt")[-1]["epsilon"] == pytest.approx(0.5, abs=0.01)


def test_pfrls_setup_outlasts_a_refused_call(tmp_path):
    make_actor, *_ = (agent := make_dqn()).setup_actor_learner_training(2, n_updates=5)
    with pytest.raises(ValueError, match="processes is 3, but the agent was set up for 2"):
        train(tmp_path, agent=None, make_agent=make_actor, processes=3)
    train(tmp_path, agent=None, make_agent=make_actor)
    assert agent.optim_t == 5


@pytest.mark.parametrize("mode", MODES)
def test_hooks_may_set_fractions_and_switches(tmp_path, mode):
    seen = Journal(tmp_path / "seen")
    agent = make_dqn(kind=before_each_update(lambda agent: seen.add(agent.double)))
    counts = {"update_interval": 2.3, "target_update_interval": 9.6, "minibatch_size": 4.4}
    hooks = [lambda env, agent, step: vars(agent).update(counts, double=True)]
    before = agent.target_model[0].weight.clone()
    train_dqn(mode, tmp_path / "run", agent, hooks=hooks)
    assert abs(agent.optim_t - 91) <= 2
    assert (seen.read()[-1], agent.double) == (["True"], True)
    assert not torch.equal(agent.target_model[0].weight, before)


def test_a_run_too_short_to_learn_says_so(tmp_path, caplog):
    train_dqn("in-process", tmp_path, make_dqn(), steps=19)
    assert "end before replay_start_size, 20" in caplog.text


def test_pfrls_budget_serves_one_run(tmp_path):
    in_pfrls_way(tmp_path / "first", agent := make_dqn(), steps=10**9, n_updates=30)
    assert agent.optim_t == 30
    assert train_dqn("actor-learner", tmp_path / "second", agent, steps=100).optim_t == 100


@pytest.mark.parametrize(
    ("fault", "report"),
    [(raise_error, "hook.*in raise_error"), (lambda: time.sleep(4), "learner stalled")],
)
def test_a_failure_in_a_hook_of_the_learner(tmp_path, fault, report):
    hooks = [lambda _, agent, update: update == 10 and fault()]
    with pytest.raises(WorkerError, match=f"(?s){report}"):
        in_pfrls_way(tmp_path, make_dqn(), 10**9, {"stall_timeout": 2}, optimizer_step_hooks=hooks)
    assert list(tmp_path.glob("*_except"))


def test_actors_have_their_own_epsilons_and_random_actions(tmp_path):
    journal, space = Journal(tmp_path / "actors"), gym.spaces.Discrete(2, seed=0)

    def note(env, agent, step):
        time.sleep(0.001)
        journal.add(
            agent.process_idx, agent.explorer.compute_epsilon(step), space.np_random.random()
        )

    agent = make_dqn(explorer=explorers.PerActorEpsilonGreedy(space.sample, 0.5, alpha=20))
    train_dqn("actor-learner", tmp_path / "run", agent, hooks=[note], processes=3)
    lines = journal.read()
    assert {(int(i), float(x)) for i, x, _ in lines} == {(0, 0.5), (1, 0.5**11), (2, 0.5**21)}
    assert len({draw for *_, draw in lines}) == 200


def test_make_agent_may_give_each_actor_another_explorer(tmp_path):
    def make_actor(index):
        return make_dqn(explorer=explorers.ConstantEpsilonGreedy(1, lambda: index))

    hooks = [lambda *_: time.sleep(0.001)]
    agent = train(tmp_path, agent=None, make_agent=make_actor, global_step_hooks=hooks)
    assert set(agent.replay_buffer.sample(500).actions) == {0, 1}
    assert agent.optim_t >= 180


def test_each_actor_keeps_its_own_parameter_noise(tmp_path):
    journal, epsilons = Journal(tmp_path / "epsilons"), [0.25, 0.5]

    def make_actor(index):
        return make_dqn(explorer=explorers.ParameterNoise(epsilons[index], 0, 10**9))

    def note(env, agent, step):
        time.sleep(0.001)
        journal.add(agent.explorer.compute_epsilon(0))

    train(tmp_path / "run", agent=None, make_agent=make_actor, global_step_hooks=[note])
    assert {float(x) for (x,) in journal.read()} == set(epsilons)


def resumable():
    explorer = explorers.ParameterNoise(1, 0, 1000, adapt_interval=5)
    buffer = PrioritizedReplayBuffer(700, betasteps=1000, num_steps=2)
    return make_dqn(explorer=explorer, replay_buffer=buffer, minibatch_size=4)


@pytest.mark.parametrize(("first", "second"), [MODES, MODES[::-1]])
def test_replay_epsilon_and_counters_go_on_after_a_resume(tmp_path, first, second):
    old, new = resumable(), resumable()
    train_dqn(first, tmp_path, old, steps=500, eval_interval=250)
    train_dqn(second, tmp_path, new, steps=500, resume=True)  # Complete, so it only loads.
    assert (new.optim_t, new.explorer.scale) == (old.optim_t, old.explorer.scale)
    assert old.explorer.scale > 0.02

    new = train_dqn(second, tmp_path, resumable(), steps=501, resume=True)
    (before, after), held = (x.replay_buffer for x in (old, new)), old.replay_buffer.held_states()
    assert (len(after), after.beta) == (501, pytest.approx(before.beta + 0.0006))
    np.testing.assert_array_equal(after.held_states(), held)
    priorities = [x._store.tree[1024:, 0][1:480] for x in (before, after)]
    assert np.ptp(priorities[0]) > 0.1
    assert np.count_nonzero(~np.isclose(*priorities)) <= 4  # The one batch since.

    train_dqn(second, tmp_path, resumable(), steps=1000, eval_interval=250, resume=True)
    rows = read_table(tmp_path / "scores.txt")
    assert [row["epsilon"] for row in rows] == pytest.approx([0.75, 0.5, 0.25, 0], abs=0.002)
    assert all(row["n_updates"] > row["steps"] - 60 for row in rows)
    assert rows[-1]["rlen"] == 700
    assert all(0 < row["held_q"] < 10 and 0 < row["average_td_error"] < 2 for row in rows)


def small_resumable():
    explorer = explorers.ParameterNoise(1, 0, 100, adapt_interval=5)
    model, buffer = q_network(width=4, atoms=(3, 0, 5)), PrioritizedReplayBuffer(100, betasteps=100)
    return make_dqn(model, explorer=explorer, replay_buffer=buffer)


def test_a_format_1_run_resumes_whole(tmp_path):
    """The fixture took 50 steps."""
    shutil.copytree(TESTS / "fixtures/dqn-run-format-1", tmp_path / "run")
    agent = train_dqn("in-process", tmp_path / "run", small_resumable(), steps=51, resume=True)
    assert agent.optim_t == agent.optimizer.state[agent.model[0].weight]["step"] == 32
    assert (len(agent.replay_buffer), agent.replay_buffer.beta) == (51, pytest.approx(0.592))
    assert agent.explorer.scale == pytest.approx(0.01 * 1.01**10)


def test_replay_files_go_with_their_transitions_and_damage_costs_only_its_own(tmp_path, caplog):
    def run(steps):
        agent = make_dqn(replay_buffer=ReplayBuffer(250))
        return train_dqn(
            "in-process", tmp_path, agent, steps=steps, checkpoint_freq=100, resume=True
        )

    run(500)
    files = sorted(path.name for path in tmp_path.glob("replay/*"))
    assert files == ["state.npz", *(f"transitions-{last}.npz" for last in (300, 400, 500))]
    (tmp_path / "replay/transitions-400.npz").write_bytes(b"junk")
    assert len(run(510).replay_buffer) == 160
    assert "transitions-400.npz: it is damaged" in caplog.text
    for path in tmp_path.glob("replay/*"):
        path.unlink()
    assert run(540).optim_t == 491 + 11
    assert "holds no replay" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_a_run_that_resumes(tmp_path, number):
    def run(steps):
        options = {"checkpoint_freq": 200, "eval_interval": 100, "resume": True}
        return train_dqn("actor-learner", tmp_path, make_dqn(), steps=steps, **options)

    make_dqn().warm_up(False)
    with job(lambda: run(10**9)) as process:
        wait_until(lambda: len(list(tmp_path.glob("replay/transitions-*"))) > 1)
        os.kill(process.pid, number)
        exit_code(process)
        wait_until(lambda: not live_members(process.pid), 5)
    steps = max(int(path.name.split("_")[0]) for path in tmp_path.glob("[0-9]*_*")) + 100
    assert len(run(steps).replay_buffer) >= max(steps - 200, 300)
    assert score_steps(tmp_path) == list(range(100, steps + 1, 100))


class Spoiled(Cue):
    def __init__(self, what, period):
        super().__init__()
        self.what, self.period = what, period

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.total_steps % self.period == 0:
            obs, reward = (obs + np.inf, reward) if self.what == "observation" else (obs, np.nan)
        return obs, reward, *rest


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_non_finite_step_is_reported_and_kept_out(tmp_path, mode, what, backend, caplog):
    agent = make_dqn(backend=backend, replay_buffer=ReplayBuffer(500, num_steps=3))
    train_dqn(mode, tmp_path, agent, lambda: Spoiled(what, 15))
    assert f"out of replay for a non-finite {what}" in caplog.text
    batch = agent.replay_buffer.sample(2000)
    assert np.isfinite(np.hstack([batch.states, batch.rewards, batch.next_states])).all()
    assert weights(agent).isfinite().all() and agent.optim_t > 150


def test_an_env_that_is_never_finite_ends_the_run(tmp_path):
    with pytest.raises(FloatingPointError, match="50 steps in a row had a non-finite reward"):
        train_dqn("in-process", tmp_path, make_dqn(), lambda: Spoiled("reward", 1))


@pytest.mark.parametrize("atoms", [None, (5, 0, 1)])
def test_a_non_finite_target_never_reaches_the_weights(backend, atoms):
    agent = make_dqn(q_network(atoms=atoms), backend=backend)
    agent.replay_buffer.append(np.ones(2, np.float32), 0, 0, np.ones(2, np.float32))
    agent.target_model[2].bias.data.fill_(math.inf)
    before = weights(agent)
    agent._update()
    assert torch.equal(weights(agent), before)


class Screens(Cue):
    observation_space = gym.spaces.Box(0, 255, (4, 1000, 1000), np.uint8)

    def _show(self):
        super()._show()
        return np.zeros((4, 1000, 1000), np.uint8)


def holding(obs):
    (buffer := ReplayBuffer()).append(obs, 0, 0, obs)
    return buffer


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (lambda: make_dqn(q_network(2, 3)), Cue, "values 3 actions"),
        (lambda: make_dqn(q_network(3)), lambda: gym.make("Pendulum-v1"), "with a QuadraticHead"),
        (lambda: make_dqn(kind=CategoricalDQN), Cue, "with a DistributionalHead"),
        (lambda: make_dqn(explorer=explorers.AdditiveOU()), Cue, "Use an epsilon-greedy"),
        (
            lambda: make_dqn(
                q_functions.FCQuadraticStateQFunction(3, 1, 4, 1, gym.spaces.Box(-2, 2)),
                explorer=explorers.AdditiveOU(sigma=[1, 2]),
            ),
            lambda: gym.make("Pendulum-v1"),
            "one for each of 1",
        ),
        (lambda: make_dqn(replay_buffer=holding([1, 2, 3])), Cue, r"holds .* int64 \(3,\)"),
        (
            lambda: make_dqn(
                q_functions.FCQuadraticStateQFunction(2, 1, 4, 1, gym.spaces.Box(0, 1))
            ),
            Cue,
            "gives actions of 1 real",
        ),
        (
            lambda: make_dqn(replay_buffer=ReplayBuffer(10**8), phi=lambda _: np.ones(2, "f")),
            Screens,
            r"needs 100,0\d\d.\d GB for 100,000,000 steps, but this job has [\d,.]+ GB",
        ),
    ],
)
def test_a_misfit_is_refused_before_any_folder_is_made(tmp_path, make, env, message):
    with pytest.raises(ValueError, match=message):
        train_dqn("actor-learner", tmp_path / "run", make(), env, steps=10**9)
    assert not (tmp_path / "run").exists()


def test_only_dqn_counts_its_updates(tmp_path):
    with pytest.raises(ValueError, match="max_updates is 5, but only DQN"):
        train(tmp_path, agent=make_agent(), max_updates=5)


def test_actors_and_a_learner_that_are_not_forked(tmp_path):
    script = """
import sys, dqn_toys
agent, updates = dqn_toys.make_dqn(gamma=0), []
make_actor, *_ = agent.setup_actor_learner_training(1, step_hooks=[lambda *x: updates.append(x)])
dqn_toys.train(sys.argv[1], agent=None, make_agent=make_actor, processes=1, steps=300,
               eval_interval=300, start_method="spawn")
assert len(agent.replay_buffer) == 300 and len(updates) == agent.optim_t == 281
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=TESTS, check=True, timeout=300)
    assert read_table(tmp_path / "scores.txt")[0]["mean"] == 10
