"""The driver sees an agent only through the public members of `Agent`."""

import ast
from pathlib import Path

import pytest

import asyncrl
from asyncrl import agents

ROOT = Path(asyncrl.__file__).parent
DRIVER = sorted([*ROOT.glob("experiments/**/*.py"), *ROOT.glob("callbacks/*.py")])
AGENT_NAMES = {"agent", "_agent", "frozen"}
# Ray sends the weights of an agent that `can_act_remotely`.
ALLOWED = {name for name in dir(agents.Agent) if not name.startswith("_")} | {"model"}


def offences(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "asyncrl.agents":
            yield from (x.name for x in node.names if x.name != "Agent")
        if isinstance(node, ast.Attribute):
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", None)
            if owner in AGENT_NAMES and node.attr not in ALLOWED:
                yield node.attr


def test_it_imports_no_algorithm_and_uses_only_what_every_agent_has():
    found = {path.name: list(offences(path.read_text())) for path in DRIVER}
    assert len(found) > 20
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["from asyncrl.agents import DQN", "job.agent.optim_t", "self._agent._moves"]
)
def test_the_check_notices(source):
    assert list(offences(source))
