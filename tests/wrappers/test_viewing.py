import gymnasium as gym
import imageio_ffmpeg
import pytest
from toys import Cue

from asyncrl.wrappers import Monitor, Render
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


def test_monitor_records_one_video_for_a_game_of_several_lives(tmp_path):
    steps = lives = 0
    with Monitor(wrap_deepmind(make_atari("Breakout")), tmp_path / "new", mode="training") as env:
        env.seed(0)
        while lives < 5:
            steps += 1
            if env.step(1)[2]:
                lives += 1
                env.reset()
    (video,) = (tmp_path / "new").glob("training-*-000000.mp4")
    details, *frames = imageio_ffmpeg.read_frames(str(video))
    assert (details["size"], details["fps"], len(frames)) == ((160, 210), 15, steps + 1)


def test_render_draws_the_game(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with Render(wrap_deepmind(make_atari("Breakout"))) as env:
        env.reset()
        env.step(1)
        assert tuple(env.env.window.get_at((240, 180)))[:3] == (200, 72, 72)  # A red brick.


def test_an_env_without_frames_is_refused(tmp_path):
    with pytest.raises(ValueError, match="draws no pictures"):
        Monitor(Cue(), tmp_path)


def test_monitor_and_render_turn_pictures_on_themselves(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with Render(Monitor(gym.make("CartPole-v1"), tmp_path)) as env:
        env.reset()
        env.step(0)
    _, *frames = imageio_ffmpeg.read_frames(str(next(tmp_path.glob("*.mp4"))))
    assert len(frames) == 2 and min(frames[0]) < 50 < max(frames[0])
    with Render(gym.make("CartPole-v1")) as env:
        env.reset()
        assert tuple(env.env.window.get_at((0, 0)))[:3] == (255, 255, 255)
