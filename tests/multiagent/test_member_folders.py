"""A run of several agents: its files, resume, hooks and callbacks."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from parallel_games import Meet, Nim, Scribe
from toys import read_table, score_steps, weights

from asyncrl import WorkerError, presets
from asyncrl.callbacks import Callback, RestoreBest
from asyncrl.multiagent import Independent, Team, ZeroSum, train_async
from asyncrl.storage import folders

FIXTURE = Path(__file__).parents[1] / "fixtures/multiagent-run-format-1"


def small(algorithm="a3c", **settings):
    return lambda spaces: presets.make_agent(algorithm, spaces, hidden_sizes=[4], **settings)


def train(folder, players, game=Meet, processes=1, **options):
    options = {"steps": 120, "eval_interval": 40, "eval_n_episodes": 2, **options}
    names = list(players.spaces)
    return train_async(folder, processes, lambda index, test: game(names), players, **options)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def column(folder, name):
    return [float(row[name]) for row in read_table(folder / "scores.txt")]


class Wages(Meet):
    """One step, which pays each player its own action."""

    def step(self, actions):
        return self.result({name: float(action) for name, action in actions.items()}, True)


def take_turns_at_being_good(env, agent, step):
    for name, actions in {"a": (2, 0, 1), "b": (0, 1, 2)}.items():
        agent.members[name].model.bias.data.fill_(actions[(step - 1) // 40])


def test_each_member_has_its_own_scores_and_its_own_best(tmp_path):
    players = Independent(Wages(), lambda _: Scribe())
    train(tmp_path, players, Wages, global_step_hooks=[take_turns_at_being_good])
    assert column(tmp_path, "mean") == [1, 0.5, 1.5]
    for name, means, step in [("a", [2, 0, 1], 40), ("b", [0, 1, 2], 120)]:
        folder, alone = tmp_path / "members" / name, Scribe()
        assert column(folder, "mean") == column(tmp_path, f"{name}/mean") == means
        assert [manifest(folder / "best")[key] for key in ("step", "score")] == [step, 2]
        alone.load(folder)
        assert alone.model.bias == 2
        assert {path.name for path in folder.iterdir()} == {"scores.txt", "best", "120_finish"}


def test_restore_best_gives_back_the_set_that_played_best_together(tmp_path):
    def spoil(env, agent, step):
        agent.members["a"].model.bias.data.fill_(2 if step <= 40 else 0)

    players = Independent(Wages(), lambda _: Scribe())
    train(tmp_path, players, Wages, global_step_hooks=[spoil], callbacks=[RestoreBest()])
    assert players.members["a"].model.bias == 2


def test_a_zero_sum_member_is_scored_against_a_random_player(tmp_path):
    class Higher(Meet):
        def step(self, actions):
            lead = float(actions["a"] - actions["b"])
            return self.result({"a": lead, "b": -lead}, True)

    players = ZeroSum(Higher(), lambda _: Scribe(2))
    train(tmp_path, players, Higher, steps=40, eval_n_episodes=200, successful_score=0.5)
    (a,), (b,) = (column(tmp_path / "members" / name, "mean") for name in "ab")
    assert (a, b) == pytest.approx((1, 1), abs=0.25)  # Against each other, both score 0.
    assert column(tmp_path, "mean") == pytest.approx([(a + b) / 2])
    assert manifest(tmp_path / "members/b/successful")["score"] == b


def test_a_stopped_run_resumes_with_its_replay_and_settings(tmp_path, caplog):
    def make():
        return ZeroSum(Nim(), {"a": small("dqn", replay_start_size=20), "b": small("acer")})

    def interrupt(env, agent, step):
        agent.members["b"].beta = 0.25
        if step == 90:
            os.kill(os.getpid(), signal.SIGKILL)

    first = make()
    with pytest.raises(WorkerError):
        train(tmp_path, first, Nim, global_step_hooks=[interrupt], checkpoint_freq=30)
    alone = small("dqn")(first.spaces["a"])
    alone.load(tmp_path / "members/a/90_except")
    torch.testing.assert_close(weights(alone), weights(first.members["a"]))
    shutil.rmtree(tmp_path / "members/b")

    options = {"steps": 160, "resume": True, "checkpoint_freq": 30, "keep_checkpoints": 1}
    second = train(tmp_path, make(), Nim, processes=2, **options)
    assert second.members["b"].beta == 0.25
    assert len(second.members["a"].replay_buffer) > len(first.members["a"].replay_buffer) + 20
    assert "no saved replay for 'b'" in caplog.text
    assert "for 'a'" not in caplog.text
    for folder in (tmp_path / "members").iterdir():
        assert score_steps(folder) == [40, 80, 120, 160]
        saves = {path.name for path in folder.glob("*_*")}
        assert saves == {path.name for path in tmp_path.glob("*_*")} > {"90_except", "160_finish"}
        assert "90_checkpoint" not in saves

    replay = sorted(tmp_path.glob("members/a/replay/*"))
    third = train(tmp_path, make(), Nim, **options)  # It is complete.
    torch.testing.assert_close(weights(third.members["b"]), weights(second.members["b"]))
    assert sorted(tmp_path.glob("members/a/replay/*")) == replay


def test_what_hooks_and_callbacks_set_reaches_every_teammate(tmp_path):
    class Discount(Callback):
        def on_run_start(self, run):
            run.agent.members["team"].gamma = 0.5

    def hook(env, agent, step):
        agent.members["team"].beta = 0.5
        agent.optimizer.param_groups[0]["lr"] = 0.125
        if step == 120:
            assert {(x.beta, x.gamma) for x in agent._agents.values()} == {(0.5, 0.5)}

    team = Team(Meet("abc"), small())
    train(tmp_path, team, global_step_hooks=[hook], callbacks=[Discount()], step_offset=1)
    member = team.members["team"]
    assert (member.beta, member.optimizer.param_groups[0]["lr"]) == (0.5, 0.125)
    assert column(tmp_path / "members/team", "mean") == column(tmp_path, "mean")
    assert manifest(tmp_path / "members/team/120_finish")["settings"]["beta"] == 0.5


def test_names_stay_text_in_paths_and_tables(tmp_path):
    names = ["../up", "=1+1\t\n", "", "Ann", "ann", 7, "é" * 300]
    train(tmp_path / "run", Independent(Wages(names), lambda _: Scribe()), Wages, steps=40)
    found = {path.name for path in (tmp_path / "run/members").iterdir()}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len({name.casefold() for name in found}) == len(names)
    assert {"%2E%2E%2Fup", "%3D1%2B1%09%0A", "7"} < found
    assert all(column(tmp_path / "run", f"{name}/mean") == [1] for name in found)


def test_a_full_disk_is_reported_and_a_resume_fills_the_folders(tmp_path, monkeypatch):
    write = folders._write_flushed

    def fail(path, content):
        if "members" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="members: No space left"):
        patch.setattr(folders, "_write_flushed", fail)
        train(tmp_path, Independent(Meet(), small()))
    train(tmp_path, Independent(Meet(), small()), resume=True)
    assert score_steps(tmp_path / "members/a") == [40, 80, 120]
    assert manifest(tmp_path / "members/a/120_finish")["step"] == 120


def test_spawned_workers_train_the_shared_weights(tmp_path):
    team = Team(Meet(), small("dqn", replay_start_size=20))
    before = weights(team.members["team"])
    member = train(tmp_path, team, start_method="spawn").members["team"]
    assert len(member.replay_buffer) == 240
    assert not torch.equal(weights(member), before)


def test_format_1_loads_and_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    players = Independent(Wages(), lambda _: Scribe(0))
    players.load(tmp_path)
    assert [int(member.model.bias) for member in players.members.values()] == [1, 2]
    (alone := Scribe(0)).load(tmp_path / "members/b")
    assert alone.model.bias == 2
    train(tmp_path, players, Wages, resume=True, steps=80)
    assert column(tmp_path / "members/b", "mean") == [2, 2]


def test_a_save_that_does_not_fit_changes_nothing(tmp_path):
    players = Independent(Meet("ac"), lambda _: Scribe(0))
    with pytest.raises(ValueError, match="it has no c"):
        players.load(FIXTURE)
    with pytest.raises(ValueError, match=r"single agent. Load it with players.members\["):
        players.load(FIXTURE / "members/a")
    assert players.members["a"].model.bias == 0

    players.save(tmp_path)
    newer = manifest(tmp_path)
    newer["multiagent"]["format"] = 2
    (tmp_path / "manifest.json").write_text(json.dumps(newer))
    with pytest.raises(ValueError, match="upgrade asyncrl"):
        players.load(tmp_path)


def test_a_members_replay_moves_through_the_mirror(tmp_path):
    options = {"mirror": f"file://{tmp_path}/store", "resume": True}
    first = train(tmp_path / "first", Independent(Meet(), small("dqn")), **options)
    players = train(tmp_path / "second", Independent(Meet(), small("dqn")), steps=130, **options)
    assert len(players.members["a"].replay_buffer) > len(first.members["a"].replay_buffer) > 100


def test_a_members_damaged_best_is_replaced(tmp_path):
    def train_wages(**options):
        players = Independent(Wages(), lambda _: Scribe())
        train(tmp_path, players, Wages, global_step_hooks=[take_turns_at_being_good], **options)

    train_wages(steps=40)
    os.truncate(tmp_path / "members/a/best/model.pt", 50)
    train_wages(steps=80, resume=True)
    assert manifest(tmp_path / "members/a/best")["step"] == 80
