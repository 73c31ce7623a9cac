import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from processes import exit_code, job, wait_until
from toys import Cue, Journal, make_agent, mlp, read_table, score_steps, train, weights

from asyncrl.experiments import LinearInterpolationHook
from asyncrl.storage import folders


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def saves(outdir):
    return sorted(path.name for path in outdir.glob("[0-9]*_*"))


def test_checkpoints_by_steps_keep_the_last_few(tmp_path):
    train(tmp_path, processes=1, steps=550, checkpoint_freq=100, keep_checkpoints=2)
    assert saves(tmp_path) == ["400_checkpoint", "500_checkpoint", "550_finish"]
    run = manifest(tmp_path / "500_checkpoint")["run"]
    assert (run["episodes"], run["settings"]["steps"]) == (50, 550)


def test_checkpoints_by_time(tmp_path):
    slow = {"make_env": lambda *_: Cue(lambda env: time.sleep(0.01)), "processes": 1}
    train(tmp_path, steps=100, checkpoint_seconds=0.1, **slow)
    assert len(list(tmp_path.glob("*_checkpoint"))) == 3


def test_everything_goes_on_from_the_checkpoint_in_a_new_process(tmp_path):
    journal = Journal(tmp_path / "journal")

    def set_rate(env, agent, value):
        agent.optimizer.param_groups[0]["lr"] = value

    def note(env, agent, step):
        journal.add(step, agent.optimizer.param_groups[0]["lr"])
        if step == 700 and journal.first_time():
            wait_until(lambda: 600 in score_steps(tmp_path))
            os.killpg(0, signal.SIGKILL)

    class Worse(Cue):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - 100, *rest

    hooks = [LinearInterpolationHook(1000, 0.01, 0, set_rate), note]
    options = {"steps": 1000, "eval_interval": 100, "checkpoint_freq": 500, "resume": True}
    with job(lambda: train(tmp_path, processes=1, global_step_hooks=hooks, **options)) as process:
        assert exit_code(process) == -9
    best, early_rows = manifest(tmp_path / "best"), read_table(tmp_path / "scores.txt")[:5]
    journal.path.write_text("")

    worse = {"make_env": lambda index, test: Worse() if test else Cue(), "processes": 3}
    agent = train(tmp_path, global_step_hooks=hooks, **worse, **options)
    rates = {int(step): float(rate) for step, rate in journal.read()}
    assert sorted(rates) == list(range(501, 1001))
    assert rates[501] == pytest.approx(0.01 * 499 / 999)
    rows = read_table(tmp_path / "scores.txt")
    assert [row["steps"] for row in rows] == list(range(100, 1001, 100))
    assert rows[:5] == early_rows
    assert all(rows[5][name] > rows[4][name] for name in ("elapsed", "episodes"))
    assert manifest(tmp_path / "best") == best
    assert 197 <= agent.optimizer.state[agent.model[0].weight]["step"] <= 200
    games = read_table(tmp_path / "episodes.csv")
    assert len({game["step"] for game in games}) == len(games)
    assert len(games) == manifest(tmp_path / "1000_finish")["run"]["episodes"]


def test_a_finished_run_is_left_alone_or_extended(tmp_path):
    first = train(tmp_path, eval_interval=100, resume=True)
    again = train(tmp_path, eval_interval=100, resume=True, make_env=lambda *_: 1 / 0)
    assert torch.equal(weights(again), weights(first))
    train(tmp_path, eval_interval=100, resume=True, steps=400)
    assert score_steps(tmp_path) == [100, 200, 300, 400]
    assert saves(tmp_path) == ["200_finish", "400_finish"]
    (tmp_path / "400_finish").rename(tmp_path / "400_except")
    with pytest.raises(ValueError, match="steps is 300"):
        train(tmp_path, resume=True, steps=300)


def test_a_successful_run_is_complete(tmp_path):
    options = {"eval_interval": 100, "successful_score": 0, "resume": True}
    train(tmp_path, **options)
    train(tmp_path, make_env=lambda *_: 1 / 0, **options)
    assert score_steps(tmp_path) == [100]


def test_a_second_trainer_is_refused(tmp_path):
    with job(lambda: train(tmp_path, steps=10**9)):
        wait_until((tmp_path / "scores.txt").exists)
        with pytest.raises(ValueError, match="Another trainer is using"):
            train(tmp_path, resume=True)


def test_a_kill_in_the_second_save_leaves_the_first(tmp_path):
    def run():
        write = folders._write_flushed

        def write_half(path, content):
            if "200_checkpoint" in str(path) and path.name == "optimizer.pt":
                write(path, content[: len(content) // 2])
                os.killpg(0, signal.SIGKILL)
            write(path, content)

        folders._write_flushed = write_half
        train(tmp_path, processes=1, steps=10**6, checkpoint_freq=100)

    with job(run) as process:
        assert exit_code(process) == -9
    assert saves(tmp_path) == ["100_checkpoint"]
    agent = train(tmp_path, processes=1, resume=True, steps=150)
    assert agent.optimizer.state[agent.model[0].weight]["step"] == 30
    assert not list(tmp_path.glob(".*checkpoint*"))


def test_a_kill_between_the_renames_of_best_loses_nothing(tmp_path):
    train(tmp_path, eval_interval=100)
    best = manifest(tmp_path / "best")
    (tmp_path / "best").rename(tmp_path / ".best.asyncrl-old")
    make_agent().load(tmp_path / "best")
    train(tmp_path, resume=True, steps=210)
    assert manifest(tmp_path / "best") == best


@pytest.mark.parametrize("space_returns", [False, True])
def test_a_disk_that_takes_no_more_loses_no_checkpoint(tmp_path, space_returns):
    def limit_disk(env, agent, step):
        if step == 150:
            wait_until((tmp_path / "100_checkpoint").exists)
            resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (200, resource.RLIM_INFINITY))
        if step == 290:
            time.sleep(0.5)
            if space_returns:
                resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    options = {"steps": 300, "eval_interval": 50, "checkpoint_freq": 100, "processes": 1}

    def run():
        try:
            train(tmp_path, global_step_hooks=[limit_disk], **options)
        except OSError as error:
            os._exit(7 if "Earlier checkpoints are intact" in str(error) else 8)

    with job(run) as process:
        assert exit_code(process) == (0 if space_returns else 7)
    assert space_returns or saves(tmp_path) == ["100_checkpoint"]
    train(tmp_path, resume=True, **options)
    assert score_steps(tmp_path) == [50, 100, 150, 200, 250, 300]
    assert [game["step"] for game in read_table(tmp_path / "episodes.csv")] == [*range(10, 301, 10)]
    steps = [row["step"] for row in read_table(tmp_path / "progress.csv")]
    assert (steps, steps[-1]) == (sorted(set(steps)), 300)


def test_a_damaged_checkpoint_is_skipped_but_not_all_of_them(tmp_path, caplog):
    def flip_a_bit(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    train(tmp_path, processes=1, steps=150, checkpoint_freq=100)
    flip_a_bit(tmp_path / "150_finish/model.pt")
    agent = train(tmp_path, processes=1, steps=120, resume=True)
    assert "150_finish/model.pt is damaged" in caplog.text
    assert agent.optimizer.state[agent.model[0].weight]["step"] == 24
    for name in ("100_checkpoint", "120_finish"):
        flip_a_bit(tmp_path / name / "optimizer.pt")
    with pytest.raises(ValueError, match=r"No checkpoint in .* is whole"):
        train(tmp_path, resume=True)


def test_another_model_cannot_resume_a_run(tmp_path):
    train(tmp_path)
    with pytest.raises(ValueError, match="does not fit"):
        train(tmp_path, agent=make_agent(mlp(width=3)), resume=True, steps=400)


def test_a_format_1_run_resumes_whole(tmp_path):
    """The fixture stopped at step 100, in the middle of its second evaluation."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-format-1", tmp_path / "run")
    (first_row,) = read_table(tmp_path / "run/scores.txt")
    agent = make_agent(mlp(width=4))
    train(tmp_path / "run", agent=agent, processes=1, steps=150, eval_interval=50, resume=True)
    rows = read_table(tmp_path / "run/scores.txt")
    assert rows[0] == first_row
    assert [(row["steps"], row["episodes"]) for row in rows] == [(50, 5), (100, 10), (150, 15)]
    assert agent.optimizer.state[agent.model[0].weight]["step"] == 30
    assert agent.metadata == {"task": "Cue"}
    assert len(read_table(tmp_path / "run/episodes.csv")) == 15
    assert read_table(tmp_path / "run/progress.csv")[-1]["step"] == 150


def test_what_a_hook_set_once_outlasts_resumes_but_other_settings_are_the_callers(tmp_path):
    train(
        tmp_path,
        global_step_hooks=[lambda _, agent, step: step == 9 and setattr(agent, "beta", 0.3)],
    )
    for steps in (300, 400):
        agent = train(tmp_path, agent=make_agent(gamma=0.5), resume=True, steps=steps)
        assert (agent.beta, agent.gamma) == (0.3, 0.5)


def test_one_save_is_not_mistaken_for_a_run(tmp_path):
    train(tmp_path)
    with pytest.raises(ValueError, match="is one save; name its run's folder"):
        train(tmp_path / "200_finish", resume=True)
