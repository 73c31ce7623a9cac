"""The papers' networks for Atari, and the network of PFRL's DQN script for other envs."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from asyncrl import q_functions, wrappers
from asyncrl.initializers import init_chainer_default
from asyncrl.nn import Branched, InputNormalization, RecurrentSequential
from asyncrl.policies import ACERDiscreteActionHead, SoftmaxCategoricalHead
from asyncrl.presets.sizes import checked_sizes

_ATOMS = 51


def scale_pixels(frames: Any) -> Any:
    """The `phi` for those networks of the papers that take no bytes."""
    return np.multiply(frames, 1 / 255, dtype=np.float32)


def a3c_network(env: Any, *, recurrent: bool = False) -> nn.Module:
    """Mnih et al. 2016."""
    body = _he_initialised(*_small_body())
    policy = nn.Sequential(nn.Linear(256, int(env.action_space.n)), SoftmaxCategoricalHead())
    return in_a_row(body, Branched(policy, nn.Linear(256, 1)), recurrent)


def q_network(env: Any) -> nn.Module:
    """Mnih et al. 2016."""
    return nn.Sequential(*_he_initialised(*_small_body()), nn.Linear(256, int(env.action_space.n)))


def acer_network(env: Any, *, recurrent: bool = False) -> nn.Module:
    """The same body, under a policy and action values."""
    body, head = nn.Sequential(*_small_body()), acer_head(env)
    return in_a_row([_lecun_initialised(body)], head, recurrent)


def dqn_network(
    env: Any, *, dueling: bool = False, c51: tuple[float, float] | None = None
) -> nn.Module:
    """Mnih et al. 2015. It takes bytes, as replay stores them."""

    def tower(outputs: int) -> nn.Module:
        hidden = _he_initialised(nn.Linear(3136, 512), nn.ReLU())
        return nn.Sequential(*hidden, nn.Linear(512, outputs))

    body = [InputNormalization(scale=1 / 255)]
    for shape in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        body += _he_initialised(nn.Conv2d(*shape), nn.ReLU())
    return nn.Sequential(*body, nn.Flatten(), *_q_head(env, tower, dueling, c51))


def gym_dqn_network(
    env: Any,
    *,
    hidden_sizes: Sequence[int] = (100, 100),
    dueling: bool = False,
    c51: tuple[float, float] | None = None,
) -> nn.Module:
    """For the vectors of `gym_dqn_env`. Box actions get NAF."""
    inputs, actions = gym.spaces.flatdim(env.observation_space), env.action_space
    if len(set(sizes := checked_sizes(hidden_sizes))) != 1:
        raise ValueError(f"hidden_sizes is {sizes}; this network takes layers of one width.")
    if isinstance(actions, gym.spaces.Box):
        if dueling or c51:
            raise ValueError(f"dueling and c51 are for Discrete actions, not {actions}.")
        shape = inputs, actions.low.size, sizes[0], len(sizes)
        return q_functions.FCQuadraticStateQFunction(*shape, actions)
    if not (dueling or c51):
        shape = inputs, int(actions.n), sizes[0], len(sizes)
        return q_functions.FCStateQFunctionWithDiscreteAction(*shape)
    pairs = itertools.pairwise([inputs, *sizes])
    body = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    head = _q_head(env, lambda outputs: nn.Linear(sizes[0], outputs), dueling, c51)
    return _lecun_initialised(nn.Sequential(*body, *head))


def gym_dqn_env(env: Any, test: bool, reward_scale_factor: float | None = None) -> Any:
    """With vectors of float32 for observations, and small rewards in training."""
    if not isinstance(space := env.observation_space, gym.spaces.Box) or space.low.ndim != 1:
        env = gym.wrappers.FlattenObservation(env)
    env = wrappers.CastObservationToFloat32(env)
    if reward_scale_factor is None:  # At 0.001, NAF often fails to learn Pendulum.
        reward_scale_factor = 0.1 if isinstance(env.action_space, gym.spaces.Box) else 1e-3
    return env if test else wrappers.ScaleReward(env, reward_scale_factor)


def _small_body() -> list[nn.Module]:
    first, second = nn.Conv2d(4, 16, 8, stride=4), nn.Conv2d(16, 32, 4, stride=2)
    return [first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(2592, 256), nn.ReLU()]


def _he_initialised(*layers: Any) -> list[Any]:
    """Mnih et al. name no initialisation. From torch's small default, learning starts very late."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    return list(layers)


def _lecun_initialised(model: Any) -> nn.Module:
    return model.apply(init_chainer_default)


def in_a_row(body: list[Any], head: nn.Module, recurrent: bool, width: int = 256) -> nn.Module:
    if recurrent:
        return RecurrentSequential(*body, nn.LSTM(width, width), head)
    return nn.Sequential(*body, head)


def acer_head(env: Any, width: int = 256) -> nn.Module:
    count = int(env.action_space.n)
    policy = nn.Sequential(nn.Linear(width, count), SoftmaxCategoricalHead())
    values = nn.Sequential(nn.Linear(width, count), q_functions.DiscreteActionValueHead())
    return _lecun_initialised(ACERDiscreteActionHead(policy, values))


def _q_head(env: Any, tower: Any, dueling: bool, c51: Sequence[float] | None) -> list[nn.Module]:
    atoms = _ATOMS if c51 else 1
    layers = [tower(int(env.action_space.n) * atoms)]
    if dueling:
        layers = [Branched(layers[0], tower(atoms)), q_functions.DuelingHead()]
    return layers + ([q_functions.DistributionalHead(atoms, *c51)] if c51 else [])
