"""Atari games under Gymnasium's API, with DeepMind's preprocessing."""

from typing import Literal

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.env import AtariEnv
from gymnasium.wrappers import TransformObservation

from asyncrl.checks import whole_number
from asyncrl.typed import typed
from asyncrl.wrappers.atari_game import AtariGame
from asyncrl.wrappers.atari_names import find_game, title
from asyncrl.wrappers.atari_screen import ColourScreen, SmallGreyScreen, shrink
from asyncrl.wrappers.base import Env, Wrapper
from asyncrl.wrappers.deepmind import ClipReward, EpisodicLife, FireOnReset, FrameStack

__all__ = ["game_name", "make_atari", "wrap_deepmind"]


def game_name(env_id: str) -> str:
    """The game in any spelling that `make_atari` takes: "ALE/Pong-v5" gives "Pong"."""
    return title(find_game(env_id).rom)


def make_atari(env_id: str, max_frames: int | None = 108_000) -> Wrapper:
    """A game with 1 to 30 no-ops at the start and 4 frames a step, seen in full colour.

    Args:
        env_id: Such as "Breakout", "space_invaders", "BreakoutNoFrameskip-v4" or
            "ALE/Breakout-v5". The v0 and v5 ids have sticky actions.
        max_frames: The game is truncated after this many frames. None or 0: never.
    """
    game = find_game(env_id)
    ALEInterface.setLoggerMode(LoggerMode.Error)  # Silences the banner.
    env = AtariEnv(
        game.rom,
        obs_type="ram",  # The cheapest: AtariGame reads the screen itself.
        frameskip=1,
        repeat_action_probability=game.sticky_probability,
        max_num_frames_per_episode=whole_number("max_frames", max_frames or 0, 0, 2**31 - 1),
        render_mode="rgb_array",
    )
    return AtariGame(env, ColourScreen)


@typed
def wrap_deepmind(
    env: Env,
    episode_life: bool = True,
    clip_rewards: bool = True,
    frame_stack: bool = True,
    scale: bool = False,
    fire_reset: bool = False,
    channel_order: Literal["chw", "hwc"] = "chw",
    flicker: bool = False,
) -> Wrapper:
    """Turn a game from `make_atari` into stacks of 84x84 grey frames.

    Args:
        episode_life: End an episode at each lost life. For training only.
        clip_rewards: Give the sign of each reward. For training only.
        frame_stack: Show the last 4 frames, or else 1.
        scale: Give float32 from 0 to 1, or else bytes.
        fire_reset: Press FIRE at each start.
        channel_order: "chw" or "hwc".
        flicker: Blank each frame with probability 1/2.
    """
    env = _small_grey(env)
    if episode_life:
        env = EpisodicLife(env)
    if fire_reset:
        env = FireOnReset(env)
    if scale:
        space = gym.spaces.Box(0, 1, SmallGreyScreen.shape, np.float32)
        env = TransformObservation(env, lambda frame: frame / np.float32(255), space)
    if clip_rewards:
        env = ClipReward(env)
    if flicker:
        game = env.unwrapped
        env = TransformObservation(env, lambda frame: frame * (game.np_random.random() < 0.5), None)
    return FrameStack(env, 4 if frame_stack else 1, channels_last=channel_order == "hwc")


def _small_grey(env: Env) -> Env:
    if type(env) is AtariGame:
        return AtariGame(env.env, SmallGreyScreen)
    shape = env.observation_space.shape or ()
    if len(shape) != 3 or shape[2] != 3:
        raise ValueError(f"wrap_deepmind needs RGB screens, not {shape}; pass make_atari's env.")
    # Someone's wrapper lies in between, and it has to see and may change the colour screens.
    return TransformObservation(
        env, shrink, gym.spaces.Box(0, 255, SmallGreyScreen.shape, np.uint8)
    )
