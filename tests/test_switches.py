"""The parts that take a switch read a word for off as off."""

import gymnasium as gym
import pytest

from asyncrl.experiments import prepare_output_dir
from asyncrl.explorers import AdditiveOU
from asyncrl.q_functions import FCQuadraticStateQFunction
from asyncrl.replay_buffers import PrioritizedReplayBuffer
from asyncrl.wrappers import Monitor
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


@pytest.mark.parametrize("word", ["no", "false"])
def test_a_word_for_off_turns_a_parts_switch_off(word, tmp_path):
    assert AdditiveOU(start_with_mu=word).start_with_mu is False
    assert PrioritizedReplayBuffer(8, normalize_by_max=word).normalize_by_max is False
    assert FCQuadraticStateQFunction(3, 1, 4, 1, gym.spaces.Box(0, 1), word).head.scale_mu is False
    with wrap_deepmind(make_atari("Pong"), frame_stack=word, scale=word) as env:
        assert env.observation_space == gym.spaces.Box(0, 255, (1, 84, 84), "uint8")
    for _ in range(2):
        prepare_output_dir({}, tmp_path, exp_id="mine", make_backup=word)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_word_for_off_hides_the_last_actions():
    rps = pytest.importorskip("pettingzoo.classic.rps.rps")
    from asyncrl.multiagent import Independent

    assert Independent(rps.parallel_env(), see_last_actions="no").see_last_actions is False


def test_a_word_that_is_no_choice_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"normalize_by_max is 'all'; use .*'batch' or 'memory'"):
        PrioritizedReplayBuffer(8, normalize_by_max="all")
    with pytest.raises(ValueError, match="channel_order is 'cwh'; use 'chw' or 'hwc'"):
        wrap_deepmind(make_atari("Pong"), channel_order="cwh")
    pytest.importorskip("imageio_ffmpeg")
    with pytest.raises(TypeError, match="video_callable is 'no'; pass a function"):
        Monitor(gym.make("CartPole-v1"), tmp_path, "no")
