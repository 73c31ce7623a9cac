"""Weights of an earlier default network compute the same in today's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.nn import RunningNormalization


def add_idle_normalization(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Weights that were trained without a first normalising layer get one that changes nothing."""
    if f"{prefix}0.count" in state:
        return
    old = {key.removeprefix(prefix): state.pop(key) for key in [*state] if key.startswith(prefix)}
    for key, tensor in old.items():
        layer, dot, rest = key.partition(".")
        state[f"{prefix}{int(layer) + 1 if layer.isdigit() else layer}{dot}{rest}"] = tensor
    idle = RunningNormalization(model[0].mean.shape, math.inf)
    idle.count.fill_(-1)
    state.update(idle.state_dict(prefix=f"{prefix}0."))


def add_idle_gains(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Weights without a last policy layer's gains had a plain linear layer there."""
    state.setdefault(f"{prefix}gains", torch.ones_like(layer.gains))


def save_activation(layers: nn.Sequential) -> None:
    """The weights say whether every second layer is tanh or ReLU. Older ones had ReLU."""
    layers.register_buffer("has_tanh", torch.tensor(int(isinstance(layers[1], nn.Tanh))))
    layers.register_load_state_dict_pre_hook(_load_activation)


def _load_activation(layers: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    kind = nn.Tanh if state.setdefault(f"{prefix}has_tanh", torch.tensor(0)).any() else nn.ReLU
    for i in range(1, len(layers), 2):
        if not isinstance(layers[i], kind):
            layers[i] = kind()
