"""Each mistake is named before any work starts."""

import sys

import gymnasium as gym
import pytest
from parallel_games import Aim, Meet, Nim, Recall, Scribe
from pettingzoo.utils.conversions import parallel_to_aec

from asyncrl import presets
from asyncrl.experiments import train_agent_async
from asyncrl.multiagent import Independent, Team, ZeroSum, evaluate, train_async


class Uneven(Meet):
    render_mode = None

    def action_space(self, agent):
        return gym.spaces.Discrete(2 + (agent == "a"))


class OldReset(Meet):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0]


class WideMask(Meet):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.each({"action_mask": [1, 1, 1, 1]})


class WideView(Meet):
    def reset(self, seed=None, options=None):
        return self.each([0.0] * 9), super().reset(seed)[1]


def dqn(**settings):
    return Team(Meet(), lambda spaces: presets.make_agent("dqn", spaces, **settings))


def pair():
    return Independent(Meet(), lambda _: Scribe())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Independent(parallel_to_aec(Uneven())), "turn_based_aec_to_parallel"),
        (lambda: Independent(gym.make("CartPole-v1")), "use train_agent_async"),
        (lambda: Independent(Meet([])), "possible_agents"),
        (lambda: Independent(Meet([1, "1"])), "Several players are named '1'"),
        (lambda: Independent(Meet(), "sac"), "algorithm is 'sac'; use 'a3c' or"),
        (lambda: Independent(Meet(), {"a": "a3c"}), r"one for each of \['a', 'b'\]"),
        (lambda: Independent(Meet(), Scribe()), "use Team to share a policy"),
        (lambda: Independent(Meet(), lambda _: None), "The agent for 'a' is None"),
        (lambda: Independent(Aim(), "n-step-q"), "A3C"),
        (lambda: Team(Uneven()), "Pad them alike, or use Independent"),
        (lambda: ZeroSum(Meet("abc")), "two players"),
        (lambda: evaluate(Meet(), pair(), 1, random_players="a"), "list some of"),
        (lambda: evaluate(Meet(), Scribe(), 1), "pass an Independent"),
    ],
)
def test_bad_players(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize(
    ("make_players", "game", "options", "message"),
    [
        (pair, Meet, {"synchronous": True}, "synchronous is True, but"),
        (pair, Meet, {"stepz": 1}, "stepz is no option"),
        (pair, Meet, {"max_episode_len": 0}, "max_episode_len is 0"),
        (dqn, WideView, {}, r"has shape \(9,\), but its space is"),
        (pair, Nim, {}, "Player 'a' has Discrete.8., not Discrete.3."),
        (pair, lambda: Meet("ac"), {}, "The env's players are"),
        (pair, OldReset, {}, r"reset must return \(observations, infos\)"),
        (pair, WideMask, {}, "Player 'a': The action mask"),
        (lambda: dqn(prioritized=True), Meet, {}, "'team': Only one process may draw"),
        (lambda: dqn(hindsight=True), Meet, {}, "hindsight only on a single agent's env"),
        (lambda: Team(Recall(), dqn().members["team"]), Recall, {}, "The agent for 'team'"),
    ],
)
def test_a_bad_run_makes_no_folder(tmp_path, make_players, game, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train_async(tmp_path / "run", 2, lambda *_: game(), make_players(), steps=9, **options)
    assert not (tmp_path / "run").exists()


def test_the_single_agent_trainer_names_the_right_one(tmp_path):
    with pytest.raises(ValueError, match=r"multiagent\.train_async"):
        train_agent_async(tmp_path, 1, lambda *_: Meet(), agent=pair(), steps=9)


def test_a_missing_extra_names_its_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[pettingzoo\]"'):
        Independent(Meet())
