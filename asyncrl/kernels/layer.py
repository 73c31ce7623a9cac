"""What a layer remembers about a record of rows, which are steps or a batch's members.

Weights are fixed during a record and most of a screen stands still, so most outputs
repeat from row to row. A *node* is the output of one position, over all channels. A
layer of images computes a new node only where its input changed; elsewhere the position keeps
its node. Backward, a node collects the gradient of every row it served and is visited once.
A layer of vectors has one position, and row t makes node t. Weights have one node for all rows.
"""

import functools
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types, typing
from numba.extending import lower_getattr_generic, models, register_model
from numpy.typing import NDArray

from asyncrl.kernels.jit import Bytes, Floats, Ints, address_of, helper
from asyncrl.kernels.simd import LANES, MATRIX, make_array, operation

Indices = NDArray[np.int32]
Pair = tuple[int, int]
_INT64 = ir.IntType(64)
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Layer:
    """Python sets the fields, and kernels read them at `address`. What is not set is empty.

    With T rows, P positions, N nodes, K inputs and C channels, padded with zeros to whole vectors:
    """

    parent: "Layer"
    second: "Layer"  # Its other input, if it has two.
    mode: int  # Which of its kernel's variants it is.
    number: float  # A constant, such as a slope.
    channels: int  # Before padding.
    height: int
    width: int
    window: Pair
    stride: Pair
    padding: Pair
    nodes: Floats  # [N, C]
    node_grads: Floats  # [N, C]; empty if no gradient flows here
    first_node: Ints  # [T + 1], row t made the nodes first_node[t] to first_node[t + 1]
    position: Ints  # [N], of each node
    node_at: Indices  # [T, P]
    changed: Bytes  # [height, width], whether the latest row differs from the one `before` it
    before: Ints  # [T], the earlier row that each is compared with, or -1
    weights: Floats  # [K, C], this worker's copy
    bias: Floats  # [1, C]
    weight_grads: Floats  # [K, C]; empty if frozen, or if the optimizer builds it row by row
    bias_grads: Floats  # [1, C]
    kept: Floats  # What the forward pass keeps for later.
    turned: Floats  # [C, K], the weights transposed
    scratch: Floats
    listed: Ints
    index: Indices
    raw: Bytes
    seen: Bytes

    def __init__(self, **fields: Any) -> None:
        record = np.zeros(len(_FIELDS) * 3, np.int64)
        vars(self)["record"] = record
        for name, value in fields.items():
            setattr(self, name, value)

    @functools.cached_property
    def address(self) -> int:
        return vars(self)["record"].ctypes.data

    def __setattr__(self, name: str, value: Any) -> None:
        (start, kind), fields = _FIELDS[name], vars(self)
        if isinstance(kind, types.Array):
            assert value.flags.c_contiguous
            assert (value.ndim, value.dtype) == (kind.ndim, kind.dtype.name)
            words = [value.ctypes.data, *value.shape]
        elif kind == types.float64:
            words = [np.float64(value).view(np.int64)]
        else:
            words = [value.address] if kind == _layer else np.ravel(value).tolist()
        fields["record"][start : start + len(words)], fields[name] = words, value


class _LayerType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="LayerAddress")


@register_model(_LayerType)
class _LayerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _INT64)


_layer = _LayerType()
_TYPES = {
    "Layer": _layer,
    int: types.int64,
    float: types.float64,
    Pair: types.UniTuple(types.i8, 2),
    Floats: MATRIX,
    Ints: types.i8[::1],
    Indices: types.i4[:, ::1],
    Bytes: types.u1[:, ::1],
}
_FIELDS = {name: (3 * i, _TYPES[x]) for i, (name, x) in enumerate(Layer.__annotations__.items())}


@typing.templates.infer_getattr
class _FieldTypes(typing.templates.AttributeTemplate):
    key = _layer

    def generic_resolve(self, _: Any, name: str) -> Any:  # type: ignore[override]
        return _FIELDS[name][1] if name in _FIELDS else None


@lower_getattr_generic(_LayerType)
def _read_field(context: Any, builder: Any, _: Any, address: Any, name: str) -> Any:
    (start, kind), record = _FIELDS[name], builder.inttoptr(address, _INT64.as_pointer())
    words = [builder.load(builder.gep(record, [_INT64(start + i)])) for i in range(3)]
    if isinstance(kind, types.Array):
        data = builder.inttoptr(words[0], _INT64.as_pointer())
        return make_array(context, builder, kind, data, words[1 : 1 + kind.ndim])
    if isinstance(kind, types.UniTuple):
        return context.make_tuple(builder, kind, words[:2])
    return builder.bitcast(words[0], context.get_value_type(kind))


@operation
def layer_at(_: Any, address: Any) -> Any:
    return _layer(types.int64), lambda context, builder, signature, args: args[0]


@operation
def run_pass(_: Any, function: Any, layer: Any, start: Any, stop: Any) -> Any:
    """Call what `pass_address` gave."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_INT64] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


Pass = Callable[[Layer, int, int], None]  # Forward or backward, over the rows start to stop.


def pass_address(function: Pass) -> int:
    return address_of(function, types.void(_layer, types.int64, types.int64))


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


def zeros(*shape: int, dtype: Any = np.float32) -> Any:
    """It starts on a cache line, a vector may run past its end, and unused rows cost no memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size < 2**16:
        memory = np.zeros(size + 192, np.uint8)
        memory = memory[-memory.ctypes.data % 64 :]
    else:
        pages = mmap.mmap(-1, size + 128, mmap.MAP_PRIVATE | _NO_RESERVE)
        memory = np.frombuffer(pages, np.uint8)
    return memory[:size].view(dtype).reshape(shape)


@helper
def assign_nodes(layer: Layer, row: int) -> None:
    """Give a new node to each position that has `changed`."""
    changed, node_at, position = layer.changed, layer.node_at, layer.position
    node, before = layer.first_node[row], max(layer.before[row], 0)
    for p in range(node_at.shape[1]):
        is_new = changed[0, p]
        node_at[row, p] = node if is_new else node_at[before, p]
        position[node] = p
        node += is_new
    layer.first_node[row + 1] = node
