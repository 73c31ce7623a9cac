import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import torch
from toys import read_table

from asyncrl import Learner, presets
from asyncrl.config.toml_file import read_config

QUICK = "--steps 200 --eval-interval 100 --eval-episodes 1 --envs-per-worker 1"


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def same_weights(*folders):
    first, second = (torch.load(Path(folder, "model.pt")) for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first if "weight" in name)


def test_help_loads_nothing_slow():
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import runpy; "
    program += "runpy.run_module('asyncrl', run_name='__main__')"
    words = subprocess.check_output([sys.executable, "-c", program, "train", "--help"]).split()
    assert b"--steps" in words
    assert not {b"torch._C", b"numba", b"gymnasium", b"numpy", b"ray"} & set(words)


def test_the_help_names_each_algorithm(cli):
    assert ",".join(presets.ALGORITHMS) in "".join(cli("train --help").split())


@pytest.mark.parametrize("algorithm", presets.ALGORITHMS)
def test_each_agent_trains_resumes_and_is_evaluated(cli, algorithm):
    cli(f"train {algorithm} my_env:Lamp {QUICK} --hidden-sizes 8 --outdir a")
    cli("resume a --steps 300 --workers 1")
    assert [row["steps"] for row in read_table(Path("a/scores.txt"))] == [100, 200, 300]
    assert json.loads(cli("eval a --json --episodes 3"))["length_mean"] == 10


def test_a_run_writes_the_file_that_repeats_it_from_any_folder(cli, monkeypatch):
    flags = "--mode sync --seed 3 --lr 1e-2 --set t-max=4 --env-arg pay=2 --normalize"
    cli(f"train a3c my_env:Lamp {QUICK} {flags} --outdir a")
    assert manifest("a/200_finish")["settings"]["t_max"] == 4
    assert {row["score"] % 2 for row in read_table(Path("a/episodes.csv"))} == {0}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    sys.path.remove(str(Path.cwd().parent))
    del sys.modules["my_env"]
    cli("train --config ../a/run.toml --outdir b")
    cli("train --config ../a/run.toml --outdir c --lr 1e-3")
    assert same_weights("../a/200_finish", "b/200_finish")
    assert not same_weights("../a/200_finish", "c/200_finish")


def test_an_interrupt_prints_the_command_that_resumes(cli):
    words = ["train", "a3c", "my_env:Lamp", "--steps", "1e9", "--eval-interval", "1e3", "--outdir"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "asyncrl", *words, "my run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        while not Path("my run/best").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        log = process.stderr.read()
    assert (process.returncode, "Traceback" in log) == (130, False)
    assert log.endswith("To go on: asyncrl resume 'my run'\n")
    step = manifest(next(Path("my run").glob("*_except")))["step"]
    cli(f"resume 'my run' --steps {step + 50}")
    assert Path(f"my run/{step + 50}_finish").exists()
    assert "--steps" in cli("resume 'my run'")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--stop-at 0", "reached"),
        ("--patience 2 --lr 0", "not improved"),
        ("--max-episodes 5", "5 episodes"),
        ("--max-seconds 0.1", "0.1 seconds"),
    ],
)
def test_a_run_can_end_early(cli, caplog, flags, reason):
    cli(f"train a3c my_env:Lamp --steps 1e9 --eval-interval 100 --mode in-process {flags}")
    assert len(list(Path("runs").glob("a3c-my_env-Lamp-*/*_finish"))) == 1
    assert reason in caplog.text


@pytest.mark.parametrize("env", ["my_env.py:Lamp", "my_env:Lamp-v0", "Pendulum-v1", "pong"])
def test_each_way_to_name_an_env(cli, env):
    flags = "--steps 20 --eval-interval 99 --max-episode-len 6 --mode in-process"
    cli(f"train a3c {env} {flags} --outdir a")
    assert {row["length"] for row in read_table(Path("a/episodes.csv"))} == {6}
    assert (manifest("a/20_finish")["network"]["name"] == "tuned") == (env == "pong")


def test_load_starts_from_a_runs_weights(cli, trained):
    cli(f"train a3c my_env:Lamp {QUICK} --load a --lr 0 --outdir b")
    assert same_weights("a/best", "b/200_finish")
    assert "does not fit" in cli(f"train dqn my_env:Lamp {QUICK} --load a", fails=True)


CONFIG = 'algorithm = "n_step_q"\nenv = "Café"\nmax_episode_len = 1000000\n[agent]\nt_max = 3\n'


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("_", "-").encode(),
        CONFIG.replace("1000000", "1e6").encode(),
        CONFIG.replace("1000000", '"1_000_000"').encode(),
    ],
)
def test_spellings_of_a_config_read_the_same(tmp_path, content):
    (tmp_path / "run.toml").write_bytes(content)
    wanted = {**tomllib.loads(CONFIG), "algorithm": "n-step-q"}
    assert repr(read_config(tmp_path / "run.toml")) == repr(wanted)


def test_a_config_of_format_1_trains(cli, fixtures):
    cli(f"train --config {fixtures}/run-format-1.toml --steps 30 --outdir a")
    saved = manifest("a/30_finish")
    assert (saved["agent"], saved["settings"]["gamma"], saved["network"]["dueling"]) == (
        "DQN",
        0.9,
        True,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stepz = 5", "'stepz'. Did you mean steps?"),
        ("learning-rate = 1", "Did you mean lr?"),
        ("[agent]\nent_coef = 1", "Did you mean beta?"),
        ("v_loss_coef = 3", "'v_loss_coef'. See asyncrl train --help. The agent's other"),
        ("[train]\nsteps = 3", "Put its keys at the top"),
        ("lr = 1\n[agent]\nlr = 2", "keep one of them"),
        ("steps = 1.5", "steps is 1.5"),
        ("env = CartPole", "not TOML"),
        ("eval-interval = 1\neval_interval = 2", "one setting"),
        ("format = 3", "upgrade asyncrl"),
        ('normalize = "perhaps"', "true or false"),
        ("hidden_sizes = 64", "such as [64]"),
        ("[agent]\ntmax = 3", "Did you mean t_max?"),
        pytest.param("#" * 2**21, "over 1 MB", id="large"),
    ],
)
def test_a_bad_config_is_explained(cli, content, message):
    Path("c.toml").write_text(content)
    assert message in cli("train a3c my_env:Lamp --config c.toml", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train a3c", "no env to train"),
        ("train sac CartPole-v1", "use 'a3c' or"),
        ("train a3c Cartpole-v1", "Did you mean CartPole-v1?"),
        ("train CartPole-v1 a3c", "algorithm is 'CartPole-v1'"),
        ("train a3c CartPole-v1 --learning-rate 1", "Did you mean --lr?"),
        ("train a3c CartPole-v1 --ent-coef 1", "use --set NAME=VALUE"),
        ("train a3c my_env.py", "write my_env:NAME"),
        ("train a3c my_env:lamp", "my_env:lamp is a Lamp"),
        ("train a3c Brekout", "Did you mean Breakout?"),
        ("train a3c CartPole-v1 --step 5", "Did you mean --steps?"),
        ("train a3c CartPole-v1 --steps many", "--steps is 'many'"),
        ("train a3c CartPole-v1 --dueling", "dueling is for dqn"),
        ("train a3c CartPole-v1 --set t_max", "NAME=VALUE"),
        ("train a3c CartPole-v1 --set t_max=x", "t_max is 'x'"),
        ("train a3c CartPole-v1 --env-arg size=3", "'size'"),
        ("train a3c CartPole-v1 --metric lives", "add stop_at or patience"),
        ("train dqn CartPole-v1 --mode sync", "cannot be synchronous"),
        ("train a3c CartPole-v1 --ray local", "Use IMPALA"),
        ("train impala CartPole-v1 --ray local --mode sync", "for one machine"),
        ("train impala CartPole-v1 --ray head", "'host:port'"),
        ("train one-step-q Pendulum-v1", "Use A3C"),
        ("train a3c absent:Lamp", "no absent.py"),
        ("train a3c my_env:Lam", "Did you mean Lamp?"),
        ("train a3c my_env:no_env", "must return a gymnasium.Env"),
        ("train a3c my_env:Lamp --env-arg pai=1", "(pay=1)"),
        ("train a3c my_env:broken", 'return {}["absent"]'),
        ("train a3c CartPole-v1 --outdir my_env.py", "is no folder"),
        ("train --config absent.toml", "Cannot read absent.toml"),
        ("resume absent", "There is no absent"),
        ("resume . --lr 1", "keeps that setting"),
        ("eval .", "has no save"),
        ("eval my_env.py", "damaged"),
        ("plot .", "holds no run"),
        ("plot . --out a.doc", "ends in .png"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(cli, line, message):
    error = cli(line, fails=True)
    assert error.startswith("error: ")
    assert message in error
    assert "Traceback" not in error
    assert not Path("runs").exists()


@pytest.mark.parametrize("mode", ["async", "in-process"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old", "old gym API"),
        ("none", "no five values"),
        ("reward", "reward is None"),
        ("info", "gave None as its info"),
        ("shape", "has shape (2,), but its space is Box"),
        ("key", "has observation['place']"),
        ("bug", "[self.fault]"),
    ],
)
def test_a_faulty_env_is_explained_without_the_librarys_frames(cli, mode, fault, message):
    error = cli(f"train a3c my_env:Faulty --env-arg fault={fault} --mode {mode}", fails=True)
    assert message in error
    assert error.count('File "') == (fault == "bug")


def test_only_a_chosen_eval_interval_outlasts_the_runs_length(cli):
    for name, flags, steps in [("a", "", range(100, 1001, 100)), ("b", "--eval-interval 500", ())]:
        cli(f"train a3c my_env:Lamp --steps 20 --eval-episodes 1 {flags} --outdir {name}")
        cli(f"resume {name} --steps 1000")
        later = [row["steps"] for row in read_table(Path(name, "scores.txt")) if row["steps"] > 20]
        assert later == list(steps or (500, 1000))


def test_a_run_with_no_finite_score_fails(cli):
    assert "NaN" in cli(f"train a3c my_env:Lamp --env-arg pay=nan {QUICK}", fails=True)


def test_an_env_of_other_spaces_is_named_as_the_cause(cli, trained):
    Learner.load("a").save("a.safetensors")
    for source in ("a", "a.safetensors"):
        error = cli(f"eval {source} --env Acrobot-v1", fails=True)
        assert "Discrete(3)" in error
        assert "that it learned on" in error


def test_a_run_without_a_save_says_so(cli):
    Path("run.toml").write_text('algorithm = "a3c"')
    assert "no save yet" in cli("eval .", fails=True)


def test_a_run_is_never_overwritten(cli, trained):
    before = Path("a/run.toml").read_text()
    assert "asyncrl resume a" in cli("train dqn CartPole-v1 --outdir a", fails=True)
    assert "is past that" in cli("resume a --steps 5", fails=True)
    assert Path("a/run.toml").read_text() == before
