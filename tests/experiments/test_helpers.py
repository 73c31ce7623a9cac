import argparse
import json
import statistics
from pathlib import Path

import pytest
from toys import Cue, Idle

from asyncrl.experiments import LinearInterpolationHook, eval_performance, prepare_output_dir


class Growing(Cue):
    """Game n lasts n steps, and pays 1 for each."""

    games = 0

    def reset(self, **options):
        self.games += 1
        return super().reset(**options)

    def step(self, action):
        return super().step(action)[0], 1, self.t == self.games, False, {}


@pytest.mark.parametrize(
    ("n_steps", "n_episodes", "max_len", "scores"),
    [(None, 4, None, [1, 2, 3, 4]), (9, None, None, [1, 2, 3]), (None, 4, 2, [1, 2, 2, 2])],
)
def test_evaluation_counts_finished_games(n_steps, n_episodes, max_len, scores):
    stats = eval_performance(Growing(), Idle(), n_steps, n_episodes, max_len)
    want = [
        f(scores) for f in (len, statistics.mean, statistics.median, statistics.stdev, max, min)
    ]
    got = [stats[name] for name in ("episodes", "mean", "median", "stdev", "max", "min")]
    assert got == pytest.approx(want)


def test_an_unfinished_game_counts_if_it_is_the_only_one():
    env = Growing()
    env.games = 10
    stats = eval_performance(env, Idle(), 4, None)
    assert (stats["episodes"], stats["mean"], stats["stdev"], stats["truncated"]) == (1, 4, 0, 1)


@pytest.mark.parametrize(("total", "want"), [(5, [8, 6, 4, 2, 0, 0]), (1, [0] * 6)])
def test_linear_interpolation(total, want):
    values = []
    hook = LinearInterpolationHook(total, 8, 0, lambda env, agent, value: values.append(value))
    for step in range(1, 7):
        hook(None, None, step)
    assert values == want


def test_each_output_folder_is_new_and_holds_no_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", token := tmp_path.name[::-1])
    args = argparse.Namespace(rate=0.5, path=Path("a b"))
    folders = [Path(prepare_output_dir(args, tmp_path, None, ["x", "a b"], "same")) for _ in "12"]
    assert folders[0] != folders[1]
    assert json.loads((folders[1] / "args.txt").read_text()) == {"rate": 0.5, "path": "a b"}
    assert (folders[1] / "command.txt").read_text() == "x 'a b'"
    assert not any(token.encode() in path.read_bytes() for path in folders[1].iterdir())


def test_a_named_output_folder_is_backed_up(tmp_path):
    for number in (1, 2):
        prepare_output_dir({"n": number}, tmp_path, exp_id="mine")
    (backup,) = tmp_path.glob("mine.*.backup")
    numbers = [json.loads((x / "args.txt").read_text())["n"] for x in (backup, tmp_path / "mine")]
    assert numbers == [1, 2]
