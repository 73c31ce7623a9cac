"""Studies on a real Ray. It runs inside scripts/isolated."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import study_toys
from processes import wait_until
from ray_nodes import ADDRESS

pytest_plugins = ["ray_fixtures"]
COMMAND = [sys.executable, "-m", "asyncrl"]
OPTIONS = {"stderr": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture(autouse=True)
def _beside_a_module_that_no_node_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Path(study_toys.__file__).read_text()
    Path("mine.py").write_text(source.replace('PLACE = Path(".")', f"PLACE = Path('{tmp_path}')"))


def found(pattern):
    return list(Path("s").glob(f"*/*/*/{pattern}"))


def test_a_study_completes_while_one_of_two_nodes_is_killed(cluster):
    Path("flag").touch()
    words = f"study a3c mine:Pays {study_toys.QUICK} --hook mine:hold --checkpoint-freq 20"
    words += f" --seeds 4 --vary env_args.pay=1,2 --ray {ADDRESS} --outdir s"
    with subprocess.Popen([*COMMAND, *words.split()], **OPTIONS) as study:
        wait_until(
            lambda: (
                study.poll() is not None
                or (len(found("final.json")), len(found("20_checkpoint"))) == (4, 6)
            ),
            600,
        )
        cluster.kill_node()  # Each node now holds a run that has stalled past its checkpoint.
        Path("flag").unlink()
        said = study.communicate(timeout=600)[1]
    assert study.returncode == 0, said
    assert said.count("lost its node") == 1
    assert len(found("final.json")) == len(found("40_finish/model.pt")) == 8
    assert Path("starts").read_text() == "x" * 8  # None began again.
    played = [*COMMAND, "eval", "s/mine-Pays/a3c,env_args.pay=2/seed3", "--episodes", "2"]
    assert "Mean score: 2" in subprocess.check_output(played, text=True)


def test_ctrl_c_brings_the_saves_back_and_the_study_goes_on_without_ray(cluster):
    words = "study dqn mine:Pays --steps 4000 --hook mine:dawdle --seeds 1 --outdir s"
    command = [*COMMAND, *words.split(), "--checkpoint-freq", "200"]
    with subprocess.Popen([*command, "--ray", ADDRESS], start_new_session=True, **OPTIONS) as study:
        wait_until(lambda: study.poll() is not None or found("*_checkpoint"), 600)
        os.killpg(study.pid, signal.SIGINT)
        said = study.communicate(timeout=120)[1]
    assert study.returncode == 130 and "To go on" in said, said
    assert found("*_except") and found("replay/transitions-*.npz")
    said = subprocess.run(command, check=True, **OPTIONS).stderr
    assert found("4000_finish") and "refilled" not in said


def test_a_search_on_a_cluster_of_its_own():
    words = f"tune a3c mine:Peak {study_toys.QUICK} --space env_args.x=0.2,0.5 --trials 2 --seeds 1"
    result = subprocess.run([*COMMAND, *words.split(), "--ray", "local"], **OPTIONS)
    assert "The best is trial1" in result.stdout, result.stderr


def test_an_address_with_no_ray_is_reported():
    words = f"study a3c mine:Pays {study_toys.QUICK} --ray 127.0.0.1:9"
    result = subprocess.run([*COMMAND, *words.split()], **OPTIONS)
    assert result.returncode == 1 and "error: Cannot reach Ray at" in result.stderr
