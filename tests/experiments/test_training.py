"""What every run promises, with real worker processes."""

import json
import logging
import multiprocessing
import os
import pstats
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toys import Cue, Journal, OneState, heads, make_agent, mlp, read_table, train, weights

from asyncrl.agents import A3C
from asyncrl.experiments import LinearInterpolationHook, eval_performance, train_agent_async
from asyncrl.utils import set_random_seed


def set_rate(env, agent, value):
    agent.optimizer.param_groups[0]["lr"] = value


def test_each_step_is_taken_once_and_seen_by_each_hook(tmp_path):
    journal = Journal(tmp_path / "journal")
    hooks = [lambda env, agent, step, n=n: journal.add(n, step, os.getpid()) for n in "ab"]
    train(tmp_path / "run", processes=4, steps=3100, step_offset=100, global_step_hooks=hooks)
    seen = [sorted((int(s), pid) for n, s, pid in journal.read() if n == name) for name in "ab"]
    assert seen[0] == seen[1]
    assert [step for step, _ in seen[0]] == list(range(101, 3101))
    assert (tmp_path / "run/3100_finish/model.pt").exists()


def test_the_call_leaves_everything_as_it_was(tmp_path):
    journal = Journal(tmp_path / "journal")

    def make_env(index, test):
        env = Cue()
        env.close = lambda: journal.add("closed", index, test)
        journal.add("made", index, test)
        return env

    def state():
        handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, torch.get_num_threads()

    threads = set(threading.enumerate())  # Those of earlier tests may end meanwhile.
    before, agent = state(), make_agent()
    start = weights(agent)
    assert train(tmp_path / "run", agent=agent, make_env=make_env, eval_interval=50) is agent
    assert not torch.equal(weights(agent), start)
    assert state() == before
    assert set(threading.enumerate()) <= threads
    assert not multiprocessing.active_children()
    made, closed = ({tuple(x[1:]) for x in journal.read() if x[0] == v} for v in ("made", "closed"))
    assert made == closed
    assert made > {("0", "False"), ("1", "False")}


def test_required_arguments_alone_train(tmp_path):
    agent, stop = make_agent(), multiprocessing.Event()
    start = weights(agent)

    def make_env(index, test):
        return Cue(lambda env: env.total_steps == 50 and stop.set())

    train_agent_async(tmp_path, 2, make_env, agent=agent, stop_event=stop)
    assert not torch.equal(weights(agent), start)
    assert len(list(tmp_path.glob("*_finish"))) == 1


@pytest.mark.parametrize("length", [{}, {"eval_n_steps": 25, "eval_n_episodes": None}], ids=str)
def test_scores_have_one_row_per_interval_in_order(tmp_path, length):
    journal = Journal(tmp_path / "journal")

    def hook(env, agent, evaluator, step, eval_stats, agent_stats, env_stats):
        journal.add(step, eval_stats["mean"], eval_stats["episodes"], agent_stats[0][0])

    train(tmp_path, processes=4, steps=400, eval_interval=10, evaluation_hooks=[hook], **length)
    rows = read_table(tmp_path / "scores.txt")
    assert [row["steps"] for row in rows] == list(range(10, 401, 10))
    columns = "steps episodes elapsed mean median stdev max min average_value average_entropy"
    assert list(rows[0]) == columns.split()
    assert sorted(journal.read(), key=lambda x: int(x[0])) == [
        [f"{row['steps']:.0f}", str(row["mean"]), "2", "average_value"] for row in rows
    ]


class Dial(gym.Env):
    """Pays for a greedy policy's choices on 200 fixed inputs: a fingerprint of the weights."""

    observation_space, action_space = Cue.observation_space, gym.spaces.Discrete(2)
    inputs = np.random.default_rng(0).normal(size=(201, 2)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.inputs[0], {}

    def step(self, action):
        self.t += 1
        return self.inputs[self.t], action * np.sin(self.t), self.t == 200, False, {}


def test_best_holds_the_weights_that_earned_its_score(tmp_path):
    agent = make_agent(lr=0.05, beta=1, act_deterministically=True)
    train(tmp_path, agent=agent, make_env=lambda *_: Dial(), steps=3000, eval_interval=300)
    rows = read_table(tmp_path / "scores.txt")
    best = max(rows, key=lambda row: row["mean"])
    manifest = json.loads((tmp_path / "best/manifest.json").read_text())
    assert len({row["mean"] for row in rows}) > 3
    assert (manifest["step"], manifest["score"]) == (best["steps"], best["mean"])
    agent.load(tmp_path)
    assert eval_performance(Dial(), agent, None, 2)["mean"] == best["mean"]


def test_success_stops_the_run(tmp_path):
    train(tmp_path, steps=10**9, eval_interval=200, successful_score=9)
    means = [row["mean"] for row in read_table(tmp_path / "scores.txt")]
    assert max(means[:-1], default=0) < 9 <= means[-1]
    assert json.loads((tmp_path / "successful/manifest.json").read_text())["score"] == means[-1]
    assert not list(tmp_path.glob("*_finish"))


def test_a_schedule_governs_updates_and_reaches_the_save(tmp_path, backend):
    def snapshot(env, agent, step):
        if step == 120:
            agent.save(tmp_path / "middle")

    hooks = [LinearInterpolationHook(100, 0.01, 0, set_rate), snapshot]
    options = {"agent": make_agent(backend=backend), "global_step_hooks": hooks, "processes": 1}
    agent, middle = train(tmp_path / "run", **options), make_agent()
    middle.load(tmp_path / "middle")
    assert torch.equal(weights(agent), weights(middle))
    middle.optimizer.param_groups[0]["lr"] = 1
    middle.load(tmp_path / "run/200_finish")
    assert middle.optimizer.param_groups[0]["lr"] == 0


def test_what_a_hook_sets_once_reaches_every_worker(tmp_path):
    journal, counts, stop = Journal(tmp_path / "journal"), [0], multiprocessing.Event()

    def hook(env, agent, step):
        if step == 10:
            agent.beta, agent.optimizer.param_groups[0]["lr"] = 0.5, np.float32(0.125)
        if (agent.beta, agent.optimizer.param_groups[0]["lr"]) == (0.5, 0.125) and not counts[0]:
            counts[0] += 1
            journal.add(agent.process_idx)
            if len(journal.read()) == 3:
                stop.set()

    agent = train(tmp_path, processes=3, steps=10**6, global_step_hooks=[hook], stop_event=stop)
    assert sorted(journal.read()) == [["0"], ["1"], ["2"]]
    assert (agent.beta, agent.optimizer.param_groups[0]["lr"]) == (0.5, 0.125)


def test_one_worker_repeats_bit_for_bit_whatever_it_evaluates(tmp_path, backend):
    def run(name, seed, **options):
        set_random_seed(0)
        agent = make_agent(backend=backend)
        set_random_seed(seed)
        return weights(train(tmp_path / name, agent=agent, processes=1, **options))

    first = run("first", 1)
    assert torch.equal(run("evaluated", 1, eval_interval=33), first)
    assert torch.equal(run("listed", 5, random_seeds=np.array([1])), first)
    assert not torch.equal(run("other", 2), first)


def test_every_worker_and_env_has_its_own_stream_unless_the_user_seeded_it(tmp_path):
    journal = Journal(tmp_path / "journal")

    class Reporting(Cue):
        def reset(self, **options):
            result = super().reset(**options)
            if self.index is not None:
                draws = (
                    np.random.rand(),
                    torch.rand(()).item(),
                    self.action_space.np_random.random(),
                )
                journal.add(self.index, self.np_random_seed, *draws)
                self.index = None
            return result

    def make_env(index, test):
        env = Reporting()
        env.index = None
        env.reset(seed=77 if index == 3 else None)
        env.index = index
        return env

    train(tmp_path, make_env=make_env, envs_per_worker=2)
    indices, seeds, *draws = zip(*sorted(journal.read()), strict=True)
    assert (indices, seeds[3]) == (("0", "1", "2", "3"), "77")
    assert all(len(set(column)) == 4 for column in [seeds, *draws])
    assert max(map(int, seeds)) < 2**31


def test_a_worker_gives_each_env_a_whole_rollout_in_turn(tmp_path):
    journal = Journal(tmp_path / "journal")

    def make_env(index, test):
        return Cue(lambda env: journal.add(index))

    train(
        tmp_path,
        agent=make_agent(t_max=4),
        make_env=make_env,
        processes=1,
        envs_per_worker=2,
        steps=24,
    )
    assert "".join(x[0] for x in journal.read()) == "0000 1111 0000 1111 00 11 0000".replace(
        " ", ""
    )


def test_agents_from_make_agent_share_one_model(tmp_path):
    agent = train(tmp_path, agent=None, make_agent=lambda index: make_agent(gamma=0), steps=2000)
    assert eval_performance(Cue(), agent, None, 10)["mean"] > 9


def test_batch_norm_statistics_are_trained_and_saved(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Flatten(), heads(2, 2))
    train(tmp_path, agent=make_agent(model, phi=lambda obs: obs[None] + 3))
    saved = torch.load(tmp_path / "200_finish/model.pt")
    assert saved["0.running_mean"].item() == pytest.approx(3.5, abs=0.01)


def test_a_slow_worker_does_not_set_batch_norm_statistics_back(tmp_path):
    has_begun, has_gone_far, has_updated = (multiprocessing.Event() for _ in range(3))

    def hold_the_first_worker(env, index):
        if index == 0 and env.total_steps == 5:
            has_begun.set()
            has_gone_far.wait()
        elif index == 1:
            has_begun.wait()
            if env.total_steps == 191:  # Its last update came at 190.
                has_gone_far.set()
                has_updated.wait()
        if index == 0 and env.total_steps == 6:
            has_updated.set()

    def make_env(index, test):
        return Cue(lambda env: hold_the_first_worker(env, index))

    model = nn.Sequential(nn.BatchNorm1d(1), nn.Flatten(), heads(2, 2))
    train(tmp_path, agent=make_agent(model, phi=lambda obs: obs[None] + 3), make_env=make_env)
    assert model[0].running_mean.item() == pytest.approx(3.5, abs=0.01)


def test_tensorboard_gets_every_evaluation(tmp_path):
    train(tmp_path, eval_interval=40, use_tensorboard=True)
    points = EventAccumulator(str(tmp_path)).Reload().Scalars("eval/mean")
    rows = read_table(tmp_path / "scores.txt")
    assert len(points) == 5
    assert [(x.step, x.value) for x in points] == [(row["steps"], row["mean"]) for row in rows]


def test_profile_accounts_for_the_steps(tmp_path, capsys):
    train(tmp_path, processes=1, profile=True, eval_interval=100)
    assert "over 200 steps" in capsys.readouterr().err
    calls = pstats.Stats(str(tmp_path / "profile-0.out")).get_stats_profile().func_profiles
    assert calls["observe"].ncalls == "200"


def test_the_chosen_backend_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        train(tmp_path, agent=make_agent(nn.Sequential(nn.Dropout(), heads(2, 2))))
    assert "torch backend: there is no kernel for Dropout" in caplog.text


def test_an_unfinished_evaluation_game_does_not_leak_into_the_next(tmp_path):
    def make_env(index, test):
        return gym.wrappers.TimeLimit(OneState(), 10)

    length = {"eval_n_steps": 15, "eval_n_episodes": None}
    train(tmp_path, make_env=make_env, processes=1, eval_interval=50, **length)
    assert [row["max"] for row in read_table(tmp_path / "scores.txt")] == [10] * 4


def test_a_layer_unfrozen_by_a_hook_trains_the_shared_weights(tmp_path):
    model = mlp()
    start = model[0].requires_grad_(False).weight.clone()

    def unfreeze(env, agent, step):
        agent.model[0].requires_grad_(step > 50)

    train(tmp_path, agent=make_agent(model), global_step_hooks=[unfreeze], eval_interval=100)
    assert not torch.equal(model[0].weight, start)


def test_a_snapshot_takes_no_shared_memory():
    frozen = make_agent().make_snapshot()
    eval_performance(Cue(), frozen, 5, None)
    states = [x for state in frozen.optimizer.state.values() for x in state.values()]
    assert frozen.backend == "compiled"
    assert not any(x.is_shared() for x in [*frozen.model.parameters(), *states])


def test_setting_the_exception_event_fails_the_run(tmp_path):
    event = multiprocessing.Event()
    with pytest.raises(RuntimeError, match="exception_event"):
        train(
            tmp_path, steps=10**9, exception_event=event, global_step_hooks=[lambda *_: event.set()]
        )
    assert list(tmp_path.glob("*_except"))


def test_a_subclass_may_override_act_and_observe(tmp_path):
    class Contrary(A3C):
        def act(self, obs, info=None):
            return super().act(obs[::-1], info)

        def observe(self, obs, reward, done, reset, info=None):
            super().observe(obs[::-1], reward, done, reset, info)

    plain = make_agent()
    agent = train(tmp_path, agent=Contrary(plain.model, plain.optimizer, 5, 0), steps=2000)
    assert eval_performance(Cue(), agent, None, 10)["mean"] > 9
    assert eval_performance(Cue(), plain, None, 10)["mean"] < 1
