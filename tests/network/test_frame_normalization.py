"""Pixel statistics that follow the game."""

import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import weights

from asyncrl.agents import A3C
from asyncrl.nn import FrameNormalization
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt
from asyncrl.presets.centred import a3c_network


def test_statistics_are_weighted_averages_of_every_32nd_newest_frame():
    stacks = np.random.default_rng(0).integers(256, size=(128 * 32, 2, 3, 5), dtype=np.uint8)
    layer = FrameNormalization((3, 5), floor=7)
    for batch in np.split(stacks, [32, 96, 1024]):
        layer.update(batch)
    shares = [i * (i + 1) * (i + 2) for i in range(1, 129)]
    frames = stacks[::32, -1].astype(float)
    mean = np.average(frames, 0, shares)
    variance = np.average((frames - mean) ** 2, 0, shares)
    want = (stacks[:9] - mean) / np.sqrt(variance + 49)
    np.testing.assert_allclose(layer(torch.tensor(stacks[:9])), want, atol=1e-4)


def test_a_new_background_fades_and_a_rare_thing_stands_out():
    layer = FrameNormalization((1, 2))
    for shade, frames in [(30, 64), (200, 2048)]:
        for _ in range(frames):
            layer.update([np.full((1, 1, 2), shade, np.uint8)])
    seen = layer(torch.tensor([[[200, 140]]], dtype=torch.uint8))
    assert seen.flatten().tolist() == pytest.approx([0, -5], abs=0.01)


def test_late_in_a_run_a_game_that_is_stuck_hardly_moves_the_statistics():
    layer = FrameNormalization((1,))
    for shade, steps in [(100, 2_000_000), (0, 27_000)]:  # The longest that a game can be.
        layer.update(np.full((steps, 1, 1), shade, np.uint8))
    assert 94 < layer.mean < 96


def test_a_frame_that_is_not_finite_is_left_out():
    layer = FrameNormalization((1,))
    for value in (4, np.nan, 9):
        layer.update([np.full((1, 1), value, np.float32)])
    assert (layer.count, layer.mean, layer.variance) == (2, 8, 4)


@pytest.mark.parametrize("bad", [{"floor": 0}, {"floor": np.nan}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} is"):
        FrameNormalization((2, 2), **bad)


@pytest.mark.parametrize("recurrent", [False, True])
def test_both_backends_train_the_atari_network_alike_as_the_statistics_move(recurrent):
    frames = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    spaces = SimpleNamespace(observation_space=frames, action_space=gym.spaces.Discrete(1))
    screens = np.random.default_rng(0).integers(256, size=(13, *frames.shape), dtype=np.uint8)
    changes = []
    for backend in ("compiled", "torch"):
        torch.manual_seed(0), random.seed(0)
        model = a3c_network(spaces, hidden_sizes=[16], recurrent=recurrent)
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=1e-3, eps=0.1)
        agent = A3C(model, optimizer, 3, 0.9, recurrent=recurrent, backend=backend)
        before = weights(agent)
        for t in range(12):
            agent.act(screens[t])
            agent.observe(screens[t + 1], 1.0, False, False)
        assert model[0].count == 4
        changes.append(weights(agent) - before)
    assert changes[1].abs().max() > 1e-3
    torch.testing.assert_close(*changes, atol=2e-5, rtol=1e-3)
