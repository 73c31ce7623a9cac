"""The tracer's rule for each of torch's functions that the kernels can compute.

A rule has the function's own arguments after the tracer and the result. Modules and methods come
to the same names, and so do the forms that work in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.utils._pytree import tree_leaves

from asyncrl.kernels.conv import AVERAGE, MAXIMUM
from asyncrl.network import graph as kinds
from asyncrl.network.graph import Op
from asyncrl.network.tracer import Tracer
from asyncrl.network.watch import NotCompilableError


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise NotCompilableError(f"there is no kernel for {what}")


def _move(t: Tracer, y: Any, x: Any, *args: Any, **options: Any) -> Any:
    """The same call on the ids shows where each number goes."""
    others = tree_leaves((args, options))
    takes_shape = t.function.__name__.endswith("_as")
    _require(takes_shape or not any(isinstance(z, Tensor) for z in others), "indexing by a tensor")
    _require(not any(isinstance(z, torch.dtype) for z in others), "a view as another type")
    parts = [x] if isinstance(x, Tensor) else list(x)
    if isinstance(x, Tensor):
        ids = t.function(t.ids(x), *args, **options)
    else:
        t.columns(*(t.ids(part) for part in parts if t.is_traced(part)))
        ids = t.function([t.ids(part) for part in parts], *args, **options)
    has_gradient = any(part.requires_grad for part in parts)
    _require(torch.is_grad_enabled() or not has_gradient, "a view under no_grad")
    return ids


def _assign(t: Tracer, y: None, x: Tensor, index: Any, value: Any) -> None:
    others = tree_leaves(index)
    is_plain = t.is_traced(value) and not any(isinstance(z, Tensor) for z in others)
    _require(is_plain and value.dtype == x.dtype, "this assignment to a tensor's elements")
    t.ids(x)[index] = t.ids(value).clone()


def _convert(t: Tracer, y: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    if not isinstance(y, Tensor):
        raise NotCompilableError("the model's forward branches on data, or reads it")
    if y is x or not t.is_traced(x):
        _require(y is x, "converting a constant to a tensor's type")
        return None
    _require(y.dtype in (x.dtype, torch.float32, torch.int64), f"tensors of {y.dtype}")
    if x.is_floating_point() and not y.is_floating_point():
        return _activation("trunc", t, y, x)
    if x.requires_grad and not y.requires_grad:
        t.read_only.append(y)
        return t.graph.mix(t.columns(t.ids(x))[0][:, None])
    is_view = y.data_ptr() == x.data_ptr()
    return t.ids(x) if is_view else torch.empty_like(y, dtype=torch.int64).copy_(t.ids(x))


def _activation(name: str, t: Tracer, y: Tensor, x: Tensor, number: float = 0, **_: Any) -> Op:
    _require(y.dtype == torch.float32 or name == "trunc", f"{name} on {y.dtype}")
    (ids,) = t.columns(t.ids(x))
    parent = op if (op := t.graph.whole(ids)) and op.is_image else t.graph.vector(ids)
    return t.graph.add(kinds.ACTIVATION, parent.shape, parent, name=name, fields={"number": number})


def _leaky_relu(t: Tracer, y: Tensor, x: Tensor, negative_slope: float = 0.01, **_: Any) -> Op:
    return _activation("leaky_relu", t, y, x, negative_slope)


def _elu(t: Tracer, y: Tensor, x: Tensor, alpha: float = 1, **_: Any) -> Op:
    return _activation("elu", t, y, x, alpha)


def _gelu(t: Tracer, y: Tensor, x: Tensor, approximate: str = "none") -> Op:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", t, y, x)


def _softplus(t: Tracer, y: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> Op:
    _require(beta == 1 and threshold >= 20, "softplus with a beta or a threshold")
    return _activation("softplus", t, y, x)


def _combine(name: str, t: Tracer, y: Tensor, x: Any, z: Any, **options: Any) -> Op:
    """An operand is a traced tensor, an operation with the result's shape, or a constant."""
    _require(y.dtype in (torch.float32, torch.int64), f"arithmetic on {y.dtype}")
    _require(not options, f"{name} with {', '.join(options)}")
    if name in ("add", "mul") and not t.is_traced(x):
        x, z = z, x
    traced = [i for i, side in enumerate((x, z)) if t.is_traced(side)]
    ids = t.columns(*(t.ids((x, z)[i]).expand(y.shape) for i in traced)) if traced else []
    sides = {i: side.ids for i, side in enumerate((x, z)) if isinstance(side, Op)}
    sides.update(zip(traced, ids, strict=True))
    wholes = {i: t.graph.whole(own) for i, own in sides.items()}
    constants = {i: side for i, side in enumerate((x, z)) if i not in sides}
    is_image = (
        y.ndim == 4
        and all(op and op.shape == y.shape[1:] for op in wholes.values())
        and all(set(np.shape(side)[-2:]) <= {1} for side in constants.values())
    )
    inputs = {i: t.constant(side, y.shape, is_image) for i, side in constants.items()}
    for i, op in wholes.items():
        is_ready = op and (is_image or not op.is_image)
        inputs[i] = op if op and is_ready else t.graph.vector(sides[i])
    shape = y.shape[1:] if is_image else inputs[0].shape
    return t.graph.add(kinds.ARITHMETIC, shape, inputs[0], inputs[1], name=name)


def _clamp(t: Tracer, y: Tensor, x: Any, min: Any = None, max: Any = None) -> Op:
    _require(not t.is_traced(min) and not t.is_traced(max), "clamp between computed bounds")
    for name, bound in [("clamp_min", min), ("clamp_max", max)]:
        x = x if bound is None else _combine(name, t, y, x, bound)
    return x


def _power(t: Tracer, y: Tensor, x: Tensor, exponent: Any = 2) -> Op:
    _require(not isinstance(exponent, Tensor) and exponent == 2, "a power other than 2")
    return _combine("mul", t, y, x, x)


def _reduce(
    is_mean: bool, t: Tracer, y: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Op:
    _require(y.dtype == torch.float32, f"sums of {y.dtype}")
    dims = tuple(range(x.ndim)) if dim is None else tuple(np.ravel(dim).tolist())
    terms = t.ids(x).movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
    ids = t.columns(terms if terms.ndim > 1 else terms[None])[0].reshape(-1, terms.shape[-1])
    # Before such a layer, the count of terms may differ from one observation to the next.
    is_fixed = x in t.layout.slots or t.graph.follows(ids, kinds.DENSE, kinds.CONV)
    _require(is_fixed, "a sum or a mean before the first layer")
    return t.graph.mix(ids, 1 / ids.shape[1] if is_mean else 1)


def _softmax(t: Tracer, y: Tensor, x: Tensor, dim: Any = None, **options: Any) -> None:
    _require(x.ndim == 2 and dim in (1, -1) and y.dtype == x.dtype, "softmax")
    t.softmaxes[y] = x, t.function.__name__ == "log_softmax"


def dense(t: Tracer, parent: Op, weight: Tensor, bias: Tensor | None) -> Op:
    _require_own(t, weight, bias)
    _require(parent.size == weight.shape[1], "Linear on more than one vector for each row")
    return t.graph.add(kinds.DENSE, weight.shape[:1], parent, weight=weight, bias=bias)


def _linear(t: Tracer, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Op:
    return dense(t, t.vector(x), weight, bias)


def _conv(
    t: Tracer,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Op:
    _require_own(t, weight, bias)
    _require(_pair(dilation) == (1, 1) and groups == 1, "Conv2d with groups or dilation")
    if isinstance(padding, str):
        padding = [(n - 1) // 2 * (padding == "same") for n in weight.shape[2:]]
    parent = t.graph.image(t.columns(t.ids(x))[0], x.shape[1:])
    fields = _geometry(weight.shape[2:], stride, padding)
    return t.graph.add(kinds.CONV, y.shape[1:], parent, fields=fields, weight=weight, bias=bias)


def _max_pool(
    t: Tracer,
    y: Any,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Op:
    _require(_pair(dilation) == (1, 1) and not return_indices, "pooling with dilation or indices")
    return _pool(t, y, x, MAXIMUM, _geometry(kernel_size, stride or kernel_size, padding))


def _avg_pool(
    t: Tracer,
    y: Tensor,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Op:
    is_even = not ceil_mode and (count_include_pad or not np.any(padding))
    _require(is_even, "an average over windows of unequal sizes")
    fields = _geometry(kernel_size, stride or kernel_size, padding)
    fields["number"] = 1 / (divisor_override or np.prod(fields["window"]))
    return _pool(t, y, x, AVERAGE, fields)


def _pool(t: Tracer, y: Tensor, x: Tensor, mode: int, fields: dict[str, Any]) -> Op:
    parent = t.graph.image(t.columns(t.ids(x))[0], x.shape[1:])
    if parent.kind == kinds.PIXELS:  # A convolution that changes nothing gives them nodes.
        parent = t.graph.add(kinds.CONV, parent.shape, parent, fields=_geometry(1, 1, 0))
    return t.graph.add(kinds.POOL, y.shape[1:], parent, fields={**fields, "mode": mode})


def _layer_norm(
    t: Tracer,
    y: Tensor,
    x: Tensor,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Op:
    parent = t.vector(x)
    _require(parent.size == np.prod(shape), "LayerNorm over a part of each row")
    op = t.graph.add(kinds.LAYER_NORM, parent.shape, parent, fields={"number": eps})
    for name, operand in [("mul", weight), ("add", bias)]:
        op = op if operand is None else _combine(name, t, y, op, operand)
    return op


def _embedding(t: Tracer, y: Tensor, x: Tensor, weight: Tensor, **options: Any) -> Op:
    used = [x for x in ("max_norm", "scale_grad_by_freq", "sparse") if options.get(x)]
    _require(not used, f"Embedding with {used}")
    table = t.graph.whole(t.ids(weight).numpy().ravel()) if weight in t.layout.slots else None
    _require(table, "an Embedding whose weight is not its own parameter")
    skipped = options.get("padding_idx")
    return _look_up(t, x, table, weight.shape, -1 if skipped is None else skipped % len(weight))


def _one_hot(t: Tracer, y: Tensor, x: Tensor, num_classes: int = -1) -> Op:
    _require(0 < num_classes <= 1024, "one_hot without num_classes, or with over 1,024")
    identity = np.eye(num_classes, dtype=np.float32)
    table = t.graph.add(kinds.CONSTANT, [identity.size], value=identity.ravel)
    return _look_up(t, x, table, identity.shape, -1)


def _look_up(t: Tracer, x: Tensor, table: Any, shape: Any, skipped: int) -> Op:
    indices, fields = t.vector(x), {"window": tuple(shape), "mode": skipped}
    return t.graph.add(kinds.EMBEDDING, [indices.size * shape[1]], indices, table, fields=fields)


def _geometry(*pairs: Any) -> dict[str, Any]:
    names = "window", "stride", "padding"
    return {
        name: tuple(np.broadcast_to(x, 2).tolist()) for name, x in zip(names, pairs, strict=True)
    }


def _require_own(t: Tracer, weight: Tensor, bias: Tensor | None) -> None:
    is_own = weight in t.layout.matrices and (bias is None or bias in t.layout.slots)
    _require(is_own, "a layer whose weights are not those of a Linear or a Conv2d")


_MOVES = (
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim "
    "moveaxis getitem narrow select chunk split tensor_split unbind cat concat concatenate stack "
    "hstack expand expand_as repeat flip"
)
_PLAIN_ACTIVATIONS = "relu", "tanh", "sigmoid", "silu", "mish", "exp", "log", "sqrt"
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(["to", "type", "type_as", "float", "long", "as_tensor", "cpu"], _convert),
    **dict.fromkeys(["clone", "contiguous", "detach", "data"], _convert),
    **{name: functools.partial(_activation, name) for name in _PLAIN_ACTIVATIONS},
    **{name: functools.partial(_combine, name) for name in ("add", "sub", "mul", "div")},
    "rsub": lambda t, y, x, z: _combine("sub", t, y, z, x),
    "rdiv": lambda t, y, x, z: _combine("div", t, y, z, x),
    "neg": lambda t, y, x: _combine("mul", t, y, x, -1),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "softplus": _softplus,
    "clamp": _clamp,
    "pow": _power,
    "square": _power,
    "setitem": _assign,
    "sum": functools.partial(_reduce, False),
    "mean": functools.partial(_reduce, True),
    "softmax": _softmax,
    "log_softmax": _softmax,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "conv2d": _conv,
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "embedding": _embedding,
    "one_hot": _one_hot,
}
