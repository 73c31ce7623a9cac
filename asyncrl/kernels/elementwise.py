"""Layers that apply a formula to each number of one input, or of two."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.kernels.lanewise import (
    Lanes,
    exp,
    expm1,
    log,
    normal_cdf,
    one_of,
    sigmoid,
    softplus,
    tanh,
    where,
)
from asyncrl.kernels.layer import Layer, assign_nodes
from asyncrl.kernels.simd import LANES, add_to, first_lanes, load, splat, store


class Activation(NamedTuple):
    """y = value(x, a) for a constant a, and dL/dx = gradient(dL/dy, x, y, a)."""

    value: Callable[[Lanes, Lanes], Lanes]
    gradient: Callable[[Lanes, Lanes, Lanes, Lanes], Any]
    needs_input: bool = True  # If not, y may overwrite x.


def _gelu_gate(x: Lanes) -> Lanes:
    return sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _gelu_tanh_gradient(g: Lanes, x: Lanes, y: Lanes, a: Lanes) -> Lanes:
    gate, inner = _gelu_gate(x), math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return g * (gate + y * (1 - gate) * inner)


def _mish_gradient(g: Lanes, x: Lanes, y: Lanes, a: Lanes) -> Lanes:
    gate = tanh(softplus(x))
    return g * (gate + x * (1 - gate * gate) * sigmoid(x))


ACTIVATIONS = {
    "relu": Activation(
        lambda x, a: where(x < 0, 0, x), lambda g, x, y, a: where(y <= 0, 0, g), False
    ),
    "tanh": Activation(lambda x, a: tanh(x), lambda g, x, y, a: g * (1 - y * y), False),
    "sigmoid": Activation(lambda x, a: sigmoid(x), lambda g, x, y, a: g * y * (1 - y), False),
    "leaky_relu": Activation(
        lambda x, a: where(x > 0, x, a * x), lambda g, x, y, a: where(x > 0, g, a * g)
    ),
    "elu": Activation(
        lambda x, a: where(x > 0, x, a * expm1(x)), lambda g, x, y, a: where(x > 0, g, g * (y + a))
    ),
    "gelu": Activation(
        lambda x, a: x * normal_cdf(x),
        lambda g, x, y, a: g * (normal_cdf(x) + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5),
    ),
    "gelu_tanh": Activation(lambda x, a: x * _gelu_gate(x), _gelu_tanh_gradient),
    "silu": Activation(
        lambda x, a: x * sigmoid(x), lambda g, x, y, a: g * (y + sigmoid(x) * (1 - y))
    ),
    "mish": Activation(lambda x, a: x * tanh(softplus(x)), _mish_gradient),
    "softplus": Activation(lambda x, a: softplus(x), lambda g, x, y, a: g * sigmoid(x)),
    "exp": Activation(lambda x, a: exp(x), lambda g, x, y, a: g * y, False),
    "log": Activation(lambda x, a: log(x), lambda g, x, y, a: g / x),
    "sqrt": Activation(lambda x, a: x.call("sqrt"), lambda g, x, y, a: 0.5 * g / y, False),
    "trunc": Activation(lambda x, a: x.call("trunc"), lambda g, x, y, a: 0),
}
# Of x and z: the value, and given dL/dy, (dL/dx, dL/dz).
ARITHMETIC: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (lambda x, z: x + z, lambda g, x, z: (g, g)),
    "sub": (lambda x, z: x - z, lambda g, x, z: (g, -g)),
    "mul": (lambda x, z: x * z, lambda g, x, z: (g * z, g * x)),
    "div": (lambda x, z: x / z, lambda g, x, z: (g / z, -g * (x / z / z))),
    "clamp_min": (lambda x, z: where(x < z, z, x), lambda g, x, z: (where(x >= z, g, 0), 0)),
    "clamp_max": (lambda x, z: where(x > z, z, x), lambda g, x, z: (where(x <= z, g, 0), 0)),
}
_activate = one_of([x.value for x in ACTIVATIONS.values()])
_activation_gradient = one_of([x.gradient for x in ACTIVATIONS.values()])
_combine = one_of([value for value, _ in ARITHMETIC.values()])
_combination_gradients = one_of([gradients for _, gradients in ARITHMETIC.values()], results=2)


def activation_forward(layer: Layer, start: int, stop: int) -> None:
    """It has a node for each of its parent's, which may be the same memory."""
    inputs, nodes, mode, channels = layer.parent.nodes, layer.nodes, layer.mode, layer.channels
    number = splat(layer.number)
    for node in range(layer.first_node[start], layer.first_node[stop]):
        for j in range(0, channels, LANES):
            values = _activate(mode, load(inputs, node, j), number)
            store(nodes, node, j, first_lanes(values, channels - j))


def activation_backward(layer: Layer, start: int, stop: int) -> None:
    inputs, nodes, mode, channels = layer.parent.nodes, layer.nodes, layer.mode, layer.channels
    grads, parent_grads, number = layer.node_grads, layer.parent.node_grads, splat(layer.number)
    is_in_place = grads.ctypes.data == parent_grads.ctypes.data
    for node in range(layer.first_node[stop]):
        for j in range(0, channels, LANES):
            x, y = load(inputs, node, j), load(nodes, node, j)
            grad = _activation_gradient(mode, load(grads, node, j), x, y, number)
            if is_in_place:
                store(grads, node, j, first_lanes(grad, channels - j))
            else:
                add_to(parent_grads, node, j, first_lanes(grad, channels - j))


def find_changed_pairs(layer: Layer, row: int, stop: int) -> None:
    changed, first, second = layer.changed, layer.parent.changed, layer.second.changed
    for p in range(changed.size):
        changed[0, p] = first[0, p] | second[0, p]
    assign_nodes(layer, row)


def arithmetic_forward(layer: Layer, start: int, stop: int) -> None:
    nodes, mode, channels, position = layer.nodes, layer.mode, layer.channels, layer.position
    xs, x_at, zs, z_at = (
        layer.parent.nodes,
        layer.parent.node_at,
        layer.second.nodes,
        layer.second.node_at,
    )
    for row in range(start, stop):
        for node in range(layer.first_node[row], layer.first_node[row + 1]):
            x, z = x_at[row, position[node]], z_at[row, position[node]]
            for j in range(0, channels, LANES):
                values = _combine(mode, load(xs, x, j), load(zs, z, j))
                store(nodes, node, j, first_lanes(values, channels - j))


def arithmetic_backward(layer: Layer, start: int, stop: int) -> None:
    first, second, grads, position = layer.parent, layer.second, layer.node_grads, layer.position
    xs, x_grads, zs, z_grads = first.nodes, first.node_grads, second.nodes, second.node_grads
    mode, channels = layer.mode, layer.channels
    for row in range(stop):
        for node in range(layer.first_node[row], layer.first_node[row + 1]):
            x, z = first.node_at[row, position[node]], second.node_at[row, position[node]]
            for j in range(0, channels, LANES):
                grad = load(grads, node, j)
                dx, dz = _combination_gradients(mode, grad, load(xs, x, j), load(zs, z, j))
                if len(x_grads):
                    add_to(x_grads, x, j, first_lanes(dx, channels - j))
                if len(z_grads):
                    add_to(z_grads, z, j, first_lanes(dz, channels - j))
