"""Clip, step the shared weights and refresh the local copy, in one pass over memory."""

from typing import NamedTuple

import numpy as np

from asyncrl.kernels.jit import Floats, inlined_kernel, kernel

RMSPROP, RMSPROP_EPS_INSIDE_SQRT, ADAM = range(3)


class Rule(NamedTuple):
    """One optimizer step's numbers. Adam's bias corrections are already folded in."""

    kind: int
    lr: float
    eps: float
    weight_decay: float
    square_decay: float
    mean_decay: float
    square_correction: float
    grad_scale: float  # from clipping


@inlined_kernel
def step_row(
    rule: Rule,
    grads: Floats,
    grad_row: int,
    shared: Floats,
    squares: Floats,
    means: Floats,
    local: Floats,
    local_row: int,
    row: int,
) -> None:
    """Step one row of `shared` by one row of `grads`. All are [rows, N]; only Adam uses `means`."""
    lr, eps, one = np.float32(rule.lr), np.float32(rule.eps), np.float32(1)
    grad_scale, weight_decay = np.float32(rule.grad_scale), np.float32(rule.weight_decay)
    keep_square, add_square = np.float32(rule.square_decay), np.float32(1 - rule.square_decay)
    keep_mean, add_mean = np.float32(rule.mean_decay), np.float32(1 - rule.mean_decay)
    correction = np.float32(rule.square_correction)
    for j in range(shared.shape[1]):
        weight = shared[row, j]
        grad = grad_scale * grads[grad_row, j] + weight_decay * weight
        square = keep_square * squares[row, j] + add_square * grad * grad
        squares[row, j] = square
        if rule.kind == RMSPROP_EPS_INSIDE_SQRT:
            direction = grad * (one / np.sqrt(square * correction + eps))
        elif rule.kind == RMSPROP:
            direction = grad / (np.sqrt(square) + eps)
        else:
            mean = keep_mean * means[row, j] + add_mean * grad
            means[row, j] = mean
            direction = mean / (np.sqrt(square * correction) + eps)
        weight -= lr * direction
        shared[row, j] = weight
        local[local_row, j] = weight


@inlined_kernel
def rest_row(
    rule: Rule, shared: Floats, squares: Floats, local: Floats, local_row: int, row: int
) -> None:
    """RMSprop's step for a zero gradient. Not writing `shared` keeps it in other cores' caches."""
    keep_square = np.float32(rule.square_decay)
    for j in range(shared.shape[1]):
        squares[row, j] *= keep_square
        local[local_row, j] = shared[row, j]


@kernel
def step_matrix(
    rule: Rule, grads: Floats, shared: Floats, squares: Floats, means: Floats, local: Floats
) -> None:
    for row in range(len(shared)):
        step_row(rule, grads, row, shared, squares, means, local, row, row)


@kernel
def follow(average: Floats, local_average: Floats, weights: Floats, keep: float) -> None:
    """Move the flat, shared `average` toward `weights`, and refresh its local copy."""
    rate = np.float32(1 - keep)
    for i in range(len(average)):
        average[i] = local_average[i] = average[i] + rate * (weights[i] - average[i])
