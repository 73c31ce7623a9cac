"""Callbacks and hooks that stop a run, in every way of training."""

import json
import re
import runpy
import threading
import time
from pathlib import Path

import pytest
import torch
from dqn_toys import make_dqn
from toys import Cue, Journal, make_agent, read_table, score_steps, train, weights

from asyncrl.callbacks import Budget, Callback, EarlyStopping, History, RestoreBest, StopRun
from asyncrl.experiments import train_agent_with_evaluation

MODES = ["in-process", "async", "synchronous", "actor-learner"]
FOREVER = 10**9


def run(mode, outdir, *callbacks, hooks=(), steps=200, agent=None, **options):
    history = History()
    agent = agent or (make_dqn() if mode == "actor-learner" else make_agent())
    options = {"agent": agent, "steps": steps, "callbacks": [*callbacks, history], **options}
    if mode == "in-process":
        options = {"eval_n_steps": None, "eval_n_episodes": 2, "eval_interval": None, **options}
        train_agent_with_evaluation(env=Cue(), outdir=outdir, step_hooks=hooks, **options)
    else:
        train(outdir, synchronous=mode == "synchronous", global_step_hooks=hooks, **options)
    return history


class Events(Callback):
    every_steps = 30

    def __init__(self):
        self.lock = threading.Lock()  # It cannot be pickled.
        self.order, self.starts, self.steps, self.checkpoints = [], [], [], []

    def on_run_start(self, run):
        self.order.append(("start", run.step))

    def on_episode_start(self, run, start):
        self.starts.append(start)

    def on_steps(self, run, step):
        self.steps.append(step)

    def on_checkpoint(self, run, folder):
        self.checkpoints.append(json.loads((folder / "manifest.json").read_text())["step"])

    def on_run_end(self, run):
        self.order.append(("end", run.step, (run.outdir / "200_finish").exists(), run.cut_short))


@pytest.mark.parametrize("mode", [*MODES, "spawn"])
def test_every_event_arrives(tmp_path, mode):
    events = Events()
    options = {"start_method": "spawn", "processes": 1} if mode == "spawn" else {}
    history = run(mode, tmp_path, events, eval_interval=50, checkpoint_freq=80, **options)
    assert events.order == [("start", 0), ("end", 200, True, False)]
    assert events.steps == [30, 60, 90, 120, 150, 180]
    assert sorted(events.checkpoints) == [80, 160]
    games = [tuple(row.values()) for row in read_table(tmp_path / "episodes.csv")]
    assert [episode[:5] for episode in history.episodes] == games
    starts = [(x.worker, x.step) for x in events.starts if x.step]
    assert sorted(starts) == sorted((x.worker, x.step) for x in history.episodes)
    assert len(events.starts) - len(starts) == (1 if mode in ("in-process", "spawn") else 2)
    rows = [(row["steps"], row["mean"]) for row in read_table(tmp_path / "scores.txt")]
    assert [(x.step, x.mean) for x in history.evaluations] == rows
    assert (len(rows), history.stop_reason) == (4, "the budget of 200 steps is spent")


@pytest.mark.parametrize("mode", MODES)
def test_a_hook_reads_its_step_and_stops_the_run(tmp_path, mode):
    journal = Journal(tmp_path / "journal")

    def hook(env, agent, step):
        last = agent.last_step
        if env.t > 1:
            journal.add(last.reward == (last.action == env.earlier_cue), last.done == (env.t == 10))
        env.earlier_cue = env.cue
        if step == 57:
            raise StopRun("enough")

    history = run(mode, tmp_path, hooks=[hook], steps=FOREVER)
    assert {tuple(line) for line in journal.read()} == {("True", "True")}
    assert history.stop_reason == "enough"
    assert list(tmp_path.glob("57_finish" if mode == "in-process" else "*_finish"))


def test_hooks_of_evaluations_and_of_the_learner_stop_the_run(tmp_path):
    def stop(*_, **__):
        raise StopRun

    options = {"steps": FOREVER, "eval_interval": 50, "evaluation_hooks": [stop], "processes": 1}
    history = run("async", tmp_path / "a", **options)
    assert (score_steps(tmp_path / "a"), history.stop_reason) == ([50], "StopRun was raised")
    agent = make_dqn()
    agent.setup_actor_learner_training(2, optimizer_step_hooks=[stop])
    history = run("actor-learner", tmp_path / "b", agent=agent, steps=FOREVER)
    assert (agent.optim_t, history.stop_reason) == (1, "StopRun was raised")


@pytest.mark.parametrize("mode", MODES)
def test_evaluations_come_by_the_clock(tmp_path, mode):
    class AfterThree(Callback):
        def on_evaluation(self, run, evaluation):
            run.saved["count"] = run.saved.get("count", 0) + 1
            if run.saved["count"] == 3:
                raise StopRun("three")

    history = run(mode, tmp_path, AfterThree(), steps=FOREVER, eval_seconds=0.05)
    steps = score_steps(tmp_path)
    assert steps == sorted(set(steps)) == [x.step for x in history.evaluations]
    assert history.evaluations[2].elapsed >= 0.1
    assert (tmp_path / "best/model.pt").exists()


def test_timed_evaluations_fall_between_the_multiples(tmp_path):
    hooks = [lambda env, agent, step: step in (25, 50) and time.sleep(0.03)]
    run("async", tmp_path, hooks=hooks, processes=1, eval_interval=50, eval_seconds=0.02)
    steps = score_steps(tmp_path)
    assert steps == sorted(set(steps))
    assert {25, 50, 100, 150, 200} <= set(steps)


@pytest.mark.parametrize("mode", MODES)
def test_a_budget_of_steps_is_exact(tmp_path, mode):
    run(mode, tmp_path, Budget(steps=123), steps=FOREVER, eval_interval=41)
    assert (tmp_path / "123_finish").exists()
    assert score_steps(tmp_path) == [41, 82, 123]


@pytest.mark.parametrize("mode", MODES)
def test_a_spent_budget_stays_spent(tmp_path, mode):
    options = {"steps": FOREVER, "resume": True}
    history = run(mode, tmp_path, Budget(episodes=7), **options)
    assert len(history.episodes) == 7 if mode == "in-process" else len(history.episodes) >= 7
    saves = list(tmp_path.glob("*_finish"))
    again = run(mode, tmp_path, Budget(episodes=7), **options)
    assert (again.episodes, list(tmp_path.glob("*_finish"))) == ([], saves)
    assert again.stop_reason == history.stop_reason == "the budget of 7 episodes is spent"


def test_a_budget_of_seconds_and_a_timed_callback(tmp_path):
    class Clock(Callback):
        every_seconds = 0.125

        def on_seconds(self, run):
            periods.append(run.elapsed // 0.125)

    periods = []
    history = run("async", tmp_path, Clock(), Budget(seconds=0.4), steps=FOREVER)
    assert history.stop_reason == "the budget of 0.4 seconds is spent"
    assert history.progress[-1]["elapsed"] >= 0.4
    assert periods[0] >= 1
    assert periods[-1] >= 3
    assert len(periods) <= periods[-1]


@pytest.mark.parametrize("mode", ["in-process", "async"])
def test_a_callback_that_raises_ends_the_run_with_a_save(tmp_path, mode):
    class Broken(Callback):
        def on_episode_end(self, run, episode):
            raise KeyError("mine")

    agent, loaded, history = make_agent(), make_agent(), History()
    start = weights(agent)
    with pytest.raises(KeyError, match="mine"):
        run(mode, tmp_path, Broken(), history, agent=agent, steps=FOREVER)
    (save,) = tmp_path.glob("*_except")
    loaded.load(save)
    assert torch.equal(weights(loaded), weights(agent))
    assert not torch.equal(weights(agent), start)
    assert history.stop_reason == "it failed with KeyError: 'mine'"


def test_what_cannot_be_saved_fails_the_run_but_not_its_save(tmp_path):
    class Hoarder(Callback):
        def on_run_start(self, run):
            run.saved["thing"] = object()

    with pytest.raises(TypeError, match=r"Cannot save callbacks\.Hoarder-1\.thing"):
        run("async", tmp_path, Hoarder(), step_offset=10)
    assert (tmp_path / "10_except/model.pt").exists()


@pytest.mark.parametrize("mode", ["async", "synchronous"])
@pytest.mark.parametrize("event", ["on_run_start", "on_episode_end"])
def test_what_a_callback_sets_reaches_the_workers(tmp_path, mode, event):
    anneal = Callback()
    setattr(anneal, event, lambda run, *_: setattr(run.agent, "beta", 0.5))

    def make_env(index, test):  # No hook, since workers with hooks share settings anyway.
        return Cue(lambda env: agent.beta == 0.5 and env.t == 10 and journal.add(index))

    class UntilSeen(Callback):
        def on_episode_end(self, run, episode):
            if len({line[0] for line in journal.read()}) == 2:
                raise StopRun("both")

    agent, journal = make_agent(), Journal(tmp_path / "journal")
    callbacks = anneal, UntilSeen(), Budget(seconds=60)
    history = run(mode, tmp_path, *callbacks, agent=agent, make_env=make_env, steps=FOREVER)
    assert history.stop_reason == "both"


class Untimed(Callback):
    def on_steps(self, run, step):
        raise StopRun


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"callbacks": History()}, "pass a list"),
        (lambda: {"callbacks": [History]}, "not an instance"),
        (lambda: {"callbacks": [Untimed()]}, "set its every_steps"),
        (lambda: {"callbacks": [Budget()]}, "no limit"),
        (lambda: {"callbacks": [Budget(episodes=0)]}, "episodes is 0"),
        (lambda: {"callbacks": [EarlyStopping()]}, "threshold or patience"),
        (lambda: {"callbacks": [EarlyStopping(90, metric="success_rate")]}, "from 0 to 1"),
        (lambda: {"callbacks": [EarlyStopping(1, by="evaluation")]}, "no evaluations"),
        (lambda: {"callbacks": [RestoreBest()]}, "Set eval_interval"),
        (lambda: {"callbacks": [RestoreBest("luck")]}, "by is 'luck'"),
        (lambda: {"eval_seconds": 0}, "eval_seconds is 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(tmp_path / "run", **options())
    assert not (tmp_path / "run").exists()


def test_the_program_in_the_docs_stops_early(tmp_path, monkeypatch, capsys):
    page = Path(__file__).parents[2] / "docs/callbacks.md"
    (tmp_path / "first.py").write_text(re.search(r"```python\n(.*?)```", page.read_text(), re.S)[1])
    monkeypatch.chdir(tmp_path)
    runpy.run_path("first.py", run_name="__main__")
    *records, last = capsys.readouterr().out.splitlines()
    assert "a record of" in records[-1]
    assert "has reached the threshold of 100" in last


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["_on_step"], "use on_steps"),
        (["on_run_start", "on_episode_ended"], "use on_episode_end"),
        (["on_training_end"], "use one of on_run_start"),
    ],
)
def test_a_method_that_is_no_event_is_refused(tmp_path, names, message):
    def callback(*names):
        return type("Mine", (Callback,), dict.fromkeys(names, lambda *_: None))()

    with pytest.raises(ValueError, match=f"Mine.{names[-1]} would never be called; {message}"):
        run("in-process", tmp_path, callback(*names))
    assert run("in-process", tmp_path, callback("on_episode_end", "on_goal"), steps=10).episodes


def test_a_make_env_without_index_and_test_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"a function of \(index, test\)"):
        run("async", tmp_path, make_env=lambda: Cue())
