"""Compile or load kernels once, before workers fork. None depends on a size."""

import numpy as np
from torch import nn

from asyncrl.kernels import dense, elementwise, observation
from asyncrl.kernels import network as kernels
from asyncrl.kernels.atomic import increment
from asyncrl.kernels.layer import Layer, Pass, pass_address, zeros
from asyncrl.kernels.optimizer import RMSPROP, Rule, follow, step_matrix
from asyncrl.kernels.policy import choose
from asyncrl.network import graph as kinds
from asyncrl.network.modules import likely_operations
from asyncrl.network.program import LARGE, PASSES

_RULE = Rule(RMSPROP, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0)


def warm_up(model: nn.Module, is_compiled: bool, has_follower: bool) -> None:
    row, nothing = zeros(1, 1), np.zeros((0, 2), np.int64)
    increment(np.zeros(1, np.int64))
    choose(row, 0, 0, 1, 0.5)
    if not is_compiled:
        step_matrix(_RULE, row, row, row, row, row)
        return
    for function in _likely_passes(model):
        pass_address(function)
    flat = row[0]
    kernels.forward(nothing, 0, nothing.ravel(), 0, 0)
    kernels.backward(nothing, 0, nothing, flat)
    kernels.step(_RULE, nothing, flat, flat, flat, flat, flat)
    if has_follower:
        follow(flat, flat, flat, 0.5)
    if any(p.numel() >= LARGE for p in model.parameters()):
        empty = Layer(parent=Layer())
        dense.unstored_squared_norm(empty.address, 0)
        dense.step_unstored(empty.address, 0, 0, _RULE, flat, flat, flat)
        dense.add_unstored(empty.address, 0, 0, flat)


def _likely_passes(model: nn.Module) -> list[Pass]:
    operations = likely_operations(model)
    passes: list[Pass] = [kernels.clear_gradients]
    passes += [function for kind in operations for side in PASSES[kind] for function in side]
    if kinds.CONV in operations:
        passes += [observation.read_floats, dense.dense_backward_to_image]
        passes += [elementwise.find_changed_pairs] * (kinds.ARITHMETIC in operations)
    return passes
