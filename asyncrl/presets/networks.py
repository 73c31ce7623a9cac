"""Default networks, built from an env's spaces."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from asyncrl import policies, q_functions
from asyncrl.hybrid import parts_of
from asyncrl.initializers import init_normal
from asyncrl.nn import (
    Branched,
    ConcatObsAndAction,
    InputNormalization,
    RecurrentSequential,
    RunningNormalization,
)
from asyncrl.policies.hybrid import head_width, usual_head
from asyncrl.presets.features import Features, channels_first
from asyncrl.presets.old_weights import add_idle_gains, save_activation

_IMAGE_WIDTH = 256
_FIRST_VARIANCE_INPUT = -1.26  # Its softplus is 0.25: a deviation of a quarter of the range.
_SMALLEST_FOR_STRIDES = 36
_ATOMS = 51
_FIRST_Q_GAIN = 0.1
# A policy starts near uniform, and values near 0: random ones would drown the first rewards.
_LAST_GAIN = 0.01
_MEMORIES = {"lstm": nn.LSTM, "mqn": q_functions.MQN, "rmqn": q_functions.RMQN}


def usual_sizes(features: Features) -> list[int]:
    return [_IMAGE_WIDTH] if len(features.images) == 1 and not features.vector_size else [64, 64]


class NetworkBuilder:
    """Images or a memory make one body that the heads share. Otherwise each has its own tower."""

    def __init__(
        self,
        features: Features | tuple[nn.Module, int],
        actions: Any,
        normalize: bool,
        hidden_sizes: Sequence[int],
        memory: str | None,
    ) -> None:
        self._actions, self._recurrent, self._sizes = actions, bool(memory), list(hidden_sizes)
        self._body: list[nn.Module] = []
        self._width = features[1] if isinstance(features, tuple) else features.vector_size
        if isinstance(features, tuple):  # The user's encoder, and the width of what it gives.
            self._body.append(features[0])
        elif features.images:
            if normalize:
                raise ValueError(
                    "normalize is for observations without images; leave it off, and any "
                    "NormalizeObservation wrapper too. The network scales pixels by their bound."
                )
            self._read_images(features)
        elif normalize:
            self._body.append(RunningNormalization(self._width))
        if memory:
            *below, size = self._sizes or [self._width]
            self._body += self._tower(self._width, below, nn.Tanh)
            self._body.append(_MEMORIES[memory]([self._width, *below][-1], size))
            self._width, self._sizes = size, []

    def build(self, family: str, head: Mapping[str, Any]) -> nn.Module:
        networks: dict[str, Any] = {"A3C": self.actor_critic, "ACER": self.acer, "DQN": self.dqn}
        return networks.get(family, self.q_function)(**head)

    def actor_critic(self, has_tanh: bool) -> nn.Module:
        """The value has tanh layers, unless raw rewards need ReLU's range.

        ReLU extrapolates, so with rewards below 0 it keeps the policy away from new states.
        """
        policy, value = self._policy(), self._head(1, activation=nn.Tanh if has_tanh else nn.ReLU)
        if (is_variance := self._variance_outputs()).any():
            policy[-2] = _LastPolicyLayer(policy[-2].in_features, is_variance)
        if self._sizes:
            save_activation(value)
        return self._model(Branched(policy, value))

    def acer(self) -> nn.Module:
        if isinstance(self._actions, spaces.Discrete):
            return self._model(policies.ACERDiscreteActionHead(self._policy(), self._q_values()))
        advantage = self._head(1, extra_inputs=spaces.flatdim(self._actions), activation=nn.ReLU)
        parts = self._policy(), self._head(1, activation=nn.ReLU)
        advantage.insert(0, ConcatObsAndAction())
        return self._model(policies.ACERContinuousActionHead(*parts, advantage))

    def q_function(self) -> nn.Module:
        return self._model(self._q_values())

    def dqn(self, dueling: bool, c51: Sequence[float] | None) -> nn.Module:
        layers = self._tower(self._width, self._sizes, nn.ReLU)
        width, size = [self._width, *self._sizes][-1], spaces.flatdim(self._actions)

        def last(outputs: int) -> nn.Module:
            return init_normal(nn.Linear(width, outputs), _FIRST_Q_GAIN)

        if isinstance(space := self._actions, spaces.Box):
            if dueling or c51:
                raise ValueError(f"dueling and c51 are for Discrete actions, not {space}.")
            widths = [1, size, size, *[size * (size - 1) // 2] * (size > 1)]
            head = q_functions.QuadraticHead(space)
            return self._model(*layers, Branched(*map(last, widths)), head)
        atoms = _ATOMS if c51 else 1
        layers.append(Branched(last(size * atoms), last(atoms)) if dueling else last(size * atoms))
        layers += [q_functions.DuelingHead()] * dueling
        return self._model(*layers, *([q_functions.DistributionalHead(atoms, *c51)] if c51 else []))

    def _model(self, *head: nn.Module) -> nn.Module:
        return (RecurrentSequential if self._recurrent else nn.Sequential)(*self._body, *head)

    def _read_images(self, features: Features) -> None:
        """A lone image gets the hidden layers. Several each get one, and then share those."""
        if len(features.images) == 1 and not features.vector_size:
            # A memory takes the last size, but always reads a dense layer.
            kept = 1 if self._recurrent and len(self._sizes) > 1 else 0
            dense = self._sizes[: len(self._sizes) - kept]
            encoder, self._width = _image_encoder(features.images[0].space, dense)
            self._body, self._sizes = [*encoder], self._sizes[len(dense) :]
            return
        encoders = [_image_encoder(field.space, [_IMAGE_WIDTH])[0] for field in features.images]
        self._width += _IMAGE_WIDTH * len(encoders)
        self._body = [_SideBySide(encoders + [nn.Sequential()] * bool(features.vector_size))]

    def _q_values(self) -> nn.Module:
        head = self._head(int(self._actions.n))
        return head.append(q_functions.DiscreteActionValueHead())

    def _policy(self) -> nn.Sequential:
        layers = self._head(len(is_variance := self._variance_outputs()))
        layers[-1].get_parameter("bias").detach()[is_variance] = _FIRST_VARIANCE_INPUT
        return layers.append(usual_head(self._actions))

    def _variance_outputs(self) -> Tensor:
        """Which of the policy head's inputs set a variance."""
        parts = [(head_width(x), isinstance(x, spaces.Box)) for x in parts_of(self._actions)]
        return torch.tensor([is_box and i >= n // 2 for n, is_box in parts for i in range(n)])

    def _head(
        self, outputs: int, extra_inputs: int = 0, activation: type = nn.Tanh
    ) -> nn.Sequential:
        inputs = self._width + extra_inputs
        # A function of the action needs a hidden layer, for the state to change its shape.
        sizes = self._sizes or [self._width] * bool(extra_inputs)
        last = init_normal(nn.Linear([inputs, *sizes][-1], outputs), _LAST_GAIN)
        return nn.Sequential(*self._tower(inputs, sizes, activation), last)

    @staticmethod
    def _tower(inputs: int, sizes: list[int], activation: type) -> list[nn.Module]:
        gain, layers = 1.0 if activation is nn.Tanh else 2**0.5, []
        for size in sizes:
            layers += [init_normal(nn.Linear(inputs, size), gain), activation()]
            inputs = size
        return layers


class _LastPolicyLayer(nn.Linear):
    """A linear layer whose variances ignore the state (Schulman et al. 2017, section 6.1).

    One that reads the state shrinks fast, and exploration then ends too soon.

    Attributes:
        gains: [2, outputs], of the weights and of the bias. With 2, a bias is a log deviation.
    """

    gains: Tensor

    def __init__(self, inputs: Any, is_variance: Tensor) -> None:
        super().__init__(inputs, len(is_variance))
        init_normal(self, _LAST_GAIN)
        self.register_buffer("gains", torch.stack([1.0 * ~is_variance, 1.0 + is_variance]))
        self.bias.detach()[is_variance] = _FIRST_VARIANCE_INPUT / 2
        self.register_load_state_dict_pre_hook(add_idle_gains)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight) * self.gains[0] + self.bias * self.gains[1]


class _SideBySide(nn.Module):
    """One encoder for each part of a tuple, and their outputs joined."""

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(self, parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([f(x) for f, x in zip(self.encoders, parts, strict=True)], dim=1)


def _image_encoder(space: Any, dense: list[int]) -> tuple[nn.Sequential, int]:
    """The convolutions of Mnih et al. 2016, or one of 3x3 for a small image. And its width."""
    channels, *size = channels_first(space.low).shape
    shapes = [(16, 8, 4), (32, 4, 2)] if min(size) >= _SMALLEST_FOR_STRIDES else [(16, 3, 1)]
    largest = max(-float(space.low.min()), float(space.high.max()))
    layers: list[nn.Module] = [InputNormalization(0, 1 / largest if 0 < largest < 1e9 else 1)]
    for filters, window, stride in shapes:
        layers += [init_normal(nn.Conv2d(channels, filters, window, stride)), nn.ReLU()]
        channels, size = filters, [(n - window) // stride + 1 for n in size]
    widths = [channels * math.prod(size), *dense]
    return nn.Sequential(*layers, nn.Flatten(), *relu_layers(widths)), widths[-1]


def relu_layers(widths: Sequence[int]) -> list[nn.Module]:
    pairs = itertools.pairwise(widths)
    return [layer for pair in pairs for layer in (init_normal(nn.Linear(*pair)), nn.ReLU())]
