"""Real studies, of runs that take a few steps."""

import json
import logging
import os
import shlex
import shutil
import signal
import tomllib
from pathlib import Path

import pytest
import torch
from processes import exit_code, happens, job, live_members, wait_until
from study_toys import QUICK, Pays

from asyncrl.agents import A3C
from asyncrl.cli.main import main
from asyncrl.study import run_study
from asyncrl.study.folder import planned_runs

PAYS = f"study_toys:Pays {QUICK}"
TOKEN = "hunter2-hunter2"


def found(pattern, folder="s"):
    return sorted(Path(folder).glob(f"*/*/*/{pattern}"))


def stamps():
    return {path: path.stat().st_mtime_ns for path in found("final.json")}


def settings(folder):
    return tomllib.loads(Path(folder, "run.toml").read_text())


def held_study(runs):
    Path("flag").touch()
    words = f"study a3c {PAYS} --hook study_toys:hold --checkpoint-freq 20 --cores 2 --outdir s"
    return f"{words} --seeds {runs // 2} --vary env_args.pay=1,2"


def wait_for_two_held_runs():
    def held():
        return [x for x in found("20_checkpoint") if not (x.parent / "final.json").exists()]

    wait_until(lambda: len(found("final.json")) == 4 and len(held()) == 2)


def test_a_killed_study_goes_on_and_does_nothing_twice(cli):
    command = held_study(12)
    with job(lambda: main(shlex.split(command))) as process:
        wait_for_two_held_runs()
        assert "Another study is using" in cli(command, fails=True)
        os.kill(process.pid, signal.SIGKILL)
        assert happens(lambda: not live_members(process.pid), 10)
    before = stamps()
    Path("flag").unlink()
    cli(command)
    assert len(before) == 4 and len(stamps()) == 12 and before.items() < stamps().items()
    assert Path("starts").read_text() == "x" * 12  # The cut runs went on from their checkpoints.


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), pytest.param(os.kill, signal.SIGTERM, marks=pytest.mark.slow)],
)
def test_a_signal_saves_each_run_and_says_how_to_go_on(cli, send, number):
    command = "study a3c,dqn study_toys:Pays --steps 1e8 --seeds 2 --cores 2 --outdir s"

    def study():
        logging.getLogger("asyncrl").addHandler(logging.FileHandler("log"))
        main(shlex.split(command))

    with job(study) as process:
        wait_until(lambda: sum(x.stat().st_size > 99 for x in found("episodes.csv")) == 2)
        send(process.pid, number)
        assert exit_code(process) in (130, -signal.SIGTERM)
        assert not live_members(process.pid)
    assert len(found("*_except")) == len(found("run.toml")) == 2 and not found("failed.txt")
    assert f"To go on: asyncrl {command}" in Path("log").read_text()


def test_more_adds_only_what_is_missing_and_a_change_is_refused(cli):
    cli(f"study a3c {PAYS} --seed 0 --env-arg pay=3 --outdir s")
    before = stamps()
    more = f"study a3c {PAYS} --seeds 0,7 --vary env_args.pay=3.0,5 --outdir s"
    table = cli(f"{more} --keep-checkpoints 1")
    assert len(stamps()) == 4 and before.items() < stamps().items()
    assert "pay=3  a3c  " in table and "pay=5  a3c  " in table
    assert "steps=40, not steps=41" in cli(f"{more} --steps 41", fails=True)
    other = f"study a3c {PAYS} --vary env_args.pay=8,9 --lr 0.1 --outdir s"
    assert "the default lr, not lr=0.1" in cli(other, fails=True)
    assert len(planned_runs(Path("s"))) == 4
    assert "Mean score: 5" in cli("eval s/study_toys-Pays/a3c,env_args.pay=5/seed7 --episodes 2")


def test_a_failed_run_stops_no_other_and_shows_no_credential(cli, caplog):
    command = f"study a3c {PAYS} --seeds 1 --mode in-process --env-arg api_token={TOKEN} --outdir s"
    said = cli(f"{command} --vary env_args.fault=raise,die,none", fails=True)
    assert "2 of 3 runs did not finish" in said
    raised, died, fine = (run.error for run in planned_runs(Path("s")))
    assert "*** has expired" in raised and "SIGKILL" in died and fine is None
    Path("mended").touch()
    assert "1 of 3" in cli(f"{command} --vary env_args.fault=raise,die,none", fails=True)
    assert len(found("final.json")) == 2 and len(found("failed.txt")) == 1
    refusal = cli(f"{command} --vary 'env_args.fault=at once'", fails=True)
    files = b"".join(x.read_bytes() for x in Path("s").rglob("*") if x.is_file())
    assert "*** is refused" in refusal
    assert TOKEN.encode() not in files and TOKEN not in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a3c,n-step-q CartPole-v1,Pendulum-v1", "In n-step-q on Pendulum-v1"),
        ("a3c CartPole-v1,CartPole-v9", "CartPole-v9"),
        ("a3c,dqn CartPole-v1 --vary t_max=5,10", "dqn has no setting 't_max'"),
        ("a3c CartPole-v1 --vary beta=0.1,much", "beta is 'much'"),
        ("a3c CartPole-v1 --vary hidden_sizes=64,128", "give a list, such as [64]"),
        ("a3c,dqn CartPole-v1 --mode sync", "cannot be synchronous"),
        ("a3c CartPole-v1 --vary workers=1,2 --mode in-process", "workers is 2"),
        ("a3c CartPole-v1 --vary env_args.size=4", "Cannot make CartPole-v1"),
        ("a3c CartPole-v1 --vary model=my_env:absent", "has no function or class"),
        ("a3c CartPole-v1 --vary model=None,study_toys:three_actions", "3 actions"),
        ("dqn study_toys:Pays --vary env_args.fault=none,reset", "cannot begin"),
        ("a3c CartPole-v1 --mirror nowhere://x", "mirror cannot be used"),
        ("a3c CartPole-v1 --vary lr=1e-3,0.001", "a value of lr twice"),
        ("a3c CartPole-v1 --vary lr=1 --vary lr=2", "a setting twice"),
        ("a3c CartPole-v1 --vary lr=1,2 --lr 3", "both set and varied"),
        ("a3c CartPole-v1 --vary seed=1,2", "vary cannot have seed"),
        ("a3c CartPole-v1 --seeds 9-3", "seeds is '9-3'"),
        ("a3c CartPole-v1 --seeds 1e9", "over 100,000 runs"),
        ("a3c CartPole-v1 --seeds 0-4000000000", "over 100,000 runs"),
        ("a3c CartPole-v1 " + " ".join(f"--vary x{i}=1,2,3" for i in range(40)), "over 100,000"),
        ("a3c", "There is no env"),
    ],
)
def test_a_mistake_in_any_combination_comes_before_any_run(cli, words, message):
    assert message in cli(f"study {words} --outdir s", fails=True)
    assert not Path("s").exists()


def test_a_seed_repeats_its_run_on_any_number_of_cores(cli):
    command = "study a3c,impala CartPole-v1 --steps 300 --max-episode-len 5 --eval-interval 1e3"
    for cores in (1, 2):
        cli(f"{command} --seed 3 --cores {cores} --outdir {cores}")
    cli(f"train --config {found('run.toml', '1')[0]} --outdir again")
    one, two = ([torch.load(x) for x in found("300_finish/model.pt", name)] for name in "12")
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    torch.testing.assert_close(one[0], torch.load("again/300_finish/model.pt"), rtol=0, atol=0)
    assert settings(found("", "1")[0])["workers"] == 1


class Hasty(A3C):
    pass


def test_from_python_with_ones_own_code(cli):
    variants = {"usual": {}, "mine": {"algorithm": Hasty, "beta": 0.5}}
    own = {"steps": 40, "eval_interval": 99, "beta": 0.2, "outdir": Path("s"), "mirror": "copy"}
    usual, mine = run_study("a3c", Pays, seeds=[4], variants=variants, env_args={"pay": 2}, **own)
    assert (mine.variant, mine.seed, mine.score, mine.error) == ("mine", 4, 2, None)
    assert [settings(run.folder)["agent"]["beta"] for run in (usual, mine)] == [0.2, 0.5]
    assert json.loads((mine.folder / "40_finish/manifest.json").read_text())["agent"] == "Hasty"
    assert len(found("run.toml", "copy")) == 2
    with pytest.raises(ValueError, match="top level of its module"):
        run_study("a3c", lambda: Pays())


def test_a_runs_own_file_is_a_strangers(cli, monkeypatch, tmp_path):
    cli(f"train a3c {PAYS} --hook study_toys:dawdle --mode in-process --outdir a")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "stranger"))
    command = "study a/run.toml --seeds 1 --outdir s"
    again = cli(command, fails=True).splitlines()[-1]
    assert "--env study_toys:Pays --hook study_toys:dawdle" in again and not Path("s").exists()
    cli(again.replace("asyncrl", "", 1))
    assert settings(found("")[0])["hook"] == ["study_toys:dawdle"]


def test_a_study_of_format_1_goes_on(cli, fixtures):
    shutil.copytree(fixtures / "study-format-1", "s")
    assert [(x.variant, x.seed, x.error) for x in planned_runs(Path("s"))] == [
        ("a3c hidden_sizes=[4]", 0, None),
        ("a3c hidden_sizes=[4]", 1, "The run was killed by SIGKILL."),
    ]
    command = (
        "study a3c CartPole-v1 --steps 40 --max-episode-len 3 --vary hidden_sizes=[4] --seed 1"
    )
    cli(f"{command} --outdir s")
    assert [x.error for x in planned_runs(Path("s"))] == [None, None] and len(stamps()) == 1
    stored = Path("s/study.json").read_text()
    for old, new, message in [(": 1,", ": 2,", "upgrade"), ('"CartPole-v1/', '"../', "damaged")]:
        Path("s/study.json").write_text(stored.replace(old, new, 1))
        assert message in cli(f"{command} --outdir s", fails=True)
