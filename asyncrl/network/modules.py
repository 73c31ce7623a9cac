"""What a model's modules alone tell, before there is an observation to trace it on."""

import torch
from torch import nn

from asyncrl import policies, q_functions
from asyncrl.network import graph as kinds
from asyncrl.network.watch import NotCompilableError, find_customisation
from asyncrl.nn import Branched, Recurrent, RecurrentSequential
from asyncrl.nn.input_normalization import NORMALIZATIONS

_ACTIVATIONS = nn.ReLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
# The operations that each module of torch, or of this package, comes to.
_OPERATIONS: dict[type, set[str]] = {
    **{x: set() for x in (*_CONTAINERS, nn.Module, nn.Identity, nn.Flatten, nn.Unflatten)},
    **{x: set() for x in (Branched, RecurrentSequential, nn.Softmax, nn.LogSoftmax)},
    **{getattr(policies, name): set() for name in policies.__all__},
    **{x: {kinds.ACTIVATION} for x in (*_ACTIVATIONS, nn.Softplus)},
    policies.GaussianHeadWithStateIndependentCovariance: {kinds.MIX},
    q_functions.DiscreteActionValueHead: set(),
    **{x: {kinds.ARITHMETIC} for x in NORMALIZATIONS},
    nn.Linear: {kinds.DENSE},
    nn.Conv2d: {kinds.PIXELS, kinds.CONV, kinds.FLATTEN},
    nn.MaxPool2d: {kinds.POOL},
    nn.AvgPool2d: {kinds.POOL},
    nn.LayerNorm: {kinds.LAYER_NORM, kinds.ARITHMETIC},
    nn.Embedding: {kinds.EMBEDDING},
    nn.LSTM: {kinds.DENSE, kinds.LSTM},
    nn.GRU: {kinds.DENSE, kinds.GRU},
}
_OF_A_FORWARD = {kinds.ACTIVATION, kinds.ARITHMETIC, kinds.MIX}


def require_known(model: nn.Module) -> None:
    """Raise NotCompilableError for a model that no trace could save."""
    if reason := find_customisation(model):
        raise NotCompilableError(reason)
    in_sequence = list(model) if type(model) is RecurrentSequential else []
    for module in model.modules():
        kind = type(module)
        is_unknown = kind.__module__.startswith("torch.") and kind not in _OPERATIONS
        is_random = isinstance(module, policies.ACERContinuousActionHead)
        if is_unknown or is_random or isinstance(module, torch.jit.ScriptModule):
            raise NotCompilableError(f"there is no kernel for {kind.__name__}")
        is_in_place = kind in (nn.LSTM, nn.GRU) and module in in_sequence
        if isinstance(module, Recurrent | nn.RNNBase) and not is_in_place:
            if module is model and in_sequence:
                continue
            raise NotCompilableError(
                f"{kind.__name__} is recurrent, and no LSTM or GRU of an outer RecurrentSequential"
            )
    parameters = dict(model.named_parameters())
    if not parameters:
        raise NotCompilableError("the model has no parameters")
    if len({p.data_ptr() for p in parameters.values()}) < len(parameters):
        raise NotCompilableError("some parameters share their memory")
    for name, parameter in parameters.items():
        if parameter.dtype != torch.float32 or not parameter.numel():
            raise NotCompilableError(f"parameter {name} is empty, or not float32")


def likely_operations(model: nn.Module) -> set[str]:
    """Their kernels are compiled before the workers start. A worker compiles any other."""
    return set().union(*(_OPERATIONS.get(type(x), _OF_A_FORWARD) for x in model.modules()))
