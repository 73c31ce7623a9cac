"""The examples' runs are ordinary runs, and the examples take hooks."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiers import slow
from toys import score_steps

from asyncrl import Learner, experiments
from asyncrl.cli.main import main

# One worker, so that a schedule ends exactly at its last value.
ATARI = "1 --env Pong --max-frames 200 --eval-n-runs 1"
REPLAY = "--replay-start-size 50"
HOOK = "def note(env, agent, step):\n    step % 100 or open('noted', 'a').write(f'{step} ')"
ELSEWHERE = ("random_seeds", "max_episode_len")  # The command sets these in other ways.
EXAMPLES = Path(__file__).parents[2] / "examples/atari"


def recipe(save):
    """All that a save says of how its agent learns."""
    group = torch.load(save / "optimizer.pt")["param_groups"][0]
    manifest = json.loads((save / "manifest.json").read_text())
    running = {k: x for k, x in manifest["run"]["settings"].items() if k not in ELSEWHERE}
    rates = [
        round(x.pop(name, 0), 4) for x, name in [(group, "lr"), (manifest["settings"], "beta")]
    ]
    return group, manifest["settings"], running, rates


def parts(agent):
    replay, explorer = (getattr(agent, name, None) for name in ("replay_buffer", "explorer"))
    numbers = [
        {k: x for k, x in vars(part).items() if type(x) in (int, float) and k[0] != "_"}
        for part in (replay, explorer)
        if part is not None
    ]
    for each in numbers:
        each.pop("epsilon", None), each.pop("betasteps", None)
    kinds = [type(x) for x in (agent, agent.optimizer, replay, explorer)]
    return kinds, numbers, str(agent.model)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        slow("train_a3c.py", f"{ATARI} --beta 0.02 --use-lstm"),
        ("train_a3c.py", "1 --env Pong --max-frames 200 --eval-n-steps 20 --preset fast --lr 1e-3"),
        slow("train_acer.py", f"{ATARI} {REPLAY} --n-times-replay 1 --replay-capacity 999"),
        slow("train_q.py", f"{ATARI} --algorithm one-step-sarsa"),
        slow(
            "train_dqn.py",
            f"{ATARI} {REPLAY} --c51 --dueling --update-interval 99 --end-epsilon .2",
        ),
        slow("train_dqn.py", f"{ATARI} {REPLAY} --update-interval 99 --preset paper"),
        ("../gym/train_dqn.py", f"{REPLAY} --eval-n-runs 1 --prioritized-replay"),
        ("../gym/train_dqn.py", f"--env Blackjack-v1 {REPLAY} --explorer boltzmann --dueling"),
        ("../gym/train.py", "acer --env CartPole-v1 --max-episode-len 20 --mode sync --use-lstm"),
    ],
)
def test_the_command_plays_and_extends_it_as_the_script_would(
    run, tmp_path, monkeypatch, capfd, script, flags
):
    agents, launch = [], experiments.train_async.launch

    def spy(make_run, job, *rest):
        agents.append(parts(job.agent))
        return launch(make_run, job, *rest)

    for module in (experiments.train_async, experiments.train_in_process):
        monkeypatch.setattr(module, "launch", spy)
    assert run(f"{flags} --steps 100 --eval-interval 100", script)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    main(["eval", str(folder), "--episodes", "1"])
    assert "Mean score" in capfd.readouterr().out
    before = recipe(folder / "100_finish")
    main(["resume", str(folder), "--steps", "200"])
    assert score_steps(folder) == [100, 200]
    after = recipe(folder / "200_finish")
    assert (after[2].pop("steps"), before[2].pop("steps")) == (200, 100)
    assert after == before
    assert agents[1] == agents[0]


def test_a_pretrained_agent_plays_by_command(capfd):
    main(["eval", str(EXAMPLES / "pretrained/Pong"), "--episodes", "1", "--json"])
    assert json.loads(capfd.readouterr().out)["mean"] >= 15


def test_a_stored_run_that_names_no_preset_has_the_papers(run, tmp_path):
    assert run("1 --env Pong --steps 5 --preset paper")[0] == 0
    (path,) = tmp_path.glob("results/*/5_finish/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["metadata"]["flags"]["preset"] = None
    path.write_text(json.dumps(manifest))
    assert run(f"--demo --load {path.parent} --eval-n-steps 5")[0] == 0
    assert run(f"--resume {path.parents[1]} --steps 10")[0] == 0
    assert torch.load(path.parents[1] / "10_finish/optimizer.pt")["param_groups"][0]["eps"] == 0.1


def test_the_papers_recipe_is_the_scripts(run, tmp_path):
    assert run("1 --env Pong --steps 5 --seed 3 --lr 0 --preset paper")[0] == 0
    (save,) = tmp_path.glob("results/*/5_finish")
    agent = Learner("a3c", "Pong", preset="paper", seed=3).agent
    torch.testing.assert_close(agent.model.state_dict(), torch.load(save / "model.pt"))
    settings = json.loads((save / "manifest.json").read_text())["settings"]
    assert agent.make_manifest()["settings"] == settings


def test_the_default_recipe_is_the_scripts(run, tmp_path):
    flags = "--steps 70 --seed 3 --envs-per-worker 1 --eval-interval 99"
    assert run(f"1 --env Pong {flags}")[0] == 0
    main(f"train a3c Pong {flags} --workers 1 --outdir {tmp_path}/command".split())
    saves = [*tmp_path.glob("results/*/70_finish"), tmp_path / "command/70_finish"]
    torch.testing.assert_close(*(torch.load(save / "model.pt") for save in saves))
    ours, theirs = (json.loads((save / "manifest.json").read_text())["settings"] for save in saves)
    assert ours == theirs
    assert ours["beta"] == 0


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_a3c.py", "1 --env Pong"), ("../gym/train_dqn.py", "--env CartPole-v1")],
)
def test_a_hook_is_kept_by_the_scripts_resume_and_by_the_commands(run, tmp_path, script, flags):
    Path("hooks.py").write_text(HOOK)
    assert "no function or class" in run(f"{flags} --hook hooks:absent", script)[1]
    assert not Path("results").exists()
    assert run(f"{flags} --steps 100 --hook hooks:note", script)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    main(["resume", str(folder), "--steps", "200"])
    assert run(f"--resume {folder}", script)[0] == 0
    assert run(f"--resume {folder} --steps 300", script)[0] == 0
    main(["resume", str(folder)])
    assert Path("noted").read_text() == "100 200 300 "


def test_a_demo_plays_ten_games_and_prints_each(run):
    output = run("--load-pretrained --env Pong --max-frames 100")[1]
    assert re.findall(r"Game (\d+) scored", output) == [str(x) for x in range(1, 11)]
    assert "n_runs: 10 mean: " in output


def test_an_interrupted_demo_sums_up_its_games_so_far():
    flags = ["--load-pretrained", "--env", "Pong", "--max-frames", "2000", "--eval-n-runs", "999"]
    command = [sys.executable, EXAMPLES / "train_a3c.py", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Game 1 scored")
        process.send_signal(signal.SIGINT)
        *games, summary = process.stdout.readlines()
    assert summary.startswith(f"n_runs: {len(games) + 1} mean: ")
    assert process.returncode == 130
