"""Awkward games, on a fake emulator under the real wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from toys import Idle, read_table, train

from asyncrl.wrappers.atari_game import AtariGame
from asyncrl.wrappers.atari_screen import ColourScreen
from asyncrl.wrappers.atari_wrappers import wrap_deepmind


class FakeGame(gym.Env):
    """Its screen shows the game's number. It is its own `ale`, and counts frames from FIRE on."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, deaths=(), ends=(), counts_noops=False):
        self.ale, self.deaths, self.ends, self.counts_noops = self, deaths, ends, counts_noops
        self.number = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.frame = self.number + 1, 0
        return None, {}

    def act(self, action):
        assert not self.game_over(), "a finished game was stepped"
        self.frame += bool(self.frame or action or self.counts_noops)
        return 0.5 if self.frame else 0

    def game_over(self, with_truncation=True):
        return self.number <= len(self.ends) and self.frame >= self.ends[self.number - 1]

    def game_truncated(self):
        return False

    def lives(self):
        return 3 - sum(self.frame >= death for death in self.deaths)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def getMinimalActionSet(self):
        return [0, 1, 2]

    def getScreenDims(self):
        return 210, 160

    def getScreen(self, screen):
        screen[:] = self.number

    getScreenGrayscale = getScreenRGB = getScreen


def wrapped(game, **options):
    return wrap_deepmind(AtariGame(game, ColourScreen), **options)


def test_a_lost_life_keeps_the_game_but_any_other_reset_does_not():
    env = wrapped(FakeGame(deaths=[4]))
    env.reset()
    assert env.step(1)[2]
    assert np.all(env.reset()[0] == 1)
    assert np.all(env.reset()[0] == 2)


def test_a_game_that_ends_on_the_idle_step_is_really_reset():
    env = wrapped(FakeGame(deaths=[4], ends=[6]))
    env.reset()
    *_, terminated, _, info = env.step(1)
    assert terminated
    assert "life_lost" not in info
    assert info["game_score"] == 3
    assert np.all(env.reset()[0] == 2)
    env.step(1)


@pytest.mark.parametrize("end", [2, 6])
@pytest.mark.parametrize("episode_life", [True, False])
def test_a_game_that_ends_during_the_presses_gives_a_frame_of_the_next(end, episode_life):
    env = wrapped(FakeGame(ends=[end]), fire_reset=True, episode_life=episode_life)
    assert np.all(env.reset()[0] == 2)


def test_a_game_that_ends_during_the_noops_gives_a_frame_of_the_next():
    assert np.all(wrapped(FakeGame(ends=[1], counts_noops=True)).reset()[0] == 2)


def test_the_last_frame_of_a_game_is_fresh():
    game = FakeGame(ends=[1])
    env = wrapped(game)
    env.reset()
    game.getScreen = game.getScreenGrayscale = lambda screen: screen.fill(99)
    assert np.all(env.step(1)[0][-1] == 99)


class Fire(Idle):
    def act(self, obs, info=None):
        return 1


@pytest.mark.parametrize(("limit", "deaths"), [("inside", [12, 24]), ("trainer", [])])
def test_a_time_limit_resets_the_game_and_logs_it_whole_and_unclipped(tmp_path, limit, deaths):
    def make_env(index, test):
        env = AtariGame(FakeGame(deaths), ColourScreen)
        return wrap_deepmind(gym.wrappers.TimeLimit(env, 10) if limit == "inside" else env)

    options = {"max_episode_len": 10 if limit == "trainer" else None, "processes": 1}
    train(tmp_path, agent=Fire(), make_env=make_env, steps=40, **options)
    scores = [game["score"] for game in read_table(tmp_path / "episodes.csv")]
    assert scores == [20] * (5 if deaths else 4)  # Ten steps that pay 2 each.
