"""report, and the groups and bands of plot."""

import base64
import csv
import hashlib
import io
import json
import math
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tomli_w
from toys import Cue, mlp, train

from asyncrl import Learner
from asyncrl.study import report
from asyncrl.study.folder import Ledger
from asyncrl.study.plan import Combination
from asyncrl.study.reporting import scoring
from asyncrl.study.reporting.figures import draw
from asyncrl.study.reporting.groups import group_runs
from asyncrl.study.reporting.runs import find_runs
from asyncrl.study.trials import Trial
from asyncrl.study.tuning import RECHECK
from asyncrl.utils.seeds import last_seed, set_random_seed

QUICK = "--mode in-process --eval-episodes 1 --eval-interval 50"


def fake_run(folder, seed, score, curve=(), kind="finish", gamma=0.9, **config):
    """As if it had trained and been scored. Each step took a tenth of a CPU second."""
    config = {"algorithm": "a3c", "env": "E", "steps": 100, "seed": seed} | config
    (save := Path(folder, f"{config['steps']}_{kind}")).mkdir(parents=True)
    Path(folder, "run.toml").write_text(tomli_w.dumps(config), "utf-8")
    rows = [f"{10 * i}\t{i}\t{mean}" for i, mean in enumerate(curve, 1)]
    Path(folder, "scores.txt").write_text("\n".join(["steps\telapsed\tmean", *rows, "99\t"]))
    Path(folder, "progress.csv").write_text("step,elapsed,cpu_seconds\n50,5,5\n")
    manifest = {"format": 1, "metadata": {}, "step": config["steps"], "settings": {"gamma": gamma}}
    content = json.dumps(manifest | {"run": {"set_by_hooks": {}}}).encode()
    (save / "manifest.json").write_bytes(content)
    stored = {"format": 1, "sha256": hashlib.sha256(content).hexdigest(), "scores": [score]}
    Path(folder, "final.json").write_text(json.dumps(stored))


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_run_is_scored_once_by_its_last_weights_and_anew_when_extended(cli, monkeypatch):
    cli(f"train a3c my_env:Coin --steps 100 --seed 3 {QUICK} --outdir runs/deep/a")
    wanted = json.loads(cli("eval runs/deep/a --last --seed 3 --episodes 5 --json"))["mean"]
    set_random_seed(7)
    assert report("runs", episodes=5).results[0]["mean"] == pytest.approx(wanted)
    assert (last_seed(), np.random.rand()) == (7, np.random.RandomState(7).rand())

    played, play = [], scoring.play_fresh_games
    monkeypatch.setattr(scoring, "play_fresh_games", lambda *x: played.append(x[1]) or play(*x))
    Path("runs").rename("moved")
    assert (report("moved").results[0]["mean"], played) == (pytest.approx(wanted), [])
    cli("resume moved/deep/a --steps 200")
    assert (report("moved").results[0]["steps"], played) == (200, [100])
    Path("moved/deep/a/final.json").write_text('{"format": 1, "sco')
    monkeypatch.setattr(scoring, "replace_files", lambda *_: open("/", "w"))  # noqa: SIM115
    assert report("moved", episodes=2).results[0]["seeds"] == 1


def test_a_strangers_env_runs_only_once_it_is_named(cli, monkeypatch, tmp_path):
    cli(f"train a3c my_env:Lamp --steps 50 {QUICK} --outdir runs/a")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "stranger"))
    del sys.modules["my_env"]
    assert re.search("Not scored: runs.a.*not named.*--env my_env:Lamp", cli("report runs"))
    assert "my_env" not in sys.modules
    assert "each run names another" in cli("report runs --env CartPole-v1", fails=True)
    assert "Not scored" not in cli("report runs --env my_env:Lamp --episodes 1")


def test_runs_of_programs_are_scored_on_the_env_that_is_given(cli):
    for seed in (1, 2):
        train(f"runs/program/{seed}", processes=1, random_seeds=[seed])
    Learner("a3c", Cue(), outdir="runs/learner/0").learn(200, mode="in-process")
    assert columns(report("runs").runs, "seed", "state") == [(x, "finished") for x in (0, 1, 2)]
    assert "name it with --env" in report("runs").text()
    found = report("runs", env=Cue, episodes=2)
    assert columns(found.results, "seeds", "finished") == [(1, 1), (0, 2)]
    assert "--model" in found.runs[-1]["problem"]
    found = report("runs", env=Cue, model=lambda *spaces: mlp(), episodes=2)
    assert columns(found.results, "seeds") == [(1,), (2,)]


def test_stored_runs_of_earlier_formats_are_listed(cli, fixtures):
    for run in fixtures.glob("*run-format-1"):
        shutil.copytree(run, Path("runs", run.name))
    shutil.copy(fixtures / "final-format-1.json", "runs/box-run-format-1/final.json")
    found = report("runs", target=-1000)
    assert len(found.runs) == 4
    (box,) = [row for row in found.results if row["env"] == "Pendulum-v1"]
    assert (box["steps_to_target"], round(box["mean"])) == (100, -122)
    assert re.search("Pendulum-v1.* 100 +unknown", found.text())


def test_only_runs_that_differ_by_seed_alone_are_pooled(cli):
    fake_run("runs/a", 0, 1)
    fake_run("runs/b/c/d", 1, 3, eval_interval=7, agent={"gamma": 0.9})
    fake_run("runs/longer", 2, 5, steps=200)
    fake_run("runs/other-default", 2, 6, gamma=0.5)
    fake_run("runs/other-env", 0, 7, env_args={"size": 2})
    fake_run("runs/stopped", 3, 99, kind="except")
    fake_run("runs/twice", 1, 99)
    shutil.copytree("runs/a", "runs/copy")
    Path("runs/link").symlink_to(Path("runs").absolute())
    Path("runs/damaged").mkdir()
    for name in ("scores.txt", "run.toml"):
        Path("runs/damaged", name).write_text("?")
    found = report(["runs", "runs/a"])
    assert columns(
        found.results, "env", "variant", "seeds", "unfinished", "repeated", "failed"
    ) == [
        ("E", "a3c gamma=0.9 steps=100", 2, 1, 2, 0),
        ("E", "a3c steps=200", 1, 0, 0, 0),
        ("E", "a3c steps=100", 1, 0, 0, 0),
        ("unnamed env", "unknown", 0, 0, 0, 1),
        ("E size=2", "a3c steps=100", 1, 0, 0, 0),
    ]
    assert columns(found.results, "mean", "high")[0] == pytest.approx((2, 2 + 12.706), abs=0.01)
    for words in ("2 of 3", "Unfinished: runs/stopped", "Repeated: runs/copy", "is not TOML"):
        assert words in found.text()


def test_a_studys_failed_and_unstarted_runs_stay_in_their_rows(cli):
    cli(f"study a3c my_env:Lamp --seeds 3 --steps 50 --vary lr=0.1,0.2 {QUICK} --outdir s")
    first, second = sorted(Path("s").glob("*/*/"))
    for folder in [first / "seed1", first / "seed2", second]:
        shutil.rmtree(folder)
    (first / "seed1").mkdir()
    (first / "seed1/failed.txt").write_text("It broke.")
    found = report("s", target=0)
    rows = columns(found.results, "variant", "seeds", "failed", "unfinished")
    assert rows == [("a3c lr=0.1", 1, 1, 1), ("a3c lr=0.2", 0, 0, 3)]
    assert re.search("Failed: .*seed1. It broke.", found.text())
    assert found.results[0]["steps_to_target"] == math.inf


@pytest.mark.parametrize(
    ("key", "values", "wanted"),
    [
        ("env_args.map", ["a b", "b"], [("E map=a b", "a3c"), ("E map=b", "a3c")]),
        ("max_episode_len", [5, 50], [(f"E max_episode_len={x}", "a3c") for x in (5, 50)]),
        ("env_args.num_envs", [2, 4], [("E", f"a3c env_args.num_envs={x}") for x in (2, 4)]),
    ],
)
def test_a_varied_setting_names_either_the_env_or_the_variant(cli, key, values, wanted):
    ledger = Ledger(Path("s"))
    for x in values:
        settings = {"algorithm": "a3c", "env": "E", key: x}
        ledger.add(Combination("", f"a3c {key}={x}", [key], settings), [0])
    ledger.write()
    assert columns(report("s").results, "env", "variant") == wanted
    assert "no run's credential" in cli("report s --env-arg map=c", fails=True)


def test_runs_that_chose_a_winner_are_not_pooled_with_others(cli):
    Trial(1, {}, {}).write(Path("t/trials"))
    fake_run("t/trials/trial1/E", 1_000_001, 99)
    assert columns(report("t").results, "mean") == [(99,)]
    ledger = Ledger(Path("t", RECHECK))
    finalist = Combination("trial1", "trial1", [], {"algorithm": "a3c", "env": "E"})
    fake_run(*ledger.add(finalist, [1000]), 1000, 5)
    ledger.write()
    assert columns(report("t").results, "variant", "mean") == [("trial1", 5)]
    assert "shown by its recheck" in report("t").text()
    fake_run("later", 0, 1)
    assert columns(report(["t", "t/trials", "later"]).results, "variant", "mean") == [
        ("a3c tune=recheck", 5),
        ("a3c tune=trials", 99),
        ("a3c", 1),
    ]


def test_seeds_that_miss_the_target_count_in_its_median(cli):
    for seed, curve in enumerate([[500, 0, 0], [0, 0, 480], [0, 0, 0]]):
        fake_run(f"runs/{seed}", seed, 0, curve, env="CartPole-v1")
    names = "target", "reached", "steps_to_target", "cpu_seconds_to_target"
    assert columns(report("runs").results, *names) == [(475, 2, 30, 3)]
    rows = json.loads(cli("report runs --json --target CartPole-v1=490"))["results"]
    assert columns(rows, *names) == [(490, 1, None, None)]
    assert re.search("1 of 3 +never", cli("report runs --target 490"))


def test_variants_are_compared_across_envs_by_normalised_scores(cli):
    for seed in range(5):
        for lr, share in [(0.1, 0.25), (0.2, 0.75)]:
            scores = {"A": 1000 * share, "B": share - 1, "ALE/Pong-v5": -20.7 + 35.3 * share}
            for env, score in scores.items():
                fake_run(f"runs/{env}/{lr}/{seed}", seed, score, [-1, 0], env=env, lr=lr)
    fake_run("runs/lone", 0, 0, env="A", lr=0.3)
    found = json.loads(cli("report runs --json --bounds A=0,1000"))
    assert columns(found["scales"], "zero", "one") == [(0, 1000), (-20.7, 14.6), (-1, 0)]
    assert columns(found["aggregates"], "variant", "iqm") == [
        ("a3c lr=0.2", pytest.approx(0.75)),
        ("a3c lr=0.1", pytest.approx(0.25)),
    ]
    assert columns(found["comparisons"], "variant", "other", "probability", "is_clear")[:2] == [
        ("a3c lr=0.2", "a3c lr=0.1", 1, True),
        ("a3c lr=0.1", "a3c lr=0.3", 1, False),
    ]
    assert "lr=0.3 has no IQM" in found["notes"][0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--target F=1", "the env of no run"),
        ("--target nan", "finite number"),
        ("--target 1 --target E=2", "once for all"),
        ("--bounds E=2,1", "then a higher one"),
        ("--bounds E=2", "then a higher one"),
        ("--bounds 0,1", "ENV=LOW,HIGH"),
        ("--model a:b", "no run lacks"),
        ("--out a.doc", "ends in .html"),
        ("--csv --json", "not allowed"),
        ("absent", "There is no absent"),
    ],
)
def test_mistakes(cli, flags, said):
    fake_run("runs/a", 0, 1)
    assert said in cli(f"report runs {flags}", fails=True)


def test_names_stay_text_in_every_format(cli):
    name, hostile = r"=<b>$\x$|a_b&[c](d)--%", "\x1b[2J\n<i>"
    for number, value in enumerate([hostile, "_"]):
        fake_run(f"runs/{number}", 0, -1, [1, 2], env=name, agent={"note": value})
    text = cli("report runs --out out/r.html")
    assert name in text
    assert r"note=\x1b[2J\n<i>" in text
    assert (
        columns(csv.DictReader(io.StringIO(cli("report runs --csv"))), "env", "mean")
        == [(f"'{name}", "-1.0")] * 2
    )
    assert r"| =\<b\>\$\\x\$\|a\_b\&\[c\](d)--% |" in cli("report runs --markdown")
    latex = r"=\textless{}b\textgreater{}\$\textbackslash{}x\$\textbar{}a\_b\&{[}c{]}(d)-{}-\% &"
    assert latex in cli("report runs --latex")
    page = Path("out/r.html").read_text()
    assert not re.search("<[bi]>|<script|http|\x1b", page.replace("http-equiv", ""))
    svg = ElementTree.fromstring(base64.b64decode(re.search('base64,(.*?)"', page)[1]))
    assert {r"a3c note=\x1b[2J\n<i>", "Steps", "Seconds of training"} <= set(svg.itertext())
    cli("plot runs")
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("x", "wanted"), [("steps", [10, 20, 30]), ("time", [1, 2, 3])])
def test_each_env_has_a_panel_and_seeds_make_a_band(cli, x, wanted):
    for seed, curve in enumerate([[0, 2, 9], [1, 2], [2, 2, 4]]):
        fake_run(f"runs/a/{seed}", seed, 0, curve)
    fake_run("runs/b", 0, 0, [7, 7, 7], env="F")
    figure = draw(group_runs(find_runs(["runs"])), [(x, "score")])
    assert [axes.get_title("left") for axes in figure.axes] == ["E", "F"]
    np.testing.assert_equal(figure.axes[0].lines[0].get_data(), (wanted, [1, 2, 5]))
    corners = figure.axes[0].collections[0].get_paths()[0].vertices
    ends = {round(y, 2) for at, y in corners if at == wanted[0]}
    assert ends == {round(1 + sign * 4.303 / 3**0.5, 2) for sign in (-1, 1)}
