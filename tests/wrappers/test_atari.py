"""The real emulator, against Gymnasium's own wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from toys import Idle

from asyncrl.experiments import eval_performance
from asyncrl.wrappers.atari_wrappers import game_name, make_atari, wrap_deepmind


@pytest.mark.parametrize(
    ("env_id", "steps"),
    [
        ("BreakoutNoFrameskip-v4", 500),
        ("ALE/Breakout-v5", 300),
        ("PongNoFrameskip-v4", 200),
        ("BeamRiderNoFrameskip-v4", 300),
        ("SpaceInvadersNoFrameskip-v4", 600),
        ("AirRaidNoFrameskip-v4", 100),  # A taller screen, with the PAL palette.
        ("JourneyEscapeNoFrameskip-v4", 100),
    ],
)
def test_frames_and_rewards_equal_gymnasiums(env_id, steps):
    ours = wrap_deepmind(make_atari(env_id), episode_life=False, clip_rewards=False)
    theirs = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    theirs = gym.wrappers.FrameStackObservation(theirs, 4)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    for action in np.random.randint(ours.action_space.n, size=steps):
        got, want = ours.step(action), theirs.step(action)
        assert got[1:4] == want[1:4]
        if got[2]:  # Gymnasium's last frame is stale.
            got, want = ours.reset(), theirs.reset()
        np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.parametrize(
    ("env_id", "name", "sticky"),
    [
        ("Breakout", "Breakout", 0),
        ("breakout", "Breakout", 0),
        ("space_invaders", "SpaceInvaders", 0),
        ("Q*bert", "Qbert", 0),
        ("BreakoutNoFrameskip-v4", "Breakout", 0),
        ("Breakout-v4", "Breakout", 0),
        ("ALE/Breakout-v5", "Breakout", 0.25),
    ],
)
def test_every_spelling_skips_four_frames(env_id, name, sticky):
    env = wrap_deepmind(make_atari(env_id))
    ale = env.unwrapped.ale
    env.reset()
    start = ale.getEpisodeFrameNumber()
    env.step(0)
    assert 1 <= start <= 30
    assert ale.getEpisodeFrameNumber() == start + 4
    assert ale.getFloat("repeat_action_probability") == sticky
    assert ale.getInt("max_num_frames_per_episode") == 108_000
    assert game_name(env_id) == name


def test_an_unknown_game_gets_suggestions():
    with pytest.raises(ValueError, match=r"'Brekout-v4'\. Did you mean Breakout"):
        make_atari("Brekout-v4")


def test_seed_repeats_games():
    def start_frames(seed):
        env = wrap_deepmind(make_atari("Pong"))
        env.seed(seed)
        return [(env.reset(), env.unwrapped.ale.getEpisodeFrameNumber())[1] for _ in range(5)]

    assert start_frames(1) == start_frames(1) != start_frames(2)


def test_training_ends_episodes_at_lives_and_clips_but_scores_whole_games():
    env = wrap_deepmind(make_atari("SpaceInvaders"))
    env.reset(seed=0)
    rewards, ends = [], []
    while not ends or ends[-1].get("life_lost"):
        _, reward, terminated, _, info = env.step(1)
        rewards.append(reward)
        if terminated:
            ends.append(info)
            env.reset()
    assert len(ends) == 3
    assert set(rewards) == {0, 1}
    assert ends[-1]["game_score"] >= 5 * sum(rewards)


def test_a_policy_that_never_fires_ends_at_the_cap(caplog):
    env = wrap_deepmind(make_atari("Breakout", max_frames=400), episode_life=False)
    stats = eval_performance(env, Idle(), None, 2)
    assert (stats["truncated"], stats["mean"]) == (2, 0)
    assert 92 <= stats["length_min"] <= stats["length_max"] <= 100
    assert "2 cut off by a time limit" in caplog.text


def test_other_layouts_show_the_same_frames():
    def third_obs(between=lambda env: env, **options):
        env = wrap_deepmind(between(make_atari("Breakout")), **options)
        env.reset(seed=0)
        obs = [env.step(1)[0] for _ in range(3)][-1]
        assert obs in env.observation_space
        return obs

    plain = third_obs()
    np.testing.assert_array_equal(third_obs(channel_order="hwc"), plain.transpose(1, 2, 0))
    np.testing.assert_array_equal(third_obs(frame_stack=False), plain[-1:])
    np.testing.assert_allclose(third_obs(scale=True), plain / 255, rtol=1e-6)
    np.testing.assert_allclose(third_obs(gym.Wrapper).astype(int), plain, atol=2)
    blank = third_obs(lambda env: gym.wrappers.TransformObservation(env, np.zeros_like, None))
    assert not blank.any()


def test_flicker_blanks_about_half_of_the_frames():
    env = wrap_deepmind(make_atari("Pong"), flicker=True)
    env.reset(seed=0)
    assert 30 < sum(env.step(0)[0][-1].any() for _ in range(100)) < 70
