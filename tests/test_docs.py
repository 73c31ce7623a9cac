import logging
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from tiers import slow

from asyncrl.cli.main import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    yield
    for name in ("my_env", "mine"):
        sys.modules.pop(name, None)


@pytest.fixture
def run_program(capsys):
    """Gives the number that it printed."""

    def run(program):
        capsys.readouterr()
        Path("program.py").write_text(program)
        runpy.run_path("program.py", run_name="__main__")
        return float(capsys.readouterr().out)

    return run


def run_commands(page, train_flags=""):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("asyncrl "):
            flags = train_flags if line.startswith("asyncrl train") else ""
            main(shlex.split(f"{line} {flags}")[1:])


@pytest.mark.parametrize(
    "page",
    [
        "tutorial.md",
        "hard-tasks.md",
        "training.md",
        "dqn.md",
        slow("learner.md"),
        slow("agents.md"),
    ],
)
def test_the_first_program_learns(run_program, page):
    assert run_program(blocks(page, "python")[0]) > 100  # A random policy scores about 22.


@pytest.mark.parametrize("flags", ["--eval-episodes 2", slow("")])
def test_the_tutorials_commands(capsys, flags):
    run_commands("tutorial.md", flags)
    assert float(re.search(r"Mean score: (\S+)", capsys.readouterr().out)[1]) > 100
    assert {"curve.png", "cartpole.gif", "both.png"} <= {path.name for path in Path().iterdir()}


def test_ones_own_env_model_and_agent(run_program):
    env, *programs = blocks("your-own.md", "python")
    Path("my_env.py").write_text(env)
    Path("mine.py").write_text(programs.pop(0))
    run_commands("your-own.md")
    assert Path("chase.gif").exists()
    assert min(map(run_program, programs)) > 0.8  # A random policy finds 6 coins in 10.


def test_ones_own_loss_teaches_the_extra_head():
    env, *programs = blocks("your-own.md", "python")
    Path("my_env.py").write_text(env)
    Path("mine.py").write_text(next(x for x in programs if "def extra_loss" in x))
    agent = runpy.run_path("mine.py", run_name="__main__")["learner"].agent
    # The coin is 2 or 1 to the left, or 1 or 2 to the right, and each step goes toward it.
    predicted = agent.model(torch.tensor([[-2], [-1], [1], [2]]) / 3)[2][range(4), [0, 0, 1, 1]]
    assert (predicted * agent.reward_unit).tolist() == pytest.approx([-0.05, 1, 1, -0.05], abs=0.3)


@pytest.mark.slow
def test_an_exported_policy_plays(run_program):
    run_commands("export.md")
    assert run_program(blocks("export.md", "python")[0]) > 100


@pytest.mark.slow
def test_the_sample_study_trains():
    Path("sample.toml").write_text(blocks("studies.md", "toml")[0])
    main(["study", "sample.toml", "--seeds", "1", "--steps", "600", "--max-episode-len", "20"])
    assert len(list(Path("runs/study-sample").glob("*/*/seed0/600_finish"))) == 12


def test_the_sample_config_trains():
    Path("sample.toml").write_text(blocks("command.md", "toml")[0])
    main(["train", "--config", "sample.toml", "--outdir", "a"])
    assert Path("a/2000_finish").exists()


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [
        (page.parent / target if target else page, anchor)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert links
    assert [x for x in links if not x[0].exists() or (x[1] and x[1] not in anchors(x[0]))] == []
