"""progress.csv and TensorBoard."""

import math
import shutil
import time

import gymnasium as gym
import numpy as np
import pytest
from dqn_toys import MODES, make_dqn, train_dqn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from toys import Cue, Idle, OneState, make_acer, make_agent, make_q, read_table, train

from asyncrl.callbacks import History
from asyncrl.experiments import LinearInterpolationHook, train_agent_with_evaluation
from asyncrl.nn import Branched
from asyncrl.policies import ACERContinuousActionHead, BoundedGaussianHead
from asyncrl.utils import set_random_seed

COMMON = ["step", "elapsed", "steps_per_second", "learning_rate"]
OF_POLICIES = ["loss", "entropy", "gradient_norm", "mean_value"]
OF_Q = ["loss", "gradient_norm", "mean_q"]


def train_here(outdir, agent, env=None, steps=200, **options):
    train_agent_with_evaluation(agent, env or Cue(), steps, None, None, None, outdir, **options)
    return read_table(outdir / "progress.csv")


def make_gaussian(**options):
    policy = nn.Sequential(nn.Linear(3, 2), BoundedGaussianHead([-2], [2]))
    return make_agent(Branched(policy, nn.Linear(3, 1)), **options)


@pytest.mark.parametrize(
    ("make", "env", "names"),
    [
        (make_agent, Cue, OF_POLICIES),
        (make_gaussian, lambda: gym.make("Pendulum-v1"), OF_POLICIES),
        (make_acer, Cue, OF_POLICIES),
        (make_q, Cue, OF_Q),
        (lambda **options: make_dqn(replay_start_size=5, **options), Cue, OF_Q),
    ],
    ids=["a3c", "gaussian", "acer", "q", "dqn"],
)
def test_the_backends_report_the_same_figures_for_one_update(tmp_path, make, env, names):
    rows = []
    for backend in ("compiled", "torch"):
        set_random_seed(0)
        rows.append(train_here(tmp_path / backend, make(backend=backend), env(), steps=5)[-1])
    assert list(rows[0]) == list(rows[1]) == [*COMMON, *names, "cpu_seconds"]
    for name in names:
        assert rows[0][name] == pytest.approx(rows[1][name], rel=1e-3)
        assert rows[0][name] != 0


def test_the_figures_of_a_known_update(tmp_path, backend):
    model = nn.Sequential(nn.Linear(2, 2))
    nn.init.zeros_(model[0].weight)
    nn.init.constant_(model[0].bias, 3)
    agent = make_q(model=model, t_max=1, gamma=0, max_grad_norm=0.1, backend=backend)
    (row,) = train_here(tmp_path, agent, OneState(), steps=1)
    # Q is 3 and its target is 1. The error reaches two weights and a bias.
    assert (row["mean_q"], row["loss"], row["learning_rate"]) == (3, 2, 0.01)
    assert row["gradient_norm"] == pytest.approx(2 * math.sqrt(3), rel=1e-5)


def test_continuous_acer_reports_the_loss_of_q(tmp_path):
    class NoAdvantage(nn.Module):
        def forward(self, pair):
            return 0 * pair[1]

    env, value = OneState(), nn.Linear(2, 1)
    env.action_space = gym.spaces.Box(-1, 1, (1,))
    nn.init.zeros_(value.weight)
    nn.init.constant_(value.bias, 4)
    policy = nn.Sequential(nn.Linear(2, 2), BoundedGaussianHead([-1], [1]))
    agent = make_acer(ACERContinuousActionHead(policy, value, NoAdvantage()), t_max=1, gamma=0)
    (row,) = train_here(tmp_path, agent, env, steps=1)
    assert (row["mean_value"], row["loss"]) == (4, (4 - 1) ** 2 / 2)


@pytest.mark.parametrize("options", [{}, {"synchronous": True}], ids=str)
def test_workers_fill_the_table_and_tensorboard(tmp_path, options):
    def set_rate(env, agent, value):
        agent.optimizer.param_groups[0]["lr"] = value

    history, hooks = History(), [LinearInterpolationHook(1000, 0.02, 0.005, set_rate)]
    options = {"global_step_hooks": hooks, "callbacks": [history], **options}
    train(tmp_path, steps=2000, use_tensorboard=True, **options)
    rows = read_table(tmp_path / "progress.csv")
    np.testing.assert_equal(rows, history.progress)
    assert (rows[-1]["step"], rows[-1]["learning_rate"]) == (2000, 0.005)
    assert all(map(math.isfinite, rows[-1].values()))
    assert 0 < rows[-1]["entropy"] < math.log(2)

    board = EventAccumulator(str(tmp_path)).Reload()
    for name in ["steps_per_second", "learning_rate", *OF_POLICIES]:
        logged = {x.step: x.value for x in board.Scalars(f"train/{name}")}
        known = {row["step"]: row[name] for row in rows if not math.isnan(row[name])}
        assert logged == pytest.approx(known)
    assert {x.value for x in board.Scalars("episode/length")} == {10}
    assert all(0 <= x.value <= 10 for x in board.Scalars("episode/return"))


@pytest.mark.parametrize("mode", MODES)
def test_whoever_learns_for_dqn_reports(tmp_path, mode):
    train_dqn(mode, tmp_path, make_dqn())
    last = read_table(tmp_path / "progress.csv")[-1]
    assert last["step"] == 200
    assert all(last[name] > 0 for name in OF_Q)


def test_a_short_run_has_many_rows_and_a_resume_drops_the_stale_ones(tmp_path):
    first = train_here(tmp_path, make_agent(), steps=1000, checkpoint_freq=600)
    assert len(first) >= 25
    shutil.rmtree(tmp_path / "1000_finish")
    with (tmp_path / "progress.csv").open("a") as file:
        file.write("5,0.")  # As a kill may leave it.

    rows = train_here(tmp_path, make_agent(lr=0.5), steps=900, resume=True)
    kept = [row for row in first if row["step"] <= 600]
    np.testing.assert_equal(rows[: len(kept)], kept)
    steps, elapsed = ([row[name] for row in rows] for name in ("step", "elapsed"))
    assert steps == sorted(set(steps))
    assert elapsed == sorted(elapsed)
    assert steps[-1] == 900


@pytest.mark.parametrize("workers", [0, 2])
def test_cpu_seconds_are_of_all_processes_and_calls_and_not_of_waiting(tmp_path, workers):
    def work(env, agent, step):
        time.sleep(0.004)
        until = time.process_time() + 0.004
        while time.process_time() < until:
            pass

    for steps in (50, 100):
        options = {"steps": steps, "resume": True}
        if workers:
            train(tmp_path, global_step_hooks=[work], **options)
        else:
            train_here(tmp_path, make_agent(), step_hooks=[work], **options)
    assert 0.4 <= read_table(tmp_path / "progress.csv")[-1]["cpu_seconds"] < 0.78


def test_an_agent_without_figures_has_the_common_columns(tmp_path):
    rows = train_here(tmp_path, Idle())
    assert list(rows[-1]) == [*COMMON, "cpu_seconds"]
    assert math.isnan(rows[-1]["learning_rate"])
