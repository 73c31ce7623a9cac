"""Envs from other packages, with stand-ins for MinAtar and highway-env."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import pytest

GAMES = """
import os

import gymnasium as gym
import numpy as np
from toys import OneState


class Road(OneState):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, render_mode=None, light=200):
        self.render_mode, self.light = render_mode, light

    def render(self):
        is_off = os.environ.get("SDL_VIDEODRIVER") == "dummy"
        dtype = np.uint8 if isinstance(self.light, int) else float
        return np.full((32, 32, 3), 0 if is_off else self.light, dtype)


def limited():
    return gym.wrappers.TimeLimit(Road(), 20)


def register_envs():
    gym.register("Arcade/Road-v0", Road, max_episode_steps=20)


gym.register("ArcadeLane-v0", Road, max_episode_steps=20)
"""
SHORT = "--steps 20 --mode in-process --eval-interval 20 --eval-episodes 1 --outdir a"


@pytest.fixture(autouse=True)
def _installed(cli, tmp_path):
    files = {
        "arcade/__init__.py": "",
        "arcade/games.py": GAMES,
        "arcade-1.dist-info/METADATA": "Name: arcade\nVersion: 1\n",
        "arcade-1.dist-info/top_level.txt": "arcade\n",
        "arcade-1.dist-info/entry_points.txt": "[gymnasium.envs]\nA = arcade.games:register_envs\n",
    }
    for name, text in files.items():
        (path := tmp_path / "site-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    sys.path.insert(0, str(tmp_path / "site-packages"))
    yield
    for name in ("arcade", "arcade.games"):
        sys.modules.pop(name, None)
    for name in ("Arcade/Road-v0", "ArcadeLane-v0"):
        gym.registry.pop(name, None)


def mean_score(cli):
    return json.loads(cli("eval a --episodes 1 --json"))["mean"]


@pytest.mark.parametrize(
    "name", ["arcade:Arcade/Road-v0", "arcade.games:Arcade/Road-v0", "arcade:Arcade/Road"]
)
def test_an_id_that_a_function_registers_trains(cli, name):
    cli(f"train a3c {name} {SHORT}")
    assert mean_score(cli) == 20


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Arcade/Road-v0", "write arcade:Arcade/Road-v0"),
        ("Unheard-v0", "as package:Id"),
        ("arcade.games:register_envs", "as in arcade.games:Id-v0"),
        ("arcade:Arcade/Raod-v0", "Did you mean Arcade/Road-v0"),
    ],
)
def test_an_unknown_id_shows_how_to_name_its_package(cli, name, advice):
    assert advice in cli(f"train a3c {name}", fails=True)


@pytest.mark.parametrize("name", ["arcade.games:ArcadeLane-v0", "arcade.games:limited"])
def test_max_episode_len_replaces_the_envs_own_limit(cli, name):
    cli(f"train a3c {name} --max-episode-len 100 {SHORT}")
    assert mean_score(cli) == 100


@pytest.mark.parametrize("driver", ["dummy", None])
@pytest.mark.parametrize("light", [200, 0.8])
def test_a_video_shows_what_the_env_draws(cli, monkeypatch, driver, light):
    if driver is None:
        monkeypatch.delenv("SDL_VIDEODRIVER")
    cli(f"train a3c arcade.games:Road --env-arg light={light} --max-episode-len 3 {SHORT}")
    cli("watch a --video out.mp4")
    _, frame, *_ = imageio_ffmpeg.read_frames("out.mp4")
    assert 190 < frame[0] < 210


def test_a_black_video_is_a_failure(cli):
    cli(f"train a3c arcade.games:Road --env-arg light=0 --max-episode-len 3 {SHORT}")
    assert "was black" in cli("watch a --video out.mp4", fails=True)
    assert not Path("out.mp4").exists()
