"""A sick run says so once, and a healthy one says nothing."""

import logging

import numpy as np
import pytest
from toys import Cue, make_agent

from asyncrl.experiments import train_agent_with_evaluation
from asyncrl.experiments.supervisor.health import Health

BOX = "Box(-1.0, 1.0, (2,), float32)"


def ramp(first, last):
    return np.interp(range(100), [0, 5, 20], [first, first, last])


def findings(caplog):
    return [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("scores", "noise", "entropy", "explained", "space", "said"),
    [
        ((5, 5), 1, (0.7, 0.001), 0.5, "Discrete(2)", "entropy has collapsed"),
        ((5, 2), 1, (2.8, -9), 0.5, BOX, "entropy has collapsed"),
        ((5, 4), 1, (0.7, 0.6), -0.1, "Discrete(2)", "values explain nothing"),
        ((0, 0), 0, (0.7, 0.7), 0.5, "Discrete(2)", "no reward"),
        ((-200, -200), 0, (np.nan, np.nan), np.nan, "Discrete(3)", "scored -200"),
        ((5, 10), 1, (0.7, 0), -0.1, "Discrete(2)", None),  # Solved.
        ((-5, 0), 0, (0.7, 0), np.nan, "Discrete(2)", None),  # 0 is the best.
        ((0, 0), 0, (0.01, 0), np.nan, "Discrete(2)", None),  # And it began there.
        ((10, 10), 0, (0.7, 0), 0, "Discrete(2)", None),
        ((5, 5), 1, (0.7, 0.6), 0.5, "Discrete(2)", None),  # Only slow.
        ((5, 5), 1, (-1, -3), 0.5, BOX, None),
        ((5, 10), 1, (2.8, -9), 0.5, BOX, None),
    ],
)
@pytest.mark.parametrize("first_step", [0, 1])
def test_the_diagnosis(caplog, scores, noise, entropy, explained, space, said, first_step):
    health, random = Health(first_step, 100_000, logging.getLogger()), np.random.default_rng(0)
    health.action_space = space
    for number, (mean, nats) in enumerate(zip(ramp(*scores), ramp(*entropy), strict=True), 1):
        health.add_statistics({"entropy": nats, "explained_variance": explained})
        health.add_games(random.normal(mean, noise, 10).tolist())
        health.check(1000 * number)
    assert [said in line for line in findings(caplog)] == [True] * bool(said and not first_step)


@pytest.mark.parametrize(
    ("means", "stdev", "has_fallen"),
    [
        ([20, 500, 500, 9, 9, 9, 9, 9], 10, True),
        ([-500, -90, -85, -480, -500, -500], 10, True),
        ([20, 500, 500, 9, 9, 500, 9], 10, False),  # Dips.
        ([20, 20, 500, 20, 20, 20, 20], 10, False),  # One lucky evaluation.
        ([500, 500, 500, 450, 450, 450], 0, False),
        ([0, 3, 3, 0, 0, 0], 10, False),  # Within the noise.
        ([-9, 0, 0, 0, 0, 0], 0, False),
    ],
)
def test_a_fall(caplog, means, stdev, has_fallen):
    health = Health(0, 10_000, logging.getLogger())
    for step, mean in enumerate(means):
        health.add_evaluation(step, {"mean": mean, "stdev": stdev, "episodes": 20})
    assert ["has fallen" in line for line in findings(caplog)] == [True] * has_fallen


@pytest.mark.parametrize(("games", "lines"), [(60, 0), (90, 1)])
def test_a_task_with_long_games_gets_time_to_find_its_goal(caplog, games, lines):
    health = Health(0, 50_000, logging.getLogger())
    for game in range(1, 101):
        health.add_games([-500 if game <= games else -100])
        health.check(500 * game)
    assert len(findings(caplog)) == lines


@pytest.mark.parametrize(
    ("steps", "reports", "lines"), [(2000, 50, 0), (10**5, 5, 0), (10**5, 50, 1)]
)
def test_new_values_need_explain_nothing(caplog, steps, reports, lines):
    health = Health(0, steps, logging.getLogger())
    for report in range(1, reports + 1):
        health.add_statistics({"explained_variance": 0})
        health.add_games([0, 1] * 10)
        health.check(steps * report // reports)
    assert len(findings(caplog)) == lines


class Paid(Cue):
    def __init__(self, pay):
        super().__init__()
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.pay(reward, self.total_steps), *rest


@pytest.mark.parametrize(
    ("pay", "lr", "said"),
    [
        (lambda reward, step: reward - 1, 0.01, None),
        (lambda reward, step: 0, 0.01, "no reward"),
        (lambda reward, step: reward, 100, "entropy has collapsed"),
        (lambda reward, step: reward * (step < 1000), 0.01, "has fallen"),
    ],
)
def test_real_runs(tmp_path, caplog, pay, lr, said):
    agent, env = make_agent(lr=lr, gamma=0), Paid(pay)
    train_agent_with_evaluation(agent, env, 3000, None, 2, 300, tmp_path)
    assert caplog.text.count(said) == 1 if said else not findings(caplog)
