"""Searches whose answers are known, since the env's own argument sets the score."""

import os
import shlex
import shutil
import signal
import statistics
import tomllib
from pathlib import Path

import pytest
from processes import happens, job, live_members, wait_until
from study_toys import QUICK

from asyncrl.cli.main import main
from asyncrl.config.algorithms import ALGORITHMS
from asyncrl.study import grid, tune
from asyncrl.study.plan import Combination
from asyncrl.study.spaces import Choice, Range, read_space, usual_space
from asyncrl.study.trials import Advisor, Trial, merits, read_trials

SEARCH = f"tune a3c study_toys:Peak {QUICK} --mode in-process --space env_args.x=0.0..1 --outdir t"


def test_a_killed_search_goes_on_and_its_config_trains(cli):
    command = f"{SEARCH} --trials 6 --finalists 2 --seeds 1"
    with job(lambda: main(shlex.split(command))) as process:
        wait_until(lambda: len(list(Path("t").glob("trials/*/*/final.json"))) >= 3)
        os.kill(process.pid, signal.SIGKILL)
        assert happens(lambda: not live_members(process.pid), 10)
    before = {x: x.stat().st_mtime_ns for x in Path("t").glob("trials/*/*/final.json")}
    assert "The best is trial" in cli(command)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    tried = [x.chosen["env_args.x"] for x in read_trials(Path("t/trials")).values() if x.number]
    best = tomllib.loads(Path("t/best.toml").read_text())["env_args"]["x"]
    assert len(set(tried)) == 5 and best == min(tried, key=lambda x: abs(x - 0.3))
    assert [x.name for x in Path("t/recheck").glob("*/*/seed*")] == ["seed1000"] * 3
    cli("train --config t/best.toml --outdir a")
    assert f"Mean score: {-abs(best - 0.3):.5g}" in cli("eval a --episodes 1")
    assert "steps=40, not steps=50" in cli(f"{command} --steps 50", fails=True)


@pytest.mark.slow
def test_hopeless_trials_stop_early_on_several_envs(cli):
    options = {"steps": 1000, "eval_episodes": 1, "hook": ["study_toys:dawdle"], "cores": 1}
    options |= {"space": {"env_args.x": "0.0..1"}, "trials": 14, "finalists": 1, "seeds": 1}
    tuned = tune("a3c", ["study_toys:Peak", "study_toys:Tall"], outdir="t", **options)
    trials = list(read_trials(Path("t/trials")).values())
    pruned = [x for x in trials if x.state == "pruned"]
    assert pruned and all(x.number >= 5 for x in pruned)
    for trial in pruned:
        assert not list(Path("t/trials", trial.name).glob("*/*_finish"))
        assert abs(trial.chosen["env_args.x"] - 0.3) > abs(tuned.settings["env_args.x"] - 0.3)
    assert [x.name for x in tuned.configs.values() if x.exists()] == [
        "best-study_toys-Peak.toml",
        "best-study_toys-Tall.toml",
    ]


def test_the_sampler_closes_in_on_the_best():
    space = {"x": Range(0, 1, False, False), "size": Choice([[1], [2], [3]])}
    advisor, trials = Advisor(space, ["env"]), {}
    for number in range(40):
        chosen = advisor.choose(number, trials)
        score = -abs(chosen["x"] - 0.3) - 0.2 * (chosen["size"] != [2])
        trials[number] = Trial(number, chosen, {}, "finished", {"env": score})
    last = [x.scores["env"] for x in list(trials.values())[-15:]]
    assert statistics.median(last) > -0.15  # Random draws have -0.4.


def test_a_trial_is_hopeless_below_the_median_after_a_while():
    advisor = Advisor({}, ["env"])
    for score in range(5):
        advisor.note_finished(Trial(score, {}, {}, curves={"env": [[10, score], [50, score]]}))

    def verdicts(number, score):
        trial = Trial(number, {}, {})
        return [advisor.is_hopeless(trial, "env", step, score, step / 100) for step in (10, 50)]

    assert verdicts(5, 1.9) == [False, True]
    assert verdicts(6, 2.1) == verdicts(0, 1.9) == [False, False]  # The defaults always finish.


def test_an_envs_scale_does_not_decide():
    scores = {"x": {"a": 1000, "b": 0}, "y": {"a": 900, "b": 1}, "z": {"a": 0, "b": 0.5}}
    assert merits(scores) == {"x": 0.5, "y": 0.95, "z": 0.25}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_has_a_space_that_it_takes(algorithm):
    space = usual_space(algorithm)
    assert len(space) >= 5
    for end in (0, -1):
        chosen = {key: dimension.values[end] for key, dimension in space.items()}
        grid.check(
            Combination("", "", [], {"algorithm": algorithm, "env": "CartPole-v1"} | chosen), False
        )


def test_a_range_takes_its_type_from_the_setting():
    fields = {"gae_lambda": "0..1", "t_max": "1e1..1e2", "env_args": {"n": "2..5"}}
    assert read_space(fields, "a3c") == {
        "agent.gae_lambda": Range(0, 1, log=False, is_whole=False),
        "agent.t_max": Range(10, 100, log=True, is_whole=True),
        "env_args.n": Range(2, 5, log=False, is_whole=True),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a3c,acer CartPole-v1", "one algorithm"),
        ("a3c CartPole-v1 --space gamma=0.5..2", "gamma is 2"),
        ("a3c CartPole-v1 --space lr=1..0.1", "must rise"),
        ("a3c CartPole-v1 --space lr=0.1", "two or more values"),
        ("a3c CartPole-v1 --space bta=0,1", "Did you mean beta?"),
        ("a3c CartPole-v1 --space lr=0.1,1 --lr 1", "both set and searched"),
        ("a3c CartPole-v1 --seeds 1e6", "over 100,000 runs"),
    ],
)
def test_a_mistake_comes_before_any_trial(cli, words, message):
    assert message in cli(f"tune {words} --outdir t", fails=True)
    assert not Path("t").exists()


def test_a_search_of_format_1_goes_on_with_the_usual_space(cli, fixtures, caplog):
    shutil.copytree(fixtures / "tune-format-1", "t")
    fixed = f"study_toys:Peak {QUICK} --mode in-process --gamma 0.5 --outdir t"
    cli(f"tune a3c {fixed} --trials 2 --seeds 1")
    assert "Searching lr, hidden_sizes," in caplog.text  # Not gamma, which is set.
    assert tomllib.loads(Path("t/best.toml").read_text())["env_args"] == {"x": 0.25}
