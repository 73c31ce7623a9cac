import collections
import json
import logging
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from corridor import Corridor, put
from toys import Idle, read_table, train

from asyncrl.wrappers import SavedStarts, save_start_states
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAMPLE = FIXTURES / "start-states-format-1.npz"


def states_in(source):
    seen = {}

    def restore(corridor, state):
        seen[env.start_state] = state
        return corridor.show()

    env = SavedStarts(Corridor(), source, restore)
    for seed in range(30):
        env.reset(seed=seed)
    return seen


def test_starts_are_drawn_evenly_by_the_seed_and_named():
    env = SavedStarts(Corridor(mask=lambda cell: [1, 1, 1, cell > 4]), {"a": 2, "b": 7}, put)

    def names(seed):
        drawn = []
        for number in range(200):
            obs, info = env.reset(seed=None if number else seed)
            drawn.append(info["start_state"])
            assert (obs[0], info["action_mask"][3]) == {"a": (2, 0), "b": (7, 1)}[drawn[-1]]
            assert env.step(0)[4]["start_state"] == env.start_state == drawn[-1]
        return drawn

    assert 70 < collections.Counter(names(0))["a"] < 130
    assert names(0) == names(0) != names(1)


def test_inner_wrappers_see_the_saved_state_and_the_bare_env_is_unchanged():
    env = SavedStarts(gym.wrappers.FrameStackObservation(Corridor(), 2), [6], put)
    assert env.reset()[0][:, 0].tolist() == [6, 6]
    assert env.unwrapped.reset()[0][0] == 0


def test_play_does_not_change_a_saved_state():
    def restore(corridor, state):
        corridor.actions = state
        return corridor.show()

    env = SavedStarts(Corridor(), [[3]], restore)
    for _ in range(2):
        env.reset()
        env.step(1)
    assert env.unwrapped.actions == [3, 1]


def test_a_run_logs_the_start_of_each_game(tmp_path, caplog):
    def make_env(index, test):
        return SavedStarts(Corridor(), {"late": 9, "early": 8}, put)

    with caplog.at_level(logging.INFO):
        train(tmp_path, agent=Idle(), make_env=make_env, processes=1, steps=20)
    names = [line.split("'")[1] for line in caplog.messages if "saved state" in line]
    scores = [game["score"] for game in read_table(tmp_path / "episodes.csv")]
    assert set(scores) == {10, 19}
    assert scores == [{"late": 10, "early": 19}[name] for name in names[:-1]]


@pytest.fixture(scope="module")
def breakout():
    """A state with 3 lives left, one at the game's end, and the frame that follows the first."""
    game = make_atari("Breakout")
    game.reset(seed=0)
    while game.step(1)[4]["lives"] > 3:
        pass
    for action in [1, 2, 2, 2, 2, 2]:
        game.step(action)
    middle, ale = game.unwrapped.clone_state(), game.unwrapped.ale
    ale.act(0)
    screen, ram = ale.getScreenRGB(), ale.getRAM()
    while not game.step(1)[2]:
        pass
    return {"middle": middle, "over": game.unwrapped.clone_state(), "rgb": screen, "ram": ram}


@pytest.mark.parametrize("obs_type", ["ours", "ram"])
def test_an_atari_game_goes_on_from_a_file(tmp_path, breakout, obs_type):
    save_start_states(tmp_path / "starts", {"middle": breakout["middle"]})
    is_ours = obs_type == "ours"
    game = make_atari("Breakout") if is_ours else gym.make("ALE/Breakout-v5", obs_type=obs_type)
    obs, info = SavedStarts(game, tmp_path / "starts").reset()
    np.testing.assert_array_equal(obs, breakout["rgb" if is_ours else "ram"])
    assert (info["lives"], info["start_state"]) == (3, "middle")


def test_deepminds_wrappers_begin_at_the_state_and_keep_the_game_through_lives(breakout):
    env = SavedStarts(wrap_deepmind(make_atari("Breakout")), [breakout["middle"]])
    for lives in (3, 2, 1, 3):
        obs, info = env.reset()
        assert info["lives"] == lives
        if lives == 3:
            assert info["game_score"] == 0
            assert np.all(obs == obs[0])
            np.testing.assert_array_equal(env.unwrapped.ale.getRAM(), breakout["ram"])
        while not env.step(1)[2]:
            pass


def test_a_state_that_cannot_be_played_is_refused_at_once(breakout):
    with pytest.raises(ValueError, match="'0' is not one of this game"):
        SavedStarts(make_atari("Pong"), [breakout["middle"]])
    game = make_atari("Breakout")
    for state in [breakout["middle"].serialize()[:500], np.zeros(3)]:
        with pytest.raises(ValueError, match="not one of this game"):
            SavedStarts(game, [state])
    with pytest.raises(ValueError, match="game is over in the state 'x'"):
        SavedStarts(game, {"x": breakout["over"]})


def test_format_1_loads_and_a_new_file_holds_the_same(tmp_path):
    states = {"bytes": b"\0\xff\0", "cell": 7, "arm": {"at": np.float32([[1, 2]]), "on": True}}
    save_start_states(tmp_path / "new" / "starts.npz", states)
    for file in (SAMPLE, tmp_path / "new" / "starts.npz"):
        loaded = states_in(file)
        np.testing.assert_equal(loaded, states)
        assert (loaded["arm"]["at"].dtype, type(loaded["cell"])) == (np.float32, int)


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-30])
    for name, version in [("newer", 2), ("pickle", 1)]:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            header = {"format": version, "kind": "start states", "states": {"a": {"array": 0}}}
            archive.writestr("header.json", json.dumps(header))
            with archive.open("array_0.npy", "w") as member:
                np.save(member, np.array([{}]), allow_pickle=True)
    for file, message in [
        (tmp_path / "cut", "damaged"),
        (tmp_path / "pickle", "damaged"),
        (tmp_path / "newer", "upgrade asyncrl"),
        (tmp_path / "absent", "No such file"),
        (FIXTURES / "replay-format-1.npz", "holds episodes, not start states"),
    ]:
        with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
            states_in(file)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: SavedStarts(Corridor(), [1]), "no Atari game, so pass restore"),
        (lambda _: SavedStarts(Corridor(), {}, put), "states is empty"),
        (lambda _: SavedStarts(Corridor(), b"one", put), "states is a bytes"),
        (
            lambda _: SavedStarts(Corridor(), [1], lambda state: 0),
            r"restore is .* of \(env, state\)",
        ),
        (lambda _: SavedStarts(Corridor(), [1], lambda e, s: s).reset(), "restore returned 1"),
        (lambda path: save_start_states(path / "x", {"a": object()}), "'a' holds <object"),
        (lambda path: save_start_states(path / "x", [[[1], [1, 2]]]), "cannot be saved"),
        (lambda path: save_start_states([1], path), "file's name first"),
        (lambda path: save_start_states(path, [1]), "Cannot write"),
    ],
)
def test_a_mistake_is_named(tmp_path, mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(tmp_path)
