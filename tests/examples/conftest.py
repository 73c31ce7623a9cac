import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from asyncrl import experiments

EXAMPLES = Path(__file__).parents[2] / "examples/atari"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a script in this process, to save its imports. Gives the exit code and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(EXAMPLES.parent / "gym")

    def run(line, script="train_a3c.py"):
        monkeypatch.setattr(sys, "argv", [script, *shlex.split(line)])
        code = 0
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        except SystemExit as exit_:
            code = exit_.code
        output = "".join(capfd.readouterr())
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run


@pytest.fixture
def plays_trained_weights(run, monkeypatch):
    """For runs too short to score: a demo must play the later of two saves, which differ."""
    played, evaluate = [], experiments.play_demo

    def spy(env, agent, *args, **options):
        played.append(agent.model.state_dict())
        return evaluate(env, agent, *args, **options)

    def check(earlier, later, flags, script="train_a3c.py"):
        code, output = run(f"--demo --load {later} {flags}", script)
        assert code == 0
        assert " mean: " in output
        before, after = (torch.load(save / "model.pt") for save in (earlier, later))
        torch.testing.assert_close(played.pop(), after, rtol=0, atol=0)
        assert not all(torch.equal(before[name], after[name]) for name in after)

    monkeypatch.setattr(experiments, "play_demo", spy)
    return check
