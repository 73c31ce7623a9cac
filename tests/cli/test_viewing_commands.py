"""eval, watch, play and plot."""

import json
import re
import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import pygame
import pytest

from asyncrl.cli.play import usual_keys
from asyncrl.cli.screens import Window
from asyncrl.replay_buffers import Demonstrations
from asyncrl.wrappers.atari_wrappers import make_atari


def test_eval_gives_the_mean_and_its_interval(cli, trained):
    assert "Mean score: 10 (95% confidence interval: 10 to 10)" in cli("eval a")
    assert json.loads(cli("eval a --last --json --episodes 1"))["ci_low"] is None
    found = json.loads(line := cli("eval a --json --episodes 5 --env my_env:Coin"))
    reach = 2.776 * statistics.stdev(found["scores"]) / 5**0.5
    wanted = [statistics.mean(found["scores"]) + sign * reach for sign in (-1, 0, 1)]
    assert [found[name] for name in ("ci_low", "mean", "ci_high")] == pytest.approx(
        wanted, abs=0.01
    )
    assert cli("eval a --json --episodes 5 --env my_env:Coin") == line
    assert cli("eval a --json --episodes 5 --env my_env:Coin --seed 1") != line
    assert "does not fit" in cli("eval a --env CartPole-v1", fails=True)


@pytest.mark.parametrize("name", ["out.mp4", "videos/a b.gif"])
def test_a_video_has_each_frame(cli, trained, name):
    assert "Game 1 scored 10" in cli(f"watch a --video '{name}' --fps 10")
    about, *frames = imageio_ffmpeg.read_frames(name)
    assert (about["fps"], about["size"]) == (10, (450, 310))
    assert [frame[0] for frame in frames] == pytest.approx(range(0, 220, 20), abs=4)


@pytest.fixture
def person(monkeypatch):
    """Sits at the window. Gets each picture's brightness, and presses the keys in `script`."""

    class Person:
        script, seen, flip = iter(()), [], pygame.display.flip

    def look():
        Person.flip()
        Person.seen.append(pygame.display.get_surface().get_at((0, 0)).r)
        for name in next(Person.script, "").split():
            for kind in (pygame.KEYDOWN, pygame.KEYUP):
                pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(name)))

    monkeypatch.setattr(pygame.display, "flip", look)
    return Person


def test_the_window_shows_each_step_no_faster_than_its_cap(cli, trained, person):
    person.script, start = iter([""] * 12 + ["escape"]), time.monotonic()
    assert cli("watch a --fps 40") == "Game 1 scored 10 in 10 steps.\n"
    assert person.seen == [*range(0, 220, 20), 20, 40]
    assert time.monotonic() - start > 11 / 40


def test_play_records_the_keys_and_dqn_learns_from_them(cli, person):
    person.script = iter(["", "left", "", "", "right", "x", *["right"] * 10, "escape"])
    hint = cli("play my_env:Lamp --env-arg pay=2").rpartition("asyncrl ")[2]
    episodes = Demonstrations.load("demonstrations.npz").episodes
    assert [x.actions.tolist() for x in episodes] == [[0] + [1] * 9, [1, 1]]
    cli(f"{hint} --set 'imitation={{pretrain_updates=5}}' --steps 10 --outdir a")
    assert Path("a/10_finish/pretraining.pt").exists()
    Path("demonstrations.npz").rename("moved.npz")
    assert "Mean score" in cli("eval a --episodes 2")
    assert "exists already" in cli("play my_env:Lamp --out moved.npz", fails=True)


def test_play_takes_keys_of_ones_own_and_keeps_to_the_mask(cli, person):
    person.script = iter(["", "a", "", "escape"])
    cli("play my_env:Lamp --key a=1 --key none=0 --out a.npz")
    assert Demonstrations.load("a.npz").episodes[0].actions.tolist() == [1, 0]
    with Path("my_env.py").open("a") as file:
        file.write("Lamp.legal_actions = [1]\n")
    del sys.modules["my_env"]
    person.script = iter(["left", "right", "escape"])
    cli("play my_env:Lamp --out b.npz")
    assert Demonstrations.load("b.npz").episodes[0].actions.tolist() == [1]
    assert "give an action of Discrete(2)" in cli("play my_env:Lamp --key a=7", fails=True)
    assert "no key 'lefft'" in cli("play my_env:Lamp --key lefft=0", fails=True)


@pytest.mark.parametrize(
    ("make_env", "wanted"),
    [
        (lambda: make_atari("Pong"), {"": 0, "space": 1, "left space": 5}),
        (lambda: gym.make("MountainCar-v0"), {"": 1, "left": 0, "right": 2}),
        (lambda: gym.make("Pendulum-v1"), {"": 0, "left": -2, "right": 2}),
        (lambda: gym.make("FrozenLake-v1"), {"0": 0, "3": 3}),
    ],
)
def test_the_usual_keys(cli, make_env, wanted):
    keys = usual_keys(make_env(), Window(1, ""))
    assert {chord: keys[frozenset(chord.split())] for chord in wanted} == wanted


@pytest.mark.parametrize(
    ("line", "module", "package"),
    [
        ("watch a", "pygame", "pygame-ce"),
        ("watch a --video a.gif", "imageio_ffmpeg", "imageio-ffmpeg"),
        ("train impala my_env:Lamp --ray local", "ray", "ray"),
        ("plot a", "matplotlib", "matplotlib"),
        ("resume a --steps 3e3 --tensorboard", "torch.utils.tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_names_its_install(cli, trained, monkeypatch, line, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "{package}' in cli(line, fails=True)


def test_what_cannot_be_shown_is_explained(cli, trained, monkeypatch):
    assert "draws no pictures" in cli("watch a --env toys:Cue", fails=True)
    assert ".mp4 or .gif" in cli("watch a --video a.avi", fails=True)
    assert "Did you mean entropy?" in cli("plot a --y entropi", fails=True)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if sys.platform == "linux":
        assert "--video" in cli("watch a", fails=True)


def test_losses_and_mean_q_get_panels(cli):
    cli("train dqn my_env:Lamp --steps 600 --set replay_start_size=9 --mode in-process --outdir a")
    cli("plot a --y training loss mean-q --out a.svg")
    titles = re.findall("<!-- ([A-Z].*) -->", Path("a.svg").read_text())
    assert {"Training score, running mean", "Loss", "Mean Q"} <= set(titles)
