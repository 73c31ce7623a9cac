"""The scripts in examples/atari, as a user runs them."""

import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import exit_code, job, wait_until
from tiers import slow
from toys import read_table, score_steps

EXAMPLES = Path(__file__).parents[2] / "examples/atari"
SHORT = "--eval-interval 200 --eval-n-steps 50"


def demo_mean(output):
    return float(re.search(r"n_(?:steps|runs): \d+ mean: (\S+) median: \S+ stdev: \S+", output)[1])


@pytest.mark.parametrize(
    "recipe",
    [
        "",
        "--preset paper --backend torch",
        slow("--preset fast --envs-per-worker 2 --use-lstm"),
        "--use-lstm --synchronous",
    ],
)
def test_train_extend_and_demo(run, plays_trained_weights, tmp_path, recipe):
    assert run(f"2 --env space_invaders --steps 4e2 {SHORT} {recipe}")[0] == 0
    (folder,) = tmp_path.glob("results/*")
    assert run(f"--resume {folder} --steps 6_00 --processes 1")[0] == 0
    assert run(f"auto --resume {folder}")[0] == 0
    assert score_steps(folder) == [200, 400, 600]
    plays_trained_weights(folder / "400_finish", folder / "600_finish", "--eval-n-steps 50")
    assert list(tmp_path.glob("results/*")) == [folder]
    code, output = run(f"--demo --load {folder} --env Pong")
    assert code
    assert "was trained on space_invaders, not Pong" in output


@pytest.mark.parametrize(
    ("script", "flags", "short"),
    [
        ("train_acer.py", "--replay-start-size 20", "--eval-n-runs 1"),
        slow(
            "train_acer.py", "--replay-start-size 20 --use-lstm --preset paper", "--eval-n-runs 1"
        ),
        ("train_q.py", "--algorithm one-step-sarsa", "--eval-n-steps 50"),
    ],
)
def test_the_other_agents_train_resume_and_play(
    run, plays_trained_weights, tmp_path, script, flags, short
):
    short += " --max-frames 400"
    assert run(f"2 --env Pong --steps 300 --eval-interval 200 {flags} {short}", script)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    assert run(f"--resume {folder} --steps 400", script)[0] == 0
    assert score_steps(folder) == [200, 400]
    plays_trained_weights(folder / "300_finish", folder / "400_finish", short, script)
    assert "is from another script" in run(f"--resume {folder}")[1]


@pytest.mark.parametrize(("game", "score"), [("Pong", 18), ("Breakout", 100)])
def test_the_pretrained_agents_play_well(run, game, score):
    assert demo_mean(run(f"--load-pretrained --env {game} --eval-n-steps 5000")[1]) >= score


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 --env Brekout", "Did you mean Breakout"),
        ("0", "is 0; use a whole number from 1 to 512"),
        ("--processes 100000", "is 100000; use a whole number from 1 to 512"),
        ("2 --processes 3", "both 2 and 3 workers"),
        ("--steps -5", "--steps is -5; use a whole number of 1 or more"),
        ("--steps many", "'many'"),
        ("--lr nan", "--lr is nan"),
        ("--load nowhere", "nowhere is not a folder"),
        ("--demo --load .", "holds no model.pt"),
        (f"--load {EXAMPLES.parents[1]}/tests/fixtures/pfrl-0.4.0", "does not fit"),
        (f"--outdir {EXAMPLES}/flags.py/x", "is no folder"),
        ("--mirror nowhere://x", "mirror cannot be used"),
        ("--load-pretrained --env Qbert", "no pretrained agent for Qbert"),
        ("--synchronous --max-restarts 1", "a synchronous run cannot replace a worker"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(run, tmp_path, line, message):
    code, output = run(f"--steps 64 {line}")
    assert code
    assert message in output
    assert len(output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_gets_its_flags_and_its_run_from_the_mirror(run, tmp_path):
    mirror = f"--mirror file://{tmp_path}/store"
    assert run(f"1 --env Pong --steps 200 {SHORT} --resume first {mirror}")[0] == 0
    assert run(f"--resume second --steps 400 {mirror}")[0] == 0
    assert score_steps(tmp_path / "second") == [200, 400]


def test_monitor_writes_a_video(run, tmp_path):
    assert run("--demo --monitor --eval-n-steps 30")[0] == 0
    assert next(tmp_path.glob("results/*/evaluation-*.mp4")).stat().st_size > 1000


@pytest.mark.slow
def test_the_custom_hook_example(run):
    assert "The entropy bonus ended at 0.0025" in run("", "custom_hook.py")[1]


def test_a_terminal_shows_a_bar_and_ctrl_c_prints_a_command_that_resumes(run, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, EXAMPLES / "train_a3c.py", "2", *SHORT.split()]
    process = subprocess.Popen(
        command,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = bytearray()

    def appears(pattern):
        shown.extend(os.read(screen, 1 << 16))
        return re.search(pattern, shown)

    try:
        wait_until(
            lambda: appears(rb"/10M steps \| [\d,]+/s \| [\d:]+ left \| train \d.* eval \d"), 300
        )
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: appears(rb"To go on: .*\n"))
        assert process.wait(10) == 130
    finally:
        process.kill()
        os.close(screen)
    flags = re.search(rb"To go on: .*train_a3c.py (.*)\r", shown)[1].decode()
    (saved,) = tmp_path.glob("results/*/*_except")
    steps = (int(saved.name.split("_")[0]) // 200 + 2) * 200
    assert run(f"{flags} --steps {steps}")[0] == 0
    assert score_steps(saved.parent) == list(range(200, steps + 1, 200))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["16", "2 --preset fast"])
def test_a_recipe_learns_pong(run, tmp_path, recipe):
    run(f"{recipe} --env Pong --steps 1e6")
    games = read_table(next(tmp_path.glob("results/*/episodes.csv")))
    assert sum(game["score"] for game in games[-20:]) / 20 >= 18


@pytest.mark.slow
def test_the_main_job_soon_scores_five_times_an_untrained_network(run, tmp_path):
    untrained = demo_mean(run("--demo --eval-n-steps 2e4")[1])
    folder = tmp_path / "run"
    with job(lambda: run(f"16 --env Breakout --resume {folder}")) as process:
        wait_until(lambda: (folder / "scores.txt").exists() and 5e5 in score_steps(folder), 1800)
        process.terminate()
        exit_code(process)
    assert demo_mean(run(f"--demo --load {folder} --eval-n-steps 2e4")[1]) >= 5 * untrained
