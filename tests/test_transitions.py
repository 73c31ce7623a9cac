"""The uniform and prioritized buffers."""

import copy
import json
import multiprocessing
import os
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from asyncrl.network.inputs import unbatch
from asyncrl.replay_buffers import EpisodicReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer

FIXTURE = Path(__file__).parent / "fixtures/transitions-format-1.npz"


def numbered(buffer, numbers):
    for i in numbers:
        buffer.append(np.float32([i]), 0, i, np.float32([i + 1]))
    return buffer


def drawn(buffer, n=3000):
    return buffer.sample(n).states[:, 0].astype(int)


def used_bytes(buffer):
    return os.fstat(buffer._arena.descriptor).st_blocks * 512


def stack(t, first=0, side=84, axis=0):
    """Frames that show their own numbers. An episode starts with copies of one."""
    numbers = [max(first, t - age) for age in (3, 2, 1, 0)]
    return np.stack(
        [np.full((side, side // 4), n, np.uint32).view(np.uint8) for n in numbers], axis
    )


def numbers_of(stacks):
    """[B, 4], after checking that no frame is a mixture."""
    words = np.ascontiguousarray(stacks).view(np.uint32).reshape(len(stacks), 4, -1)
    assert (words == words[:, :, :1]).all()
    return words[:, :, 0].astype(int)


@pytest.mark.parametrize("num_steps", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_transitions_equal_a_plain_lists(num_steps, seed):
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(50, num_steps)
    episodes, wanted = {0: [], 1: []}, []

    def emit(steps, start, terminal):
        part = steps[start : start + num_steps]
        rewards = (*(r for _, r, _ in part), *[0] * (num_steps - len(part)))
        wanted.append((part[0][0], part[0][0] % 5, rewards, len(part), part[-1][2], terminal))

    for t in range(0, 600, 2):
        env, end = rng.integers(2), rng.choice(["", "done", "cut"], p=[0.8, 0.1, 0.1])
        steps = episodes[env]
        steps.append((steps[-1][2] if steps else t, int(rng.integers(9)), t + 1))
        state, reward, after = steps[-1]
        buffer.append(
            [state], state % 5, reward, [after], is_state_terminal=end == "done", env_id=env
        )
        if len(steps) >= num_steps:
            emit(steps, len(steps) - num_steps, end == "done")
        if end:
            for start in range(max(len(steps) - num_steps + 1, 0), len(steps)):
                emit(steps, start, end == "done")
            buffer.stop_current_episode(env)
            steps.clear()
        assert len(buffer) == min(len(wanted), 50)
    b = buffer.sample(2000)
    columns = b.states[:, 0], b.actions, map(tuple, b.rewards), b.lengths, b.next_states[:, 0]
    assert set(zip(*columns, b.terminal, strict=True)) == set(wanted[-50:])


def test_returns_do_not_run_across_an_unannounced_reset():
    batch = numbered(ReplayBuffer(num_steps=3), [1, 2, 10, 11, 12]).sample(100)
    found = set(zip(batch.states[:, 0], batch.next_states[:, 0], strict=True))
    assert found == {(1, 3), (2, 3), (10, 13)}


@pytest.mark.parametrize(
    "make_obs",
    [
        lambda t: t,
        lambda t: stack(t, side=8, axis=2),
        lambda t: np.random.default_rng(t).integers(256, size=(6, 5, 3), dtype=np.uint8),
        lambda t: {"b": (t % 2 == 0, stack(t, side=8)), "a": np.float64([t / 3])},
    ],
)
def test_observations_come_back_whole_from_a_full_buffer_and_its_file(tmp_path, make_obs):
    buffer, loaded = ReplayBuffer(400), ReplayBuffer(400)
    for t in range(1500):
        buffer.append(make_obs(t), 0, t, make_obs(t + 1))
    buffer.save(tmp_path / "replay.npz")
    loaded.load(tmp_path / "replay.npz")
    for source in (buffer, loaded, copy.deepcopy(buffer)):
        batch = source.sample(5000)
        assert set(batch.rewards[:, 0]) == set(range(1100, 1500))
        pairs = zip(unbatch(batch.states)[:20], unbatch(batch.next_states), strict=False)
        for t, pair in zip(batch.rewards[:, 0].astype(int).tolist(), pairs, strict=False):
            np.testing.assert_equal(pair, (make_obs(t), make_obs(t + 1)))


def fill(buffer, actor, count):
    for t in range(actor * 10**6, actor * 10**6 + count):
        first = t - t % 100
        buffer.append(
            stack(t, first), actor, 0, stack(t + 1, first), is_state_terminal=t % 100 == 99
        )


def actors(buffer, count, method="fork"):
    fill(buffer, 0, 1)
    context = multiprocessing.get_context(method)
    started = [context.Process(target=fill, args=(buffer, i, count)) for i in (1, 2)]
    for process in started:
        process.start()
    return started


@pytest.mark.parametrize(("capacity", "count"), [(10**6, 5000), (10_000, 15_000)])
def test_ten_thousand_atari_transitions_from_actors_take_under_80_mb(capacity, count):
    buffer = PrioritizedReplayBuffer(capacity)
    for process in actors(buffer, count):
        process.join()
    buffer.sample(32)
    assert len(buffer) >= 10_000
    assert 70e6 < used_bytes(buffer) < 80e6


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_no_sample_is_torn_by_actors_that_overwrite_it_or_are_killed(kind):
    buffer, seen = kind(64), set()
    first, second = actors(buffer, 10**6)
    try:
        deadline = time.monotonic() + 60
        while len(seen) < 3000 and time.monotonic() < deadline:
            batch = buffer.sample(16)
            states, nexts = numbers_of(batch.states), numbers_of(batch.next_states)
            assert (states[:, 1:] == nexts[:, :-1]).all()
            assert (nexts[:, -1] == states[:, -1] + 1).all()
            assert (states[:, -1] // 10**6 == batch.actions).all()
            seen.update(states[:, -1])
            if len(seen) > 1500:
                first.kill()
    finally:
        for process in (first, second):
            process.kill()
            process.join()
    assert len(seen) >= 3000


def prioritize(buffer, errors):
    """Give each numbered transition its error."""
    buffer.update_errors(np.asarray(errors)[drawn(buffer)])


@pytest.mark.parametrize("seed", range(8))
def test_sampling_frequencies_match_priorities(seed):
    rng = np.random.default_rng(seed)
    capacity, alpha = int(rng.integers(1, 40)), rng.uniform(0.2, 1)
    count, errors = int(rng.integers(1, 80)), rng.normal(size=80)
    buffer = numbered(PrioritizedReplayBuffer(capacity, alpha), range(count))
    prioritize(buffer, errors)
    wanted = np.zeros(80)
    for i in range(max(count - capacity, 0), count):
        wanted[i] = (min(abs(errors[i]), 1) + 0.01) ** alpha
    wanted *= 50_000 / wanted.sum()
    found = np.bincount(drawn(buffer, 50_000), minlength=80)
    assert (abs(found - wanted) <= 4.5 * np.sqrt(wanted) + 1e-6).all()


@pytest.mark.parametrize("normalize", [True, "memory", False])
def test_weights_undo_the_priorities_as_beta_rises(normalize):
    options = {"alpha": 1, "eps": 1, "error_max": None, "normalize_by_max": normalize}
    buffer = numbered(PrioritizedReplayBuffer(betasteps=4, **options), range(3))
    prioritize(buffer, [0, 99, 299])
    for beta in (0.55, 0.7, 0.85, 1, 1):
        batch = buffer.sample(4)
        all_weights = (3 * np.array([1, 100, 300]) / 401) ** -beta
        raw = all_weights[batch.states[:, 0].astype(int)]
        largest = {True: raw.max(), "memory": all_weights.max(), False: 1}[normalize]
        np.testing.assert_allclose(batch.weights, raw / largest, rtol=1e-5)


def test_a_new_transition_gets_the_highest_priority_and_never_an_old_ones():
    buffer = numbered(PrioritizedReplayBuffer(4, alpha=1, error_max=None), range(4))
    prioritize(buffer, [8.99] * 4)
    sampled = drawn(buffer)
    numbered(buffer, [4, 5])  # Between the sample and its errors.
    buffer.update_errors(np.array([0, 0, 0.99, 0.99])[sampled])
    shares = np.bincount(drawn(buffer, 40_000), minlength=6) / 40_000
    np.testing.assert_allclose(shares, np.array([0, 0, 1, 1, 9, 9]) / 20, atol=0.01)


def sample_buffer():
    buffer = PrioritizedReplayBuffer(20, alpha=1, betasteps=10, num_steps=2)
    for t in range(6):
        obs = [{"screen": stack(i, side=8), "t": np.float32([i])} for i in (t, t + 1)]
        buffer.append(obs[0], t % 2, t, obs[1], is_state_terminal=t == 5)
    buffer.update_errors(0.99 * (buffer.sample(500).rewards[:, 0] == 3))
    buffer.hold_states()
    return buffer


@pytest.mark.parametrize("source", ["new", "format 1"])
def test_a_file_keeps_transitions_priorities_and_beta(tmp_path, source):
    sample_buffer().save(tmp_path / "new.npz")
    buffer = PrioritizedReplayBuffer(7, alpha=1, betasteps=10, num_steps=2)
    buffer.load(tmp_path / "new.npz" if source == "new" else FIXTURE)
    assert (len(buffer), buffer.beta) == (6, pytest.approx(0.46))
    assert buffer.held_states()["screen"].shape == (128, 4, 8, 8)
    batch = buffer.sample(5000)
    t = batch.states["t"][:, 0].astype(int)
    assert np.mean(t == 3) == pytest.approx(1 / 1.05, abs=0.02)
    assert (numbers_of(batch.next_states["screen"])[:, -1] == np.minimum(t + 2, 6)).all()
    assert (batch.rewards[:, 0] == t).all() and (batch.terminal == (t >= 4)).all()


def test_a_smaller_buffer_loads_the_newest(tmp_path):
    numbered(ReplayBuffer(), range(30)).save(tmp_path / "replay.npz")
    buffer = ReplayBuffer(5)
    buffer.load(tmp_path / "replay.npz")
    assert set(drawn(numbered(buffer, [30]))) == set(range(26, 31))


def test_an_empty_buffer_saves_and_loads(tmp_path):
    ReplayBuffer().save(tmp_path / "replay.npz")
    (buffer := numbered(ReplayBuffer(), [1])).load(tmp_path / "replay.npz")
    assert len(buffer) == 0


def newer(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps({"format": 3, "kind": "transitions"}))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-100]), "damaged"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()), "2 steps, but num_steps is 1"),
        (lambda path: EpisodicReplayBuffer().save(path), "holds episodes, not transitions"),
        (newer, "upgrade asyncrl"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, write, message):
    write(tmp_path / "bad.npz")
    buffer = numbered(ReplayBuffer(), [7])
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        buffer.load(tmp_path / "bad.npz")
    assert set(drawn(buffer)) == {7}


@pytest.mark.parametrize(("action", "obs"), [(0, [1, 2]), (0, [0.5]), (0, [300]), (0.7, [1])])
def test_what_would_be_stored_as_something_else_is_refused(action, obs):
    (buffer := ReplayBuffer()).append(np.int8([0]), 0, 0, [1])
    with pytest.raises(ValueError, match=r"holds observations of int8 \(1,\).* but got"):
        buffer.append([1], action, 0, obs)


def test_a_small_buffer_keeps_its_capacity_when_frames_stop_repeating():
    buffer, rng = ReplayBuffer(500), np.random.default_rng(0)
    for t in range(2000):
        obs = rng.integers(1 if t < 600 else 256, size=(2, 8, 8, 3), dtype=np.uint8)
        buffer.append(obs[0], 0, t, obs[1])
    assert len(set(buffer.sample(10_000).rewards[:, 0])) == 500
