"""Split a Q-function into layers for the kernels, and the heads that follow them."""

from typing import Any

from torch import nn

from asyncrl import q_functions
from asyncrl.network.plan import NotCompilableError, find_customisation
from asyncrl.nn import Branched
from asyncrl.q_functions.fully_connected import FullyConnected, as_module

_LAYERED = (
    FullyConnected,
    q_functions.FCStateQFunctionWithDiscreteAction,
    q_functions.DistributionalFCStateQFunctionWithDiscreteAction,
    q_functions.FCQuadraticStateQFunction,
)
_HEADS = (q_functions.DuelingHead, q_functions.DistributionalHead, q_functions.QuadraticHead)


def split_heads(model: nn.Module) -> tuple[nn.Sequential, list[nn.Module]]:
    """Both share the model's modules. A plain table of values has no heads."""
    if reason := find_customisation(model):
        raise NotCompilableError(reason)
    body = _flatten(model)
    heads: list[nn.Module] = []
    if body and type(body[-1]) is q_functions.DiscreteActionValueHead:
        body.pop()
    while body and type(body[-1]) in _HEADS:
        heads.insert(0, body.pop())
    return nn.Sequential(*body), heads


def _flatten(step: Any) -> list[nn.Module]:
    if type(step) is nn.Sequential or type(step) in _LAYERED:
        children = step if type(step) is nn.Sequential else step._steps()
        return [module for child in children for module in _flatten(child)]
    if isinstance(step, tuple):
        return [Branched(*step)]
    if not isinstance(module := as_module(step), nn.Module):
        raise NotCompilableError(f"there is no kernel for {getattr(step, '__name__', step)}")
    return [module]
