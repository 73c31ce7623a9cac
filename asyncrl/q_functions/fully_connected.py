"""PFRL's Q-functions for vectors. Their parameters have its names, so that its saves load."""

import abc
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.checks import whole_number
from asyncrl.q_functions.action_value import DiscreteActionValueHead
from asyncrl.q_functions.heads import DistributionalHead, QuadraticHead

_Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS = {functional.relu: nn.ReLU, torch.relu: nn.ReLU, torch.tanh: nn.Tanh}


class Layered(nn.Module, abc.ABC):
    """A module that is a sequence of steps, which the compiled backend can then read."""

    @abc.abstractmethod
    def steps(self) -> list[Any]:
        """Modules, functions, and tuples of modules that each take the same input."""

    def forward(self, x: Any) -> Any:
        for step in self.steps():
            x = tuple(branch(x) for branch in step) if isinstance(step, tuple) else step(x)
        return x


class FullyConnected(Layered):
    def __init__(self, sizes: list[int], nonlinearity: _Activation, last_wscale: float) -> None:
        super().__init__()
        self.nonlinearity = nonlinearity
        self.hidden_layers = nn.ModuleList(_linear(*x) for x in itertools.pairwise(sizes[:-1]))
        self.output = _linear(sizes[-2], sizes[-1], last_wscale)

    def steps(self) -> list[Any]:
        hidden = [step for layer in self.hidden_layers for step in (layer, self.nonlinearity)]
        return [*hidden, self.output]


class FCStateQFunctionWithDiscreteAction(Layered):
    """Dense layers from an observation of `ndim_obs` numbers to each action's value."""

    def __init__(
        self,
        ndim_obs: int,
        n_actions: int,
        n_hidden_channels: int,
        n_hidden_layers: int,
        nonlinearity: _Activation = functional.relu,
        last_wscale: float = 1.0,
    ) -> None:
        super().__init__()
        sizes = _sizes(ndim_obs, n_hidden_channels, n_hidden_layers)
        outputs = whole_number("n_actions", n_actions)
        self.model = FullyConnected([*sizes, outputs], nonlinearity, last_wscale)
        self.head = DiscreteActionValueHead()

    def steps(self) -> list[Any]:
        return [self.model, self.head]


class DistributionalFCStateQFunctionWithDiscreteAction(Layered):
    """Dense layers from an observation to each action's distribution over `n_atoms` returns."""

    def __init__(
        self,
        ndim_obs: int,
        n_actions: int,
        n_atoms: int,
        v_min: float,
        v_max: float,
        n_hidden_channels: int,
        n_hidden_layers: int,
        nonlinearity: _Activation = functional.relu,
        last_wscale: float = 1.0,
    ) -> None:
        super().__init__()
        head = DistributionalHead(n_atoms, v_min, v_max)
        sizes = _sizes(ndim_obs, n_hidden_channels, n_hidden_layers)
        outputs = whole_number("n_actions", n_actions) * len(head.z_values)
        self.model = nn.Sequential(
            FullyConnected([*sizes, outputs], nonlinearity, last_wscale), head
        )
        self.register_state_dict_post_hook(_name_atoms_as_pfrl)
        self.register_load_state_dict_pre_hook(_name_atoms_as_own)

    def steps(self) -> list[Any]:
        return [self.model]


class FCQuadraticStateQFunction(Layered):
    """Dense layers with ReLU, and a `QuadraticHead` for `n_dim_action` numbers."""

    def __init__(
        self,
        n_input_channels: int,
        n_dim_action: int,
        n_hidden_channels: int,
        n_hidden_layers: int,
        action_space: gym.spaces.Box,
        scale_mu: bool = True,
    ) -> None:
        super().__init__()
        self.head = QuadraticHead(action_space, scale_mu)
        if (size := len(self.head.low)) != n_dim_action:
            raise ValueError(f"n_dim_action is {n_dim_action}; use {size}, as in {action_space}.")
        sizes = _sizes(n_input_channels, n_hidden_channels, n_hidden_layers)
        self.hidden_layers = nn.ModuleList(_linear(*pair) for pair in itertools.pairwise(sizes))
        self.v, self.mu, self.mat_diag = (_linear(sizes[-1], n) for n in (1, size, size))
        self.mat_non_diag = _linear(sizes[-1], size * (size - 1) // 2) if size > 1 else None

    def steps(self) -> list[Any]:
        hidden = [step for layer in self.hidden_layers for step in (layer, functional.relu)]
        branches = self.v, self.mu, self.mat_diag, self.mat_non_diag
        return [*hidden, tuple(x for x in branches if x is not None), self.head]


def as_module(function: Any) -> Any:
    """The module that equals a function such as `relu`, or else its argument."""
    return _ACTIVATIONS[function]() if function in _ACTIVATIONS else function


def _name_atoms_as_pfrl(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[f"{prefix}z_values"] = state.pop(f"{prefix}model.1.z_values")


def _name_atoms_as_own(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}z_values" in state:
        state[f"{prefix}model.1.z_values"] = state.pop(f"{prefix}z_values")


def _sizes(inputs: int, width: int, layers: int) -> list[int]:
    hidden = [whole_number("n_hidden_channels", width, 1, 2**16)]
    count = whole_number("n_hidden_layers", layers, 0, 1000)
    return [whole_number("The observation's size", inputs), *hidden * count]


def _linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=scale / inputs**0.5)
    nn.init.zeros_(layer.bias)
    return layer
