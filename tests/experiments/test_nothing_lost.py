"""A run survives hangs, damage and failed writes, and a false start leaves nothing in the way."""

import ctypes
import json
import os
import shutil
import signal
import threading
import time

import pytest
from dqn_toys import MODES, make_dqn, train_dqn
from processes import exit_code, job, live_members, wait_until
from toys import Cue, Journal, make_acer, make_agent, train

from asyncrl import Learner, WorkerError
from asyncrl.__main__ import main
from asyncrl.callbacks import Callback


def sleep():
    time.sleep(1000)


def sleep_through_exceptions():
    while True:
        try:
            sleep()
        except BaseException:
            continue


def deadlock_in_native_code():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


@pytest.mark.parametrize(
    ("hang", "number", "code"),
    [
        (sleep, signal.SIGTERM, -15),
        (sleep, signal.SIGINT, 130),
        (sleep_through_exceptions, signal.SIGTERM, 143),
        (deadlock_in_native_code, signal.SIGTERM, 143),
    ],
)
def test_a_signal_saves_an_in_process_run_whose_env_hangs(tmp_path, hang, number, code):
    def on_step(env):
        if env.total_steps == 50:
            (tmp_path / "hung").touch()
            hang()

    def run():
        train_dqn("in-process", tmp_path / "run", make_agent(), lambda: Cue(on_step))

    with job(run) as process:
        wait_until((tmp_path / "hung").exists)
        time.sleep(0.1)
        os.kill(process.pid, number)
        assert exit_code(process, 15) == code
    train_dqn("in-process", tmp_path / "run", make_agent(), resume=True)
    assert (tmp_path / "run/50_except").exists()
    assert (tmp_path / "run/200_finish").exists()


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("make", [make_agent, make_acer, make_dqn])
@pytest.mark.parametrize("mode", MODES)
def test_the_same_call_works_once_an_env_is_mended(tmp_path, mode, make, step):
    def fail(env):
        return env.total_steps == step and 1 / 0

    with pytest.raises((WorkerError, ZeroDivisionError)):
        train_dqn(mode, tmp_path, make(), lambda: Cue(fail))
    train_dqn(mode, tmp_path, make(), steps=30)
    assert [path.name for path in tmp_path.glob("[0-9]*")] == ["30_finish"]


def test_the_same_command_works_once_an_env_is_mended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mended_env.py").write_text(
        "import toys\ndef make():\n    return toys.Cue(lambda env: open('mended').close())"
    )
    command = ["train", "a3c", "mended_env:make", "--steps", "40", "--outdir", "run"]
    with pytest.raises(SystemExit, match="mended"):
        main(command)
    (tmp_path / "mended").touch()
    main(command)
    assert (tmp_path / "run/40_finish").exists()


@pytest.mark.parametrize("lost", ["model.pt", "manifest.json", None])
def test_the_next_evaluation_replaces_a_lost_best(tmp_path, lost, caplog):
    class Worse(Cue):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - 100, *rest

    train(tmp_path, eval_interval=100)
    if lost:
        os.truncate(tmp_path / "best" / lost, 50)
    else:
        shutil.rmtree(tmp_path / "best")
    train(tmp_path, eval_interval=100, steps=300, resume=True, make_env=lambda *_: Worse())
    assert "has lost best/" in caplog.text
    assert json.loads((tmp_path / "best/manifest.json").read_text())["step"] == 300
    make_agent().load(tmp_path / "best")


@pytest.mark.parametrize("failing_write", [1, 3])
def test_a_failed_write_of_replay_is_made_up_for(tmp_path, monkeypatch, failing_write):
    writes, fsync = [], os.fsync

    def fail_once(descriptor):
        if ".npz" in (path := os.readlink(f"/proc/self/fd/{descriptor}")) and "transitions" in path:
            writes.append(descriptor)
            if len(writes) == failing_write:
                raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    first = train_dqn("in-process", tmp_path, make_dqn(), steps=250, checkpoint_freq=100)
    assert len(first.replay_buffer) == 250
    assert len(writes) >= failing_write
    again = train_dqn("in-process", tmp_path, make_dqn(), steps=260, resume=True)
    assert len(again.replay_buffer) == 260


@pytest.mark.parametrize("algorithm", ["impala", "dqn"])
def test_without_pwrite_a_learner_process_is_refused_at_the_start(tmp_path, monkeypatch, algorithm):
    monkeypatch.delattr(os, "pwrite")  # As on Windows.
    learner = Learner(algorithm, Cue, outdir=tmp_path / "run")
    with pytest.raises(ValueError, match=r"Windows.*in-process"):
        learner.learn(50, workers=1)
    assert not (tmp_path / "run").exists()
    learner.learn(50, mode="in-process")


def test_no_worker_is_forked_beside_a_thread(tmp_path):
    forks, crashes = Journal(tmp_path / "forks"), Journal(tmp_path / "crashes")

    class Tracker(Callback):
        def on_run_start(self, run):
            threading.Thread(target=sleep, daemon=True).start()

    def crash(env, agent, step):
        if step in (120, 160):
            crashes.add(step)
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        os.register_at_fork(before=lambda: forks.add(threading.active_count()))
        threaded = {"mirror": f"file://{tmp_path}/store", "callbacks": [Tracker()]}
        options = {"checkpoint_freq": 50, "max_restarts": 2, "global_step_hooks": [crash]}
        train(tmp_path / "run", processes=1, **threaded, **options)

    with job(run) as process:
        assert exit_code(process) == 0
        assert not live_members(process.pid)
    assert len(crashes.read()) == 2
    assert {count for (count,) in forks.read()} == {"1"}
