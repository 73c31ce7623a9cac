"""Crashes, stalls and signals, with real processes."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch
from processes import exit_code, job, live_members, wait_until
from toys import Cue, Journal, make_agent, score_steps, train, weights

from asyncrl import WorkerError


def raise_error():
    raise KeyError("the cause")


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # No core file.
    ctypes.string_at(0)


def block_for_ever():
    time.sleep(1000)


def at_step_50(fault):
    return lambda env, agent, step: step == 50 and fault()


@pytest.mark.parametrize("place", ["env", "hook"])
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (raise_error, "in raise_error.*KeyError: 'the cause'"),
        (kill_self, "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with code 0"),
        (segfault, "was killed by SIGSEGV.*string_at"),
        (block_for_ever, "stalled.*in block_for_ever"),
    ],
)
def test_a_failure_raises_and_saves(tmp_path, place, fault, report):
    def make_env(index, test):
        return Cue(lambda env: place == "env" and index == 1 and env.total_steps == 50 and fault())

    failed = multiprocessing.Event()
    options = {"global_step_hooks": [at_step_50(fault)] * (place == "hook"), "stall_timeout": 2}
    with pytest.raises(WorkerError, match=f"(?s)^Worker {1 if place == 'env' else '.'} .*{report}"):
        train(tmp_path, make_env=make_env, steps=10**9, exception_event=failed, **options)
    (saved,) = tmp_path.glob("*_except")
    make_agent().load(saved)
    assert failed.is_set()
    assert not multiprocessing.active_children()


def test_a_failure_in_make_env_makes_no_folder(tmp_path):
    with pytest.raises(WorkerError, match="the cause"):
        train(tmp_path / "run", make_env=lambda index, test: raise_error() if index else Cue())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("fault", [raise_error, kill_self, block_for_ever])
def test_a_replacement_gets_a_fresh_seed_and_completes_the_run(tmp_path, fault):
    journal = Journal(tmp_path / "journal")

    def make_env(index, test):
        return Cue(
            lambda env: env.total_steps == 1 and not test and journal.add(env.np_random_seed)
        )

    options = {"global_step_hooks": [at_step_50(fault)], "max_restarts": 1, "stall_timeout": 2}
    train(tmp_path, processes=1, make_env=make_env, eval_interval=50, **options)
    assert len({seed for (seed,) in journal.read()}) == 2
    assert score_steps(tmp_path) == [50, 100, 150, 200]
    assert (tmp_path / "200_finish").exists()


def test_an_evaluation_cut_short_by_a_crash_is_played_again(tmp_path):
    journal = Journal(tmp_path / "journal")

    def make_env(index, test):
        return Cue(lambda env: test and journal.first_time() and kill_self())

    train(tmp_path, make_env=make_env, eval_interval=50, max_restarts=1)
    assert score_steps(tmp_path) == [50, 100, 150, 200]


def test_restarts_run_out(tmp_path, caplog):
    with pytest.raises(WorkerError):
        train(tmp_path, make_env=lambda *_: Cue(lambda env: kill_self()), max_restarts=3)
    assert caplog.text.count("Restart ") == 3


@pytest.mark.parametrize("seed", range(20))
def test_a_worker_killed_at_any_moment(tmp_path, seed):
    rng, restarts = random.Random(seed), seed % 2

    def run():
        with contextlib.suppress(*[WorkerError] * (not restarts)):
            options = {"eval_interval": 100, "checkpoint_freq": 500, "max_restarts": restarts}
            train(tmp_path, steps=3000, **options)

    with job(run) as process:
        wait_until(lambda: len(live_members(process.pid)) > 1)
        time.sleep(rng.uniform(0, 0.4))
        for victim in rng.sample(members := live_members(process.pid), len(members)):
            if victim != process.pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL)
                break
        assert exit_code(process, 10) == 0
        assert not live_members(process.pid)
    if restarts:
        assert score_steps(tmp_path) == list(range(100, 3001, 100))


@pytest.mark.parametrize("moment", ["start-up", "mid-run"])
def test_workers_die_with_their_supervisor(tmp_path, moment):
    def make_env(index, test):
        return block_for_ever() if moment == "start-up" else Cue()

    with job(lambda: train(tmp_path, make_env=make_env, steps=10**9)) as process:
        wait_until(lambda: len(live_members(process.pid)) > 1)
        wait_until(lambda: moment == "start-up" or (tmp_path / "scores.txt").exists())
        process.kill()
        wait_until(lambda: not live_members(process.pid), 5)


@contextlib.contextmanager
def job_in_mid_evaluation(tmp_path, **options):
    def make_env(index, test):
        return Cue(lambda env: test and (tmp_path / "evaluating").touch())

    options = {"eval_interval": 10**4, "eval_n_episodes": 10**9, "processes": 1, **options}
    with job(lambda: train(tmp_path, make_env=make_env, steps=10**9, **options)) as process:
        wait_until((tmp_path / "evaluating").exists)
        yield process


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_to_the_group_saves_and_exits(tmp_path, number, code):
    with job_in_mid_evaluation(tmp_path, eval_interval=100) as process:
        os.killpg(process.pid, number)
        assert exit_code(process, 10) == code
        assert not live_members(process.pid)
    assert [path.name for path in tmp_path.glob("*_*")] == ["100_except"]
    train(tmp_path, resume=True, eval_interval=100)
    assert score_steps(tmp_path) == [100, 200]


def test_sigusr1_saves_and_goes_on(tmp_path):
    with job_in_mid_evaluation(tmp_path, eval_interval=100) as process:
        os.killpg(process.pid, signal.SIGUSR1)
        wait_until((tmp_path / "100_checkpoint").exists, 10)
        (tmp_path / "evaluating").unlink()
        wait_until((tmp_path / "evaluating").exists)
        assert len(live_members(process.pid)) == 2
    make_agent().load(tmp_path / "100_checkpoint")


def test_the_callers_own_handler_is_restored_and_called(tmp_path, caplog):
    calls = []

    def interrupt(env, agent, step):
        if step == 50:
            os.kill(os.getppid(), signal.SIGTERM)

    original = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        with pytest.raises(SystemExit, match="143"):
            train(tmp_path, steps=10**9, global_step_hooks=[interrupt], resume_command="go [on]")
    finally:
        signal.signal(signal.SIGTERM, original)
    assert calls == [1]
    assert "To go on: go [on]" in caplog.text


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_does_not_wait_for_a_blocked_env(tmp_path, presses):
    def block(env):
        (tmp_path / "blocked").touch()
        block_for_ever()

    with job(lambda: train(tmp_path, make_env=lambda *_: Cue(block))) as process:
        wait_until((tmp_path / "blocked").exists)
        for _ in range(presses):
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.3)
        assert exit_code(process, 10) == 130
        assert not live_members(process.pid)
    assert bool(list(tmp_path.glob("*_except"))) == (presses == 1)  # The second does not save.


def test_one_interrupt_that_arrives_twice_still_saves(tmp_path):
    def interrupt(**_):  # As `timeout` does, which signals its child and then the group.
        signal.raise_signal(signal.SIGINT)
        os.killpg(0, signal.SIGINT)

    options = {"steps": 10**9, "eval_interval": 100, "evaluation_hooks": [interrupt]}
    with job(lambda: train(tmp_path, **options)) as process:
        assert exit_code(process) == 130
    assert len(list(tmp_path.glob("*_except"))) == 1


def test_a_suspended_job_is_no_stall(tmp_path):
    def run():
        slow = {"make_env": lambda *_: Cue(lambda env: time.sleep(0.01)), "steps": 300}
        train(tmp_path, stall_timeout=2, **slow)

    with job(run) as process:
        wait_until((tmp_path / "scores.txt").exists)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(3)
        os.kill(process.pid, signal.SIGCONT)  # The supervisor wakes first, and sees no progress.
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGCONT)
        assert exit_code(process) == 0


class Poisoned(Cue):
    def __init__(self, field, value, steps):
        super().__init__()
        self.field, self.value, self.steps = field, value, steps

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.total_steps in self.steps:
            obs, reward = (
                (obs, self.value) if self.field == "reward" else (obs + self.value, reward)
            )
        return obs, reward, *rest


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_stray_non_finite_value_is_reported_and_harmless(tmp_path, backend, field, value, caplog):
    options = {"make_env": lambda *_: Poisoned(field, value, [12]), "eval_interval": 100}
    agent = train(tmp_path, agent=make_agent(backend=backend), **options)
    assert f"Dropped an update for a non-finite {field}" in caplog.text
    assert weights(agent).isfinite().all()
    assert score_steps(tmp_path) == [100, 200]
    agent.load(tmp_path / "200_finish")


def test_persistent_non_finite_values_stop_the_run(tmp_path, backend):
    def make_env(index, test):
        return Poisoned("reward", math.nan, range(101, 10**6))

    options = {"make_env": make_env, "steps": 10**6, "checkpoint_freq": 100, "processes": 1}
    with pytest.raises(WorkerError, match="in a row were dropped for a non-finite reward"):
        train(tmp_path, agent=(agent := make_agent(backend=backend)), **options)
    restored = make_agent()
    restored.load(tmp_path / "100_checkpoint")
    assert torch.equal(weights(restored), weights(agent))


def test_spoilt_weights_never_replace_a_checkpoint(tmp_path):
    def spoil(env, agent, step):
        if step == 150:
            agent.model[0].bias.data.fill_(math.nan)

    with pytest.raises(WorkerError, match="NaN"):
        train(tmp_path, processes=1, checkpoint_freq=100, global_step_hooks=[spoil])
    assert [path.name for path in tmp_path.glob("*_*")] == ["100_checkpoint"]
    assert weights(train(tmp_path, resume=True)).isfinite().all()
