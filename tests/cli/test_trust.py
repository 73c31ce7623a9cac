"""A run or a policy file from elsewhere never chooses what code runs."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from asyncrl import Learner

QUICK = "--steps 40 --eval-interval 40 --eval-episodes 1 --mode in-process"
MARKING = "import pathlib\npathlib.Path('imported').touch()\nfrom my_env import Lamp\n"


@pytest.fixture
def foreign(cli, tmp_path, monkeypatch):
    """The run "a" and the file "policy", as another user made them with their module."""
    Path("theirs.py").write_text(MARKING)
    cli(f"train a3c theirs:Lamp --env-arg pay=3 {QUICK} --outdir a")
    Learner.load("a").save("policy")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    Path("imported").unlink()
    del sys.modules["theirs"]
    yield
    sys.modules.pop("theirs", None)


@pytest.mark.parametrize(
    "line",
    [
        "eval a --episodes 1",
        "eval policy --episodes 1",
        "eval a/best --episodes 1",
        "watch a --video v.gif",
        "resume a --steps 80",
        "train --config a/run.toml",
    ],
)
def test_a_strangers_code_runs_only_once_it_is_named(cli, foreign, line):
    error = cli(line, fails=True)
    assert not Path("imported").exists()
    assert "pay=3" in error
    assert error.endswith(f"asyncrl {line} --env theirs:Lamp")
    cli(error.rpartition("asyncrl ")[2])
    assert Path("imported").exists()
    assert "Mean score" in cli("eval policy --episodes 1")


def test_python_refuses_it_too_and_saving_again_grants_nothing(foreign):
    with pytest.raises(ValueError, match="env='theirs:Lamp'"):
        Learner.load("a")
    learner = Learner.load("policy")
    assert learner.predict([1, 0]) in (0, 1)
    learner.save("copy")
    for use in (learner.evaluate, lambda: learner.learn(10), Learner.load("copy").evaluate):
        with pytest.raises(ValueError, match="theirs:Lamp"):
            use()
    assert not Path("imported").exists()
    assert Learner.load("a", "theirs:Lamp").evaluate(1)["mean"] % 3 == 0


def test_starting_from_a_strangers_weights_runs_none_of_their_code(cli, foreign):
    cli(f"train a3c my_env:Lamp --load a {QUICK}")
    assert not Path("imported").exists()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_file_cannot_say_where_a_trusted_name_is_found(cli, trained, tmp_path):
    Path("a/my_env.py").write_text("raise SystemExit('their module ran')")
    edit("a/run.toml", f'"{tmp_path}"', f'"{tmp_path / "a"}"')
    del sys.modules["my_env"]
    assert "Mean score: 10" in cli("eval a --episodes 1")


def test_other_arguments_need_naming_again(cli, trained):
    with Path("a/run.toml").open("a") as file:
        file.write("[env_args]\npay = 2\n")
    assert "pay=2" in cli("eval a", fails=True)


def test_an_id_plays_at_once_unless_its_arguments_name_a_file(cli, monkeypatch, tmp_path, caplog):
    cli(f"train a3c FrozenLake-v1 --env-arg map_name=8x8 {QUICK} --outdir a")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    cli("eval a --episodes 1")
    assert "map_name='8x8'" in caplog.text
    edit("a/run.toml", '"8x8"', '"../secret\\u001b[2J"')
    assert r"map_name='../secret\x1b[2J'" in cli("eval a", fails=True)


def test_a_run_does_not_choose_a_cluster(cli):
    cli("train impala CartPole-v1 --steps 40 --workers 1 --eval-episodes 1 --outdir a")
    edit("a/run.toml", "seed = 0", 'seed = 0\nray = "127.0.0.1:9"')
    assert cli("resume a --steps 80", fails=True).endswith("--ray 127.0.0.1:9")


def test_ones_own_run_works_after_a_move_and_from_another_folder(cli, trained, monkeypatch):
    Path("elsewhere").mkdir()
    shutil.move("a", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    assert "Mean score: 10" in cli("eval moved --episodes 1")


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["settings"]["agent"].update(hidden_sizes=[8000] * 3),
        lambda header: header["observation_space"].update(shape=[20000, 20000], low=[0], high=[1]),
        lambda header: header["action_space"].update(n=10**7),
    ],
    ids=["layers", "observations", "actions"],
)
def test_declared_sizes_are_checked_before_anything_is_built(tmp_path, change):
    Learner("a3c", "CartPole-v1").save(path := tmp_path / "policy")
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["asyncrl"])
    change(header)
    safetensors.torch.save_file(
        safetensors.torch.load(path.read_bytes()), path, {"asyncrl": json.dumps(header)}
    )
    with pytest.raises(ValueError, match=r"but it holds 9,1\d\d|it is damaged"):
        Learner.load(path)


def test_the_dqn_script_runs_no_module_that_a_save_names(tmp_path):
    (tmp_path / "theirs.py").write_text("open('imported', 'w')")
    script = Path(__file__).parents[2] / "examples/gym/train_dqn.py"
    agent = Learner("dqn", "CartPole-v1").agent
    agent.metadata["flags"] = {"env": "theirs:CartPole-v1"}
    agent.save(tmp_path / "save")
    run = f"import runpy, sys; sys.path += {[str(script.parent)]}; runpy.run_path({str(script)!r}"
    command = [sys.executable, "-c", f"{run}, run_name='__main__')", "--demo", "--load", "save"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not (tmp_path / "imported").exists()
    assert shlex.join(["--env", "theirs:CartPole-v1"]) in result.stderr
