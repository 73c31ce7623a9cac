"""Compile or load kernels once, before workers fork. A toy will do, as none depends on a size."""

import numpy as np
import torch
from torch import nn

from asyncrl.kernels.acer import acer_gradient
from asyncrl.kernels.actor_critic import actor_critic_gradient, choose_action
from asyncrl.kernels.atomic import add
from asyncrl.kernels.dqn import dqn_gradient
from asyncrl.kernels.gaussian import gaussian_action, gaussian_gradient
from asyncrl.kernels.optimizer import step_matrix
from asyncrl.network import rules
from asyncrl.network.acer import CompiledAcer
from asyncrl.network.actor_critic import CompiledActorCritic, CompiledGaussianActorCritic
from asyncrl.network.backend import Backend
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.plan import Plan
from asyncrl.optimizers import SharedAdam
from asyncrl.replay_buffers import PrioritizedReplayBuffer
from asyncrl.utils.seeds import separate_stream


def warm_up(backend: Backend, synchronous: bool) -> None:
    row, taken = np.zeros((1, 1), np.float32), np.zeros((2, 1), np.float32)
    choose_action(row, 0, 1, 0.5)
    if (network := _warm_up_network(backend.name == "compiled", synchronous)) is None:
        return
    backend = getattr(backend, "_a3c", backend)  # IMPALA has A3C's kernels.
    if isinstance(backend, CompiledGaussianActorCritic):
        pair, constants = np.zeros((1, 2), np.float32), np.ones((4, 1), np.float32)
        gaussian_action(pair, 0, row[0], constants)
        gaussian_gradient(pair, row, constants, row[0], (0.0, 0.0, 0.0), pair, row)
    elif isinstance(backend, CompiledActorCritic):
        actor_critic_gradient(row, 1, taken, (0.0, 0.0, 0.0), row, row)
    elif isinstance(backend, CompiledAcer):
        network.follow(network, 0)
        settings = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, False
        acer_gradient(row, row, row, row, taken, False, settings, row, row)


def warm_up_dqn(is_compiled: bool) -> None:
    buffer = PrioritizedReplayBuffer(1)
    buffer.append(0, 0, 0, 0)
    with separate_stream(0):
        buffer.sample(1)
    add(np.zeros(1, np.int64), 0, 0)
    if (network := _warm_up_network(is_compiled, synchronous=False)) is None:
        return
    for dtype in (np.uint8, np.float32):
        network.forward_batch(np.ones((1, 1), dtype))
    network.follow(network, 0)
    row = np.zeros((1, 1), np.float32)
    dqn_gradient((row, row, row), 1, (np.zeros(1, np.int64), row[0], row[0], row[0]), True, row)


def _warm_up_network(is_compiled: bool, synchronous: bool) -> CompiledNetwork | None:
    with torch.random.fork_rng(devices=[]):
        model = nn.Linear(1, 1)
    optimizer, row = SharedAdam(model.parameters()), np.zeros((1, 1), np.float32)
    step_matrix(rules.make_rule(optimizer, optimizer.param_groups[0], 1, 1.0), *[row] * 5)
    if not is_compiled:
        return None
    network = CompiledNetwork(Plan(model), optimizer, 1)
    for dtype in (np.uint8, np.float32):
        network.forward(np.ones(1, dtype))
        network.output_grads[0][:] = 0
        network.update(1, None)
        if synchronous:
            network.gradient_sum = GradientSum(model, GradientSum.make_total(model), 1)
    return network
