import json
import re

import pytest
import torch
from toys import score_steps

SCRIPT = "../gym/train.py"


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ("a3c --env Dial-v0 --normalize --use-lstm --mode sync --processes 1", 35),
        ("acer --env Cue-v0 --mode sync --processes 2", 9),
        ("n-step-q --env Cue-v0 --mode in-process", 9),
    ],
)
def test_train_resume_and_demo(run, tmp_path, flags, target):
    flags += " --eval-interval 5e2 --eval-n-runs 5 --gamma 0 --lr 0.01"
    assert run(f"{flags} --steps 1000", SCRIPT)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    assert run(f"{flags} --steps 1500 --resume {folder}", SCRIPT)[0] == 0
    assert score_steps(folder) == [500, 1000, 1500]

    def demo(more):
        return float(
            re.search(r"n_runs: 5 mean: (\S+)", run(f"{flags} --demo {more}", SCRIPT)[1])[1]
        )

    assert demo(f"--load {folder}") > target > demo("")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("one-step-q --env Pendulum-v1", "Use A3C or ACER"),
        ("one-step-q --use-lstm", "use a3c, ppo, acer, impala or dqn"),
        ("a3c --env CartPol-v1", "Did you mean"),
        ("a3c --processes 100000", "from 1 to 512"),
        ("a3c --lr -1", "lr is -1"),
    ],
)
def test_bad_input_makes_no_folder(run, tmp_path, flags, message):
    code, output = run(flags, SCRIPT)
    assert code
    assert message in output
    assert not list(tmp_path.iterdir())


def test_a_run_resumes_with_the_discount_that_it_had(run, tmp_path):
    flags = "a3c --env Pendulum-v1 --resume run --processes 1"
    assert run(f"{flags} --steps 20 --gamma 0.9", SCRIPT)[0] == 0
    assert run(f"{flags} --steps 40", SCRIPT)[0] == 0
    manifest = json.loads((tmp_path / "run/40_finish/manifest.json").read_text())
    assert manifest["settings"]["gamma"] == 0.9


def test_an_endless_env_is_cut_off_and_a_new_rate_replaces_a_saved_one(run, tmp_path):
    flags = "a3c --env CliffWalking-v1 --eval-interval 100 --eval-n-runs 1 --resume run"
    assert run(f"{flags} --steps 100", SCRIPT)[0] == 0
    assert run(f"{flags} --steps 200 --lr 0.5", SCRIPT)[0] == 0
    assert torch.load(tmp_path / "run/200_finish/optimizer.pt")["param_groups"][0]["lr"] == 0.5
