"""What is typed after --set and --env-arg, and in a config file, arrives as what it means."""

import json
import re
from pathlib import Path

import pytest

QUICK = "--steps 20 --eval-interval 20 --eval-episodes 1 --mode in-process --outdir a"
TELLING = """
from my_env import Lamp

class Telling(Lamp):
    def __init__(self, given=0, slippery=True):
        super().__init__()
        open("told", "w").write(repr((given, slippery)))
"""


def settings():
    return json.loads(Path("a/20_finish/manifest.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (".5", 0.5),
        ("(10, 100)", (10, 100)),
        ("None", None),
        ("[true, False]", [True, False]),
        ("{1: (-inf, 2)}", {1: (-float("inf"), 2)}),
        ("{a = 1}", {"a": 1}),
        ("8x8", "8x8"),
        ("no", "no"),
    ],
)
def test_an_env_argument_keeps_its_value_into_a_later_command(cli, words, value):
    Path("telling.py").write_text(TELLING)
    cli(f"train a3c telling:Telling --env-arg 'given={words}' --env-arg slippery=no {QUICK}")
    assert Path("told").read_text() == repr((value, False))
    Path("told").unlink()
    cli("eval a --episodes 1")
    assert Path("told").read_text() == repr((value, False))


def test_unclosed_brackets_are_not_taken_for_text(cli):
    assert "close its brackets" in cli("train a3c my_env:Lamp --env-arg 'pay=(1, 2'", fails=True)


def test_set_reads_switches_and_numbers(cli):
    cli(f"train dqn my_env:Lamp --set double=no --set gamma=.5 --set minibatch_size=1e1 {QUICK}")
    assert [settings()[x] for x in ("double", "gamma", "minibatch_size")] == [False, 0.5, 10]


def test_the_agents_table_reads_as_the_top_level_does(cli):
    for table in ("", "[agent]\n"):
        Path("c.toml").write_text(f"{table}hidden_sizes = 64")
        error = cli("train a3c my_env:Lamp --config c.toml", fails=True)
        assert "hidden_sizes is 64; give a list, such as [64]" in error
    Path("c.toml").write_text('[agent]\nlr = "1e-3"\ngamma = ".5"\nrecurrent = "false"')
    cli(f"train a3c my_env:Lamp --config c.toml {QUICK}")
    assert settings()["gamma"] == 0.5
    assert not json.loads(Path("a/best/manifest.json").read_text())["network"]["recurrent"]


@pytest.mark.parametrize(
    "line", [r'outdir = "runs\new\test"', r'load = "C:\Users\me"', r'agent.demonstrations = "a\b"']
)
def test_backslashes_in_double_quotes_are_named(cli, line):
    Path("c.toml").write_text(line)
    error = cli("train dqn my_env:Lamp --steps 20 --config c.toml", fails=True)
    assert re.search("backslashes .*single quotes", error)
    assert [x.name for x in Path().iterdir() if x.is_dir()] in ([], ["__pycache__"])
