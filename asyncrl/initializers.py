"""Starting values for a layer's weights."""

from typing import TypeVar

from torch import nn

__all__ = ["init_chainer_default"]

_Layer = TypeVar("_Layer", bound=nn.Module)


def init_chainer_default(layer: _Layer) -> _Layer:
    """Weights from N(0, 1 / inputs) and zero biases, if `layer` is a Linear or a Conv2d."""
    return init_normal(layer, gain=1.0)


def init_normal(layer: _Layer, gain: float = 2**0.5) -> _Layer:
    """He et al. 2015's initialisation. A small gain starts a head near zero."""
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return layer
