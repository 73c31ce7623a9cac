import io
import json
import random
import zipfile
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Cue, Journal, make_acer, play, train

from asyncrl import WorkerError
from asyncrl.experiments.store import replay_files
from asyncrl.memory.limit import memory_limit
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

FIXTURE = Path(__file__).parent / "fixtures/replay-format-1.npz"


def add_episode(buffer, observations, terminated=True, env_id=0):
    for t in range(len(observations) - 1):
        ends = terminated and t + 2 == len(observations)
        step = observations[t], t, t / 2, observations[t + 1]
        buffer.append(*step, is_state_terminal=ends, env_id=env_id, mu=[t, -t])
    buffer.stop_current_episode(env_id)


def check_episode(steps, observations, terminated=True):
    assert len(steps) == len(observations) - 1
    for t, step in enumerate(steps):
        np.testing.assert_equal([step["state"], step["next_state"]], observations[t : t + 2])
        assert (step["action"], step["reward"], step["mu"].tolist()) == (t, t / 2, [t, -t])
        assert step["is_state_terminal"] == (terminated and t + 1 == len(steps))


def stacks(axis):
    frames = np.random.randint(0, 2, (9, 6, 7), np.uint8)[[0, 0, 0, 0, 1, 2, 2, 3, 4]]
    return [np.stack(frames[t : t + 4], axis) for t in range(6)]


def fixture_observations():
    screens = [np.arange(t, t + 2, dtype=np.uint8).repeat(9).reshape(2, 3, 3) for t in range(4)]
    return [
        {"screen": x, "rest": (t, np.full(2, t / 4, np.float32))} for t, x in enumerate(screens)
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: stacks(0),
        lambda: stacks(-1),
        lambda: list(np.random.rand(5, 3, 4, 4)),
        lambda: list(np.random.rand(5, 3)),
        lambda: [3, 1, 4],
        lambda: [{"a": 1, 2: 2.0}, {2: 3.0, "a": 4}],
        fixture_observations,
    ],
)
@pytest.mark.parametrize("terminated", [True, False])
def test_what_goes_in_comes_out_and_survives_a_file(tmp_path, make, terminated):
    buffer, loaded, observations = EpisodicReplayBuffer(), EpisodicReplayBuffer(), make()
    for _ in range(3):
        add_episode(buffer, observations, terminated)
    buffer.save(tmp_path / "replay")
    loaded.load(tmp_path / "replay")
    for steps in buffer.sample_episodes(3) + loaded.sample_episodes(3):
        check_episode(steps, observations, terminated)


def test_format_1_opens():
    buffer = EpisodicReplayBuffer()
    buffer.load(FIXTURE)
    check_episode(buffer.sample_episodes(1)[0], fixture_observations())


def test_an_env_that_reuses_its_array_spoils_nothing():
    agent, obs = make_acer(), np.zeros(2, np.float32)
    for t in range(3):
        agent.act(obs)
        obs += 1
        agent.observe(obs, 0, t == 2, False)
    assert [step["state"][0] for step in agent.replay_buffer.sample_episodes(1)[0]] == [0, 1, 2]


def test_the_oldest_episodes_go_and_windows_are_uniform():
    buffer = EpisodicReplayBuffer(8)
    for first, steps in [(0, 3), (10, 2), (20, 5)]:
        add_episode(buffer, list(range(first, first + steps + 1)))
    assert (len(buffer), buffer.n_episodes) == (7, 2)
    starts = Counter(int(buffer.sample_episodes(1, 4)[0][0]["state"]) for _ in range(4000))
    assert starts == pytest.approx({10: 2000, 20: 1000, 21: 1000}, rel=0.1)


def test_an_endless_episode_is_replayed_and_stays_within_the_capacity():
    agent = make_acer(replay_buffer=EpisodicReplayBuffer(20), n_times_replay=1)
    play(agent, 100)
    assert len(agent.replay_buffer) == 20
    assert {int(state["step"]) for state in agent.optimizer.state.values()} == {20 + 17}


def test_a_full_buffer_is_replayed_though_whole_episodes_leave_it_short():
    agent = make_acer(replay_buffer=EpisodicReplayBuffer(10), n_times_replay=1)
    for t in range(30):
        agent.act(np.ones(2))
        agent.observe(np.ones(2), 0, t % 3 == 2, False)
    assert {int(state["step"]) for state in agent.optimizer.state.values()} == {10 + 7}


@pytest.mark.parametrize(
    ("show", "space"),
    [(tuple, gym.spaces.Sequence(gym.spaces.Discrete(2))), (lambda x: [*x, None], gym.Space())],
)
def test_observations_that_replay_cannot_store_are_refused_at_the_start(tmp_path, show, space):
    def make_env(*_):
        return gym.wrappers.TransformObservation(Cue(), show, space)

    with pytest.raises(ValueError, match="Replay cannot store"):
        train(tmp_path, agent=make_acer(phi=lambda x: np.float32(x[:2])), make_env=make_env)


def test_each_atari_frame_is_kept_once_as_bytes():
    env, buffer = wrap_deepmind(make_atari("Breakout")), EpisodicReplayBuffer()
    obs, _ = env.reset(seed=0)
    while buffer.n_episodes < 8:
        before, (obs, reward, done, *_) = obs, env.step(action := random.randrange(4))
        buffer.append(before, action, reward, obs, is_state_terminal=done)
        obs = env.reset()[0] if done else obs
    for episode in buffer.episodes:
        assert episode.tracks[0].frames.nbytes <= 84 * 84 * (len(episode) + 1)


def rewrite(path, **changes):
    stream = io.BytesIO()
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            change = changes.get(name.split(".")[0])
            if change is None:
                new.writestr(name, old.read(name))
            elif name == "header.json":
                new.writestr(name, json.dumps(json.loads(old.read(name)) | change))
            else:
                with new.open(name, "w") as member:
                    np.save(member, change)
    path.write_bytes(stream.getvalue())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-40]), "damaged"),
        (lambda path: torch.save([Cue], path), "holds no episodes"),
        (lambda path: rewrite(path, header={"format": 3}), "upgrade asyncrl"),
        (lambda path: rewrite(path, rewards=np.array([Cue] * 3)), "damaged"),
        (lambda path: rewrite(path, lengths=np.array([9])), "damaged"),
        (lambda path: rewrite(path, stacks_0=np.full((4, 2), 99)), "damaged"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, spoil, message):
    buffer = EpisodicReplayBuffer()
    add_episode(buffer, [1, 2])
    spoil(tmp_path / "bad.npz")
    with pytest.raises(ValueError, match=rf"bad\.npz.*{message}"):
        buffer.load(tmp_path / "bad.npz")
    assert len(buffer) == 1


def stored(outdir):
    buffer, sizes = EpisodicReplayBuffer(), Counter()
    for path in outdir.glob("replay/*.npz"):
        buffer.load(path)
        sizes[int(path.stem.split("-")[1])] += len(buffer)
    return sizes


def sizes_at_start(outdir, processes, steps, **options):
    """Resume, and return how many steps each worker's buffer held when it began."""
    journal, seen = Journal(outdir.with_suffix(f".{steps}")), set()

    def note(env, agent, step):
        if not seen:
            seen.add(step)
            journal.add(len(agent.replay_buffer))

    options |= {"processes": processes, "steps": steps, "global_step_hooks": [note]}
    train(outdir, agent=make_acer(), resume=True, synchronous=True, **options)
    return sorted(int(size) for (size,) in journal.read())


def test_replay_goes_on_after_a_resume_with_any_number_of_workers(tmp_path):
    assert sizes_at_start(tmp_path / "run", 2, 206) == [0, 0]
    assert sizes_at_start(tmp_path / "run", 2, 400, start_method="spawn") == [103, 103]
    dealt = sizes_at_start(tmp_path / "run", 3, 430)
    assert sum(dealt) == 400
    assert min(dealt) > 0
    assert sizes_at_start(tmp_path / "run", 1, 440) == [430]


def test_lost_or_damaged_replay_is_refilled_and_reported(tmp_path, caplog):
    sizes_at_start(tmp_path / "run", 2, 200)
    (tmp_path / "run/replay/1-0.npz").write_bytes(b"oops")
    assert sizes_at_start(tmp_path / "run", 2, 300) == [0, 100]
    assert "1-0.npz: it is damaged" in caplog.text
    (tmp_path / "run/replay").rename(tmp_path / "elsewhere")
    assert sizes_at_start(tmp_path / "run", 2, 400) == [0, 0]
    assert "holds no replay" in caplog.text


def test_the_disk_holds_no_more_than_the_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_files, "SECONDS_BETWEEN_FILES", 0)
    agent = make_acer(replay_buffer=EpisodicReplayBuffer(50))
    train(tmp_path, agent=agent, steps=600, synchronous=True)
    assert stored(tmp_path) == {0: 50, 1: 50}


def test_a_crash_keeps_the_replay(tmp_path):
    def fail(env):
        assert env.total_steps < 46

    with pytest.raises(WorkerError):
        train(tmp_path, agent=make_acer(), processes=1, make_env=lambda *_: Cue(fail))
    assert stored(tmp_path) == {0: 45}


def test_replay_that_cannot_be_written_does_not_stop_the_run(tmp_path, caplog):
    (tmp_path / "replay").touch()
    train(tmp_path, agent=make_acer())
    assert (tmp_path / "200_finish").exists()
    assert "Cannot save replay" in caplog.text


def test_a_replay_larger_than_the_machine_is_refused_with_both_sizes(tmp_path):
    agent = make_acer(replay_buffer=EpisodicReplayBuffer(10**12))
    with pytest.raises(ValueError, match=r"needs 16,000.0 GB .* has [\d,.]+ GB"):
        train(tmp_path / "run", agent=agent, steps=10**13)
    assert not (tmp_path / "run").exists()


def test_a_cgroup_lowers_the_memory_limit(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "cgroup").write_text("0::/job\n")
    (tmp_path / "job/memory.max").write_text("max\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert memory_limit(tmp_path / "cgroup", tmp_path) == 5000
