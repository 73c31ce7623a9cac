import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from puzzles import Nim
from toys import Cue, Idle

from asyncrl.experiments import record_demonstrations
from asyncrl.replay_buffers import Demonstrations, EpisodicReplayBuffer


class Slides(gym.Env):
    """Step t shows the frames t to t + 3."""

    screen = spaces.Box(0, 255, (4, 6, 6), np.uint8)
    observation_space = spaces.Dict(screen=screen, speed=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(0), {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        self.t += 1
        return (
            self.show(self.t),
            self.t / 2,
            self.t == 3,
            False,
            {"action_mask": np.int8([0, 1, 1])},
        )

    @staticmethod
    def show(t):
        frames = np.arange(t, t + 4, dtype=np.uint8)[:, None, None]
        return {"screen": np.tile(frames, (1, 6, 6)), "speed": np.float32([-t])}


def check_slides(demonstrations):
    demonstrations.check(Slides())
    assert (len(demonstrations), demonstrations.returns) == (6, [3, 3])
    for episode in demonstrations.episodes:
        assert (episode.actions.tolist(), episode.terminated) == ([2, 2, 2], True)
        assert episode.legal.tolist() == [[1, 1, 0]] + [[0, 1, 1]] * 3
        for t in range(4):
            np.testing.assert_equal(episode.observation(t), Slides.show(t))
            assert episode.observation(t)["screen"].dtype == np.uint8


@pytest.mark.parametrize("source", ["new", "fixture"])
def test_a_file_opens_whole_without_pickle_and_has_each_frame_once_as_bytes(
    tmp_path, source, fixtures
):
    name = "demonstrations-format-1.npz"
    record_demonstrations(Slides(), lambda obs: 2, 2, tmp_path / name)
    path = (tmp_path if source == "new" else fixtures) / name
    check_slides(Demonstrations.load(path))
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    assert (arrays["frames_0"].dtype, arrays["frames_0"].shape) == (np.uint8, (2 * 7, 6, 6))


def test_a_minari_dataset_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari = pytest.importorskip("minari")
    shown = [Slides.show(t) for t in range(4)]
    episode = minari.data_collector.EpisodeBuffer(
        observations={key: np.array([x[key] for x in shown]) for key in shown[0]},
        actions=np.array([2, 2, 2]),
        rewards=[0.5, 1, 1.5],
        terminations=[False, False, True],
        truncations=[False] * 3,
        infos={"action_mask": np.int8([[1, 1, 0]] + [[0, 1, 1]] * 3)},
    )
    described = {"observation_space": Slides.observation_space, "action_space": Slides.action_space}
    with warnings.catch_warnings(action="ignore"):  # It wants an author, and more.
        dataset = minari.create_dataset_from_buffers("slides-v0", [episode] * 2, **described)
    check_slides(Demonstrations.load(dataset))
    check_slides(Demonstrations.load(tmp_path / "slides-v0"))
    with pytest.raises(ValueError, match="no Minari dataset"):
        Demonstrations.load(tmp_path)


def test_an_agent_or_a_function_of_info_can_be_recorded():
    by_agent = record_demonstrations(Nim(), Idle(), 2)
    assert {a for episode in by_agent.episodes for a in episode.actions} == {1}
    greedy = record_demonstrations(Nim(), lambda obs, info: info["action_mask"].sum(), 5)
    greedy.check(Nim())
    assert 3 in greedy.episodes[0].actions


def test_recording_loses_no_step_and_no_file(tmp_path):
    def policy(obs):
        if env.total_steps == 25:
            raise KeyboardInterrupt
        return 0

    env, path = Cue(), tmp_path / "shown.npz"
    with pytest.raises(KeyboardInterrupt):
        record_demonstrations(env, policy, 5, path)
    with pytest.raises(ValueError, match="exists already"):
        record_demonstrations(env, policy, 5, path)
    episodes = Demonstrations.load(path).episodes
    assert [(len(x), x.terminated) for x in episodes] == [(10, True), (10, True), (5, False)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"observations": [{**Slides.show(0), "speed": np.float32([np.nan])}] * 2},
            r"'speed'.* NaN",
        ),
        ({"actions": [0]}, "actions hold 0"),
        ({"actions": [1.5]}, "actions are float64 fractions"),
        ({"rewards": [np.inf]}, "rewards"),
        ({"action_masks": [[1, 0, 0]] * 2}, "step 0 is one that its action mask forbids"),
    ],
)
def test_a_misfit_names_the_episode_and_the_field(change, message):
    demonstrations = record_demonstrations(Slides(), lambda obs: 2, 1)
    episode = {"observations": [Slides.show(0)] * 2, "actions": [2], "rewards": [0], **change}
    demonstrations.add_episode(**episode, terminated=False)
    with pytest.raises(ValueError, match=f"Episode 1 .*{message}"):
        demonstrations.check(Slides())


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Cue.observation_space, "observations have the fields"),
        (spaces.Dict(screen=Slides.screen), r"the env's have the fields \['screen'\]"),
        (spaces.Dict(screen=Slides.screen, speed=spaces.Box(0, 1, (2,))), r"'speed'\] have shape"),
    ],
)
def test_another_envs_observations_are_refused(space, message):
    env, demonstrations = Slides(), record_demonstrations(Slides(), lambda obs: 2, 1)
    env.observation_space = space
    with pytest.raises(ValueError, match=f"Episode 0 .*{message}"):
        demonstrations.check(env)


def test_other_files_are_refused(tmp_path, fixtures):
    content = (fixtures / "demonstrations-format-1.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(content[:-30])
    with pytest.raises(ValueError, match=r"cut\.npz.*damaged"):
        Demonstrations.load(tmp_path / "cut.npz")
    with pytest.raises(ValueError, match="holds episodes, not demonstrations"):
        Demonstrations.load(fixtures / "replay-format-1.npz")
    with pytest.raises(ValueError, match="holds demonstrations"):
        EpisodicReplayBuffer().load(fixtures / "demonstrations-format-1.npz")


@pytest.mark.parametrize("names_code", [False, True])
def test_a_minari_dataset_without_spaces_runs_no_code(tmp_path, monkeypatch, names_code):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari = pytest.importorskip("minari")
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((2, 4), np.float32),
        actions=np.array([1]),
        rewards=[1],
        terminations=[True],
        truncations=[False],
    )
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("pole-v0", [episode], env="CartPole-v1")
    path = tmp_path / "pole-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    code = {"entry_point": "os:makedirs", "kwargs": {"name": str(tmp_path / "ran")}}
    metadata["env_spec"] = json.dumps(
        json.loads(metadata["env_spec"]) | (code if names_code else {})
    )
    path.write_text(json.dumps(metadata))
    if names_code:
        with pytest.raises(ValueError, match=r"lacks its spaces.*os:makedirs"):
            Demonstrations.load(tmp_path / "pole-v0")
        assert not (tmp_path / "ran").exists()
    else:
        assert len(Demonstrations.load(tmp_path / "pole-v0")) == 1
