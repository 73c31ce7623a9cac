import runpy
import shlex
import sys
from pathlib import Path

import pytest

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
