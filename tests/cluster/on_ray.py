"""Real Ray nodes. To run these directly: scripts/isolated .venv/bin/pytest THIS_FILE."""

import collections
import json
import os
import signal
import socket
import subprocess
import sys
import time

import gymnasium as gym
import pytest
import torch
from ray_nodes import ADDRESS
from toys import Cue, Journal, make_acer, read_table, train

import asyncrl
from asyncrl import Learner, WorkerError, presets
from asyncrl.callbacks import Callback, StopRun
from asyncrl.experiments import eval_performance

pytest_plugins = ["ray_fixtures"]


def test_an_embedded_ray_stays_on_loopback_and_trades_runs_with_one_machine(tmp_path):
    class Listeners(Callback):
        def on_run_start(self, run):
            lines = subprocess.check_output(["ss", "-Hltun"], text=True).splitlines()
            self.hosts = {line.split()[4].rpartition(":")[0] for line in lines}

    def hook(env, agent, step):
        assert os.environ["HOME"] == home
        journal.add(step)
        agent.optimizer.param_groups[0]["lr"] = 0.01 if step < 1900 else 0.005

    def run(steps, **options):
        agent = make_acer(gamma=0.5, act_deterministically=True)
        options |= {"eval_interval": 500, "global_step_hooks": [hook], "checkpoint_freq": 700}
        return train(tmp_path / "run", agent=agent, steps=steps, resume=True, **options)

    journal, home, listeners = Journal(tmp_path / "steps"), os.environ["HOME"], Listeners()
    run(20)
    agent = run(2000, ray="local", callbacks=[listeners])
    assert listeners.hosts and listeners.hosts <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    assert eval_performance(Cue(), agent, None, 5)["mean"] == 10
    saved = torch.load(tmp_path / "run/2000_finish/optimizer.pt")
    assert saved["param_groups"][0]["lr"] == 0.005
    assert torch.load(tmp_path / "run/1400_checkpoint/optimizer.pt")["state"][0]["step"] > 100
    assert list((tmp_path / "run/replay").iterdir())
    run(2500)
    assert sorted(int(step) for (step,) in journal.read()) == list(range(1, 2501))
    rows = read_table(tmp_path / "run/scores.txt")
    assert [row["steps"] for row in rows] == [500, 1000, 1500, 2000, 2500]
    assert rows[3]["average_value"] > 0


def test_ape_x_takes_every_cpu_and_an_actors_error_ends_the_run(tmp_path, cluster):
    """It comes before any node is killed, since Ray counts a dead one's CPU for a while."""

    def hook(env, agent, step):
        journal.add(agent.process_idx, agent.explorer.compute_epsilon(0))
        if step > 2500:
            raise KeyError("too far")

    journal = Journal(tmp_path / "epsilons")
    learner = Learner("dqn", Cue, outdir=tmp_path / "run", gamma=0.5, prioritized=True, lr=0.01)
    with pytest.raises(WorkerError, match=r"(?s)Actor \d raised.*too far"):
        learner.learn(10**6, hooks=[hook], ray=ADDRESS, max_restarts=0, eval_seconds=0.2)
    assert {(int(i), float(x)) for i, x in journal.read()} == {(0, 0.4), (1, 0.4**8)}
    assert learner.evaluate(5)["mean"] == 10
    assert read_table(tmp_path / "run/scores.txt")
    (save,) = (tmp_path / "run").glob("*_except")
    assert json.loads((save / "manifest.json").read_text())["step"] > 2500


class Mayhem(Callback):
    """Kills a node early, and the learner next. Later a node joins. Then it waits for a score."""

    every_seconds = 0.2

    def __init__(self, cluster):
        self.cluster, self.stage, self.workers, self.scores = cluster, 0, set(), []

    def on_episode_end(self, run, episode):
        self.workers.add(episode.worker)

    def on_evaluation(self, run, evaluation):
        self.scores += [evaluation.mean] * (self.stage > 0)

    def on_seconds(self, run):
        if self.stage == 0 and len(self.workers) == 2:
            self.cluster.kill_node()
            self.stage, self.killed_at = 1, run.step
        elif self.stage == 1 and run.step > self.killed_at + 2000:
            (learner,) = [x for x in torch.multiprocessing.active_children() if x.name[-1] == "1"]
            os.kill(learner.pid, signal.SIGKILL)
            self.cluster.add_node()
            self.stage, self.joined_at = 2, run.step
        elif self.stage == 2 and run.step > self.joined_at + 2000:
            self.stage, self.workers = 3, set()
        elif self.stage == 3 and len(self.workers) == 2 and max(self.scores, default=0) >= 475:
            raise StopRun("solved")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["impala", "dqn"])
def test_cartpole_is_solved_across_nodes_that_come_and_go(tmp_path, cluster, caplog, algorithm):
    settings = {"prioritized": True} if algorithm == "dqn" else {}
    learner = Learner(algorithm, "CartPole-v1", outdir=tmp_path, **settings)
    history = learner.learn(10**7, [Mayhem(cluster)], ray=ADDRESS, workers=2, eval_interval=5000)
    assert history.stop_reason == "solved"
    assert "was lost" in caplog.text
    assert "The learner was killed by SIGKILL" in caplog.text
    steps = [row["steps"] for row in read_table(tmp_path / "scores.txt")]
    assert steps == [5000 * (i + 1) for i in range(len(steps))]
    assert Learner.load(tmp_path).evaluate(20)["mean"] > 400
    assert max(row["policy_lag"] for row in history.progress if row["policy_lag"] > 0) < 1000
    first = next(x for x in history.evaluations if x.mean >= 475)
    print(f"{algorithm} scored {first.mean} at step {first.step}, after {first.elapsed:.0f} s")


def refusal(tmp_path, **options):
    agent = presets.make_agent("impala", Cue())
    with pytest.raises(ValueError) as caught:
        train(tmp_path / "run", agent=agent, **{"ray": ADDRESS, **options})
    assert not (tmp_path / "run").exists()
    return str(caught.value)


def test_what_cannot_work_is_refused(tmp_path, cluster, monkeypatch):
    assert "Cannot reach Ray at 127.0.0.1:9" in refusal(tmp_path, ray="127.0.0.1:9")
    monkeypatch.setattr("asyncrl.experiments.cluster.actor_pool._SECONDS_FOR_NODES", 0)
    assert "50 actors need a CPU each" in refusal(tmp_path, processes=50)
    monkeypatch.setattr(asyncrl, "__version__", "9.9")
    assert "but this is 9.9" in refusal(tmp_path)


@pytest.mark.slow
def test_the_slower_refusals(tmp_path, cluster, monkeypatch):
    def timed(**options):
        start = time.monotonic()
        message = refusal(tmp_path, **options)
        print(f"{time.monotonic() - start:.0f} s: {message}")
        return message

    class Wide(Cue):
        def __init__(self):
            super().__init__()
            self.action_space = gym.spaces.Discrete(9)

    assert "50 actors" in timed(processes=50)
    assert "action space" in timed(make_env=lambda *_: Wide())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "has not answered" in timed(ray=f"127.0.0.1:{silent.getsockname()[1]}")
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "wrong")
        assert "Cannot join" in timed()
    version = collections.namedtuple("version", "major minor micro")(*sys.version_info[:2], 99)
    monkeypatch.setattr(sys, "version_info", version)
    assert "same Ray and Python" in timed()
