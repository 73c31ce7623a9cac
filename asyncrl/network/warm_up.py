"""Compile or load kernels once, before workers fork. A toy will do, as none depends on a size."""

import numpy as np
import torch
from torch import nn

from asyncrl.kernels import network as kernels
from asyncrl.kernels.atomic import increment
from asyncrl.kernels.optimizer import step_matrix
from asyncrl.kernels.policy import choose
from asyncrl.network import rules
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.plan import Plan
from asyncrl.optimizers import SharedAdam


def warm_up(is_compiled: bool, batched: bool, synchronous: bool) -> None:
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(1, 1)
    optimizer, row = SharedAdam(layer.parameters()), np.zeros((1, 1), np.float32)
    rule = rules.make_rule(optimizer, optimizer.param_groups[0], increment(np.zeros(1, int)), 1.0)
    step_matrix(rule, row, row, row, row, row)
    choose(row, 0, 0, 1, 0.5)
    if not is_compiled:
        return
    model = CompiledModel(Plan(layer), 1)
    for dtype in (np.uint8, np.float32):
        if batched:
            model.forward_batch(np.ones((1, 1), dtype))
        model.begin()
        model.forward(np.ones(1, dtype))
    model.backward(1)
    model.descend(1, rule, model.shared.copy(), model.shared.copy())
    model.follow(model, 0.5)
    if synchronous:
        kernels.add_gradient(model.layers, 1, model.shared)
