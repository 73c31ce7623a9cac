"""The score that is reported is one that the weights earn."""

import json
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import Cue, read_table, train

from asyncrl import Learner
from asyncrl.__main__ import main
from asyncrl.callbacks import Episode, History, RestoreBest
from asyncrl.experiments import eval_performance
from asyncrl.presets import make_agent

BLANK = np.ones(1, np.float32)


class ShortCorridor(gym.Env):
    """Sutton and Barto's example 13.1. Every state looks alike, and the second swaps the actions.

    The best policy goes right 59% of the time, and is worth -11.6. No greedy one ever arrives.
    """

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return BLANK, {}

    def step(self, action):
        self.place = max(self.place + (1 if (action == 1) != (self.place == 1) else -1), 0)
        return BLANK, -1.0, self.place == 3, False, {}


class CoinFlip(ShortCorridor):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return BLANK, {}

    def step(self, action):
        return BLANK, float(self.np_random.integers(2)), True, False, {}


class Blind(Cue):
    def _show(self):
        return super()._show() * np.nan


class GoesBlind(Cue):
    def _show(self):
        return super()._show() * (np.nan if self.t else 1)


def run(line, capsys):
    main(line.split())
    return capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "impala"])
def test_a_policy_that_must_be_random_is_judged_saved_and_played_so(tmp_path, capsys, algorithm):
    env, folder = "test_true_scores:ShortCorridor", tmp_path / "run"
    learner = Learner(algorithm, env, max_episode_len=200, outdir=folder)
    learner.learn(600, [RestoreBest()], workers=1, eval_interval=300, verbose=False)
    assert min(row["mean"] for row in read_table(folder / "scores.txt")) > -40
    learner.save(tmp_path / "policy")
    for path in (folder, tmp_path / "policy"):
        assert set(Learner.load(path).predict([BLANK] * 100)) == {0, 1}
        assert json.loads(run(f"eval {path} --json", capsys))["mean"] > -25
    assert len(set(learner.predict([BLANK] * 100, deterministic=True))) == 1
    assert json.loads(run(f"eval {folder} --json --no-sample --episodes 1", capsys))["mean"] == -200


def test_the_likeliest_action_is_kept_where_it_is_better():
    learner = Learner("a3c", Cue, gamma=0, beta=1.0, lr=0.003, scale_rewards=False)
    history = learner.learn(3000, workers=1, eval_interval=3000, verbose=False)
    assert np.mean([x.score for x in history.episodes[-50:]]) < 9
    assert history.evaluations[-1].mean == 10
    assert set(learner.predict([[1, 0]] * 100)) == {0}


def test_an_agent_that_no_run_has_evaluated_finds_its_way_too():
    agent = make_agent("a3c", ShortCorridor())
    assert eval_performance(ShortCorridor(), agent, None, 20, 200)["mean"] > -40


def test_the_best_score_comes_from_fresh_games(tmp_path, capsys):
    flags = "--steps 400 --eval-interval 4 --eval-episodes 20 --mode in-process"
    out = run(f"train a3c test_true_scores:CoinFlip {flags} --outdir {tmp_path}", capsys)
    means = [row["mean"] for row in read_table(tmp_path / "scores.txt")]
    assert max(means) >= 0.7
    assert np.mean(means) == pytest.approx(0.5, abs=0.035)  # The better of two would be 0.56.
    assert float(re.search(r"mean score (?:of|was) ([\d.]*\d)", out)[1]) == pytest.approx(
        0.5, abs=0.15
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "interval"),
    [
        ("a3c", Blind, None),
        ("a3c", GoesBlind, 20),
        ("impala", GoesBlind, None),
        ("dqn", Blind, 20),
        ("dqn", GoesBlind, None),
    ],
)
def test_a_short_run_that_sees_only_nan_fails(tmp_path, algorithm, env, interval):
    options = {"agent": make_agent(algorithm, Cue()), "eval_interval": interval, "processes": 4}
    with pytest.raises(Exception, match="NaN"):
        train(tmp_path, make_env=lambda *_: env(), steps=40, **options)


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "impala", "dqn"])
def test_box_actions_prefer_ten_in_thirty_steps_to_one_now(algorithm):
    assert 10 * Learner(algorithm, "Pendulum-v1").agent.gamma ** 30 > 7


def test_an_interrupt_keeps_the_temporary_folder_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = "import asyncrl; asyncrl.Learner('a3c', 'CartPole-v1').learn(1e9, eval_interval=200)"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as p:
        next(line for line in p.stderr if "mean score" in line)
        p.send_signal(signal.SIGINT)
        saved = Path(re.search(r"Saved (\S+)\.", p.stderr.read())[1])
    assert Learner.load(saved.parent).steps == int(saved.name.partition("_")[0])


def test_a_history_holds_many_games_in_little_memory():
    history = History()
    tracemalloc.start()
    for step in range(20_000):
        history.on_episode_end(None, Episode(step, step / 7, 0, 1.0, 1, None, {}))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20 * 20_000
    assert [x.step for x in history.episodes] == list(range(20_000))
