"""What a study's file comes to, and where its runs go. Nothing here trains."""

import re
import tomllib
from pathlib import Path

import pytest

from asyncrl.cli.flags import read_flags
from asyncrl.study.asked import read_plan
from asyncrl.study.folder import Ledger, planned_runs
from asyncrl.study.grid import check
from asyncrl.study.plan import Plan, read_seeds

ROOT = Path(__file__).parents[1]
FILE = """
algorithm = ["a3c", "dqn"]
env = ["A", "B"]
gamma = 0.5
vary.lr = [0.1, 0.2]
only.dqn.lr = 0.3
only.B = { gamma = 0.6, only.dqn.vary.env-args.size = [4, {python = "None"}] }
"""


def expand(text, **flags):
    found = Plan.read(tomllib.loads(text), flags, "f.toml").combinations(1)
    return {str(x): x.settings for x in found}


def test_tables_for_an_algorithm_or_an_env_go_on_top():
    found = {name: (x["agent.lr"], x["agent.gamma"]) for name, x in expand(FILE).items()}
    assert found == {
        "a3c lr=0.1 on A": (0.1, 0.5),
        "a3c lr=0.2 on A": (0.2, 0.5),
        "dqn on A": (0.3, 0.5),
        "a3c lr=0.1 on B": (0.1, 0.6),
        "a3c lr=0.2 on B": (0.2, 0.6),
        "dqn env_args.size=4 on B": (0.3, 0.6),
        "dqn env_args.size=None on B": (0.3, 0.6),
    }


def test_flags_go_on_top_of_all_and_choose_among_variants():
    text = FILE + "[variants.x]\nenv = 'A'\nalgorithm = 'acer'\nlr = 1\n[variants.y]\ngamma = 0"
    assert expand(text, algorithm="acer", env="A", lr=2.0) == {
        "x on A": {"algorithm": "acer", "env": "A", "agent.lr": 2, "agent.gamma": 0.5},
        "y on A": {"algorithm": "acer", "env": "A", "agent.lr": 2, "agent.gamma": 0},
    }
    assert list(expand(text, env="B", lr=2.0))[:2] == ["y a3c on B", "y dqn env_args.size=4 on B"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("only.dqm.lr = 1", "Did you mean dqn?"),
        ("[variant.x]", "Did you mean variants?"),
        ("variants.x.seeds = 3", "move it from [variants.x] to the top"),
        ("only.A.env = 'B'", "use a variant"),
        ("vary.steps = 5", "give a list of values"),
        ("vary.steps = [5, -1]", "steps is -1"),
        ("vary.env_path = ['/a', '/b']", "cannot have env_path"),
        ("vary.env_args.password = ['abcd', 'efgh']", "only in a credential"),
        ("variants = { x = {}, y = { gamma = 0.5 } }", "have the same settings"),
        ("seed = 1\nseeds = 2", "keep one"),
    ],
)
def test_a_mistake_in_a_file_is_named(line, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        expand(FILE + line)


@pytest.mark.parametrize(
    ("given", "seeds"),
    [(2, [0, 1]), ("2", [0, 1]), ("7,", [7]), ("3, 8-9", [3, 8, 9]), (range(5, 7), [5, 6])],
)
def test_seeds_are_a_count_or_named(given, seeds):
    assert list(read_seeds(given)) == seeds


@pytest.mark.parametrize("given", [0, 2.5, True, "", "a", "1,1", [-1], [], "1-3,3"])
def test_other_seeds_are_refused(given):
    with pytest.raises(ValueError, match="seed"):
        read_seeds(given)


def test_values_are_split_outside_brackets_and_quotes():
    args = read_flags(["study", "--vary", "x=[1,2], (3,4),'a,b',None,m:F,1e-3,"])
    assert args.vary == [("x", [[1, 2], (3, 4), "a,b", None, "m:F", 0.001])]


def test_any_names_get_safe_and_distinct_folders(tmp_path):
    names = [
        "a/b",
        "a:b",
        "a-b",
        "A-B",
        "..",
        "../..",
        "/",
        "nul",
        "study.json",
        "é",
        "è",
        "x" * 300,
    ]
    names += ["x" * 301, ".lock"]

    def place(names):
        fields = {"algorithm": "a3c", "env": names, "vary": {"env_args.x": names}}
        fields["variants"] = {"..": {}}
        ledger = Ledger(tmp_path)
        found = {str(x): ledger.add(x, [0])[0] for x in Plan.read(fields, {}, "").combinations(1)}
        ledger.write()
        return found

    some, folders = place(names[3:1:-1]), place(names)
    assert some.items() < folders.items() and place(names[::-1]) == folders
    assert len({str(x).lower() for x in folders.values()}) == len(names) ** 2
    for folder in folders.values():
        folder.mkdir(parents=True)
        assert folder.resolve().parents[2] == tmp_path
        assert not any(part.startswith((".", "-")) for part in folder.parts[-3:])
    assert {run.env for run in planned_runs(tmp_path)} == set(names)


def test_a_setting_may_change_until_a_run_has_begun(tmp_path):
    for steps in (5, 6):
        ledger = Ledger(tmp_path)
        fields = {"algorithm": "a3c", "env": "A", "steps": steps}
        ledger.add(Plan.read(fields, {}, "").combinations(1)[0], [0])
        ledger.write()
    assert [run.config["steps"] for run in planned_runs(tmp_path)] == [6]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/*.toml")), ids=lambda x: x.stem)
def test_the_projects_own_studies_pass_their_checks(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    combinations = read_plan(path, {}, "study").combinations(1)
    usable = [x for x in combinations if "Inverted" not in str(x)]  # That needs MuJoCo.
    assert [check(x)[1] for x in usable]
