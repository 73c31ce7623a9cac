"""Atari networks that read each frame's difference from the game's background.

Only what moves is then non-zero, and Pong is learned in a fraction of the steps.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from asyncrl.checks import one_of
from asyncrl.episodes import Player
from asyncrl.initializers import init_normal
from asyncrl.nn import Branched, FrameNormalization, InputNormalization
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.presets.networks import NetworkBuilder, relu_layers
from asyncrl.presets.papers import acer_head, in_a_row
from asyncrl.presets.parts import MEMORIES
from asyncrl.presets.sizes import build_if_it_fits, checked_sizes
from asyncrl.utils.seeds import derive_seed, last_seed

CONVOLVED = 2592  # The features that the convolutions give.
INPUT_SCALE = 8 / 255
_BACKGROUND_STEPS = 1000
# RMSprop moves each weight by about the rate, so on features of size 1 the heads would jitter.
_FEATURE_SIZE = 0.3


def find_background(env: Any) -> NDArray[Any]:
    """Each pixel's median under random play. It is black if `env` has only its spaces."""
    if not hasattr(env, "step"):
        return np.zeros(env.observation_space.shape[1:])
    seed = derive_seed(last_seed())
    player, frames = Player(env, max_episode_len=None), []
    player.reset(seed)
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=_BACKGROUND_STEPS):
        player.step(action)
        frames.append(player.obs[-1].copy())
        if player.needs_reset:
            player.reset()
    return np.median(frames, axis=0)


def centred_body(
    background: NDArray[Any], sizes: Sequence[int], frames: int = 4, scale: float = INPUT_SCALE
) -> nn.Sequential:
    """The convolutions, and then dense layers of those sizes."""
    first = InputNormalization(background, scale)
    return nn.Sequential(first, *convolutions(frames), *relu_layers([CONVOLVED, *sizes]))


def convolutions(frames: int) -> list[nn.Module]:
    """Those of Mnih et al. 2016."""
    first = init_normal(nn.Conv2d(frames, 16, 8, stride=4))
    second = init_normal(nn.Conv2d(16, 32, 4, stride=2))
    return [first, nn.ReLU(), second, nn.ReLU(), nn.Flatten()]


def actor_critic_head(width: int, actions: int) -> nn.Module:
    policy = nn.Sequential(init_normal(nn.Linear(width, actions), 0.1), SoftmaxCategoricalHead())
    return Branched(policy, init_normal(nn.Linear(width, 1), 0.1))


def a3c_network(
    env: Any, *, hidden_sizes: Sequence[int] = (256,), recurrent: bool = False
) -> nn.Module:
    """Its background follows the game, and its dense layers have LayerNorm (Ba et al. 2016)."""
    (frames, *shape), sizes = env.observation_space.shape, checked_sizes(hidden_sizes)
    widths = [CONVOLVED, *sizes]

    def build() -> nn.Module:
        body = [FrameNormalization(shape), *convolutions(frames)]
        for inputs, width in itertools.pairwise(widths):
            norm = nn.LayerNorm(width)
            nn.init.constant_(norm.weight, _FEATURE_SIZE)
            body += [init_normal(nn.Linear(inputs, width)), norm, nn.ReLU()]
        head = actor_critic_head(widths[-1], int(env.action_space.n))
        return in_a_row(body, head, recurrent, widths[-1])

    return build_if_it_fits(build, sizes)


def acer_network(
    env: Any, *, hidden_sizes: Sequence[int] = (256,), recurrent: bool = False
) -> nn.Module:
    def finish(body: nn.Module, width: int) -> nn.Module:
        return in_a_row([body], acer_head(env, width), recurrent, width)

    return _on_the_body(env, hidden_sizes, finish)


def dqn_network(
    env: Any,
    *,
    hidden_sizes: Sequence[int] = (256,),
    recurrent: bool = False,
    memory: str | None = None,
    dueling: bool = False,
    c51: tuple[float, float] | None = None,
) -> nn.Module:
    memory = one_of("memory", memory, *MEMORIES) if memory else "lstm" if recurrent else None

    def finish(body: nn.Module, width: int) -> nn.Module:
        return NetworkBuilder((body, width), env.action_space, False, [], memory).dqn(dueling, c51)

    return _on_the_body(env, hidden_sizes, finish)


def _on_the_body(
    env: Any, hidden_sizes: Sequence[int], finish: Callable[[nn.Module, int], nn.Module]
) -> nn.Module:
    sizes, background = checked_sizes(hidden_sizes), find_background(env)
    width = [CONVOLVED, *sizes][-1]
    return build_if_it_fits(lambda: finish(centred_body(background, sizes), width), sizes)
