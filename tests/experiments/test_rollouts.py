"""What actors send to a learner, and what it makes of that, without Ray."""

import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from dqn_toys import make_dqn, q_of
from puzzles import BitFlip, Nim
from toys import Cue, make_acer, weights

from asyncrl import presets
from asyncrl.episodes import Player
from asyncrl.experiments.cluster import tasks
from asyncrl.experiments.shared.packing import Packer, Unpacker
from asyncrl.experiments.shared.rollout_queue import RolloutQueue
from asyncrl.kernels.sum_tree import SUM
from asyncrl.learner.envs import EnvMaker
from asyncrl.replay_buffers import PrioritizedReplayBuffer
from asyncrl.replay_buffers.episode import EpisodeWriter
from asyncrl.replay_buffers.rollout import Rollout


def screen(t):
    frames = np.maximum(np.arange(t - 3, t + 1), 0).astype(np.uint8)[:, None, None]
    return {"screen": np.tile(frames, (1, 84, 84)), "time": np.float32(t)}


def payloads(count, steps):
    packer = Packer(sender=7)
    for start in range(0, count * steps, steps):
        writer = EpisodeWriter(screen(start))
        for t in range(start, start + steps):
            writer.add(0, t, (), screen(t + 1))
        packer.add(Rollout(writer.finish(terminated=False), env=0, reset=False, version=0))
        yield packer.take_payload()


def test_each_frame_travels_once_as_bytes():
    sent, unpacker = list(payloads(5, 32)), Unpacker()
    assert all(32 * 84 * 84 < len(payload) < 32.5 * 84 * 84 for payload in sent[1:])
    for number, payload in enumerate(sent):
        (rollout,) = unpacker.read(payload)
        assert (rollout.env, rollout.goes_on) == ((7, 0), number > 0)
        for t in range(33):
            np.testing.assert_equal(rollout.steps.observation(t), screen(32 * number + t))


def test_a_new_learner_picks_up_at_the_next_whole_rollout():
    unpacker = Unpacker()
    found = [x for payload in list(payloads(67, 1))[9:] for x in unpacker.read(payload)]
    assert [(x.steps.rewards[0], x.goes_on) for x in found] == [(64, False), (65, True), (66, True)]
    np.testing.assert_equal(found[1].steps.observation(0), screen(65))


def test_a_queue_is_bounded_and_fair():
    queue = RolloutQueue(lanes=2)
    for lane, payload in [(0, b"a"), (0, b"bb"), (1, b"c" * 10**6)]:
        queue.put(lane, payload)
    assert (queue.has_room(0), queue.has_room(1)) == (False, True)
    assert [queue.take() for _ in range(4)] == [b"c" * 10**6, b"a", b"bb", None]
    assert queue.has_room(0) and not queue.has_payload()


def test_weights_reach_a_running_actor(backend):
    learner, other = (presets.make_agent("impala", Cue(), backend=backend) for _ in range(2))
    actor = tasks.unpack(tasks.pack(other.make_remote_actor()))
    torch.nn.init.normal_(actor.model[-1].child_modules[0][-2].weight, std=9)
    with actor.eval_mode():
        for action in (0, 1, 0):
            learner.model[-1].child_modules[0][-2].bias.data[action] += 2 * action + 99
            learner.model[-1].child_modules[0][-2].bias.data[1 - action] = 0
            tasks.write_weights(actor.model, tasks.read_weights(learner.model))
            assert actor.act(np.ones(2, np.float32)) == action
    assert torch.equal(weights(actor), weights(learner))


class Post(Packer):
    version, send = 0, Packer.add


def relay(learner, env, steps):
    """Play with a copy of the learner, and give the rollouts as they would arrive."""
    actor, post, player = copy.deepcopy(learner.make_remote_actor()), Post(0), Player(env, None)
    actor.send_rollouts(post, env.action_space)
    player.reset(0)
    for _ in range(steps):
        reward, done, reset, _ = player.step(actor.act(player.obs, player.info))
        actor.observe(player.obs, reward, done, reset, player.info)
        if player.needs_reset:
            player.reset()
    return list(Unpacker().read(post.take_payload()))


def test_ape_x_actors_give_each_transition_its_first_priority(backend):
    buffer = PrioritizedReplayBuffer(64, alpha=1, eps=0.01, error_max=None, num_steps=3)
    learner = make_dqn(replay_buffer=buffer, replay_start_size=64, backend=backend)
    (rollout,) = relay(learner, Cue(), 10)
    learner.absorb_rollout(rollout)
    steps, wanted = rollout.steps, []
    for t in range(10):
        goal = sum(0.9**k * reward for k, reward in enumerate(steps.rewards[t : t + 3]))
        goal += 0.9**3 * q_of(learner, steps.observation(t + 3)).max() if t < 7 else 0
        wanted.append(abs(goal - q_of(learner, steps.observation(t))[steps.actions[t]]) + 0.01)
    np.testing.assert_allclose(buffer._store.tree[64 + 1 : 64 + 11, SUM], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "options"),
    [(Nim(), {"memory": "mqn", "num_steps": 2}), (BitFlip(40), {"hindsight": True})],
)
def test_a_dqn_learner_stores_what_the_actor_would_have(env, options):
    options |= {"replay_start_size": 10**4, "start_epsilon": 0, "final_epsilon": 0}
    learner = presets.make_agent("dqn", env, normalize=False, **options)
    local, player = copy.deepcopy(learner), Player(copy.deepcopy(env), None)
    player.reset(0)
    for agent in (learner, local):
        agent._fit_env(env, player.obs)
    rollouts = relay(learner, env, 80)
    for _ in range(sum(len(x.steps) for x in rollouts)):
        reward, done, reset, _ = player.step(local.act(player.obs, player.info))
        local.observe(player.obs, reward, done, reset, player.info)
        if player.needs_reset:
            player.reset()
    for rollout in rollouts:
        learner.absorb_rollout(rollout)
    assert len(learner.replay_buffer) == len(local.replay_buffer) > 70
    first = [x.replay_buffer._store.records(np.arange(1, 41))[0] for x in (learner, local)]
    for name in ("action", "rewards", "length", "terminal", "next_legal", "state_0"):
        np.testing.assert_equal(first[0][name], first[1][name])


def test_an_acer_learner_corrects_for_the_actors_policy(backend):
    def learned(logits):
        twin = copy.deepcopy(learner)
        rollout.steps.behaviour = logits
        twin.absorb_rollout(rollout)
        return weights(twin)

    learner = make_acer(backend=backend, n_times_replay=0, use_trust_region=False)
    (rollout,) = relay(learner, Cue(), 5)
    own, local = rollout.steps.behaviour, copy.deepcopy(learner)
    local._take_networks()
    local._networks.begin()
    local._learn_window(rollout.steps.window(0, 5)._replace(behaviour=None))
    torch.testing.assert_close(learned(own), weights(local))
    assert not torch.allclose(learned(own + np.float32([3, 0])), weights(local))


def test_an_env_in_one_file_travels_with_its_maker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lone.py").write_text("from toys import Cue\nclass Lone(Cue): pass")
    maker = EnvMaker("lone:Lone", folder=str(tmp_path))
    maker()
    parcel = pickle.dumps(maker)
    (tmp_path / "lone.py").unlink()
    del sys.modules["lone"]
    assert type(pickle.loads(parcel)().unwrapped).__name__ == "Lone"
    del sys.modules["lone"]
