"""A vector of 16 floats for kernels, which LLVM maps to AVX-512, AVX2, SSE or NEON.

Numba's own vectoriser cannot keep a tile of sums in registers; these few operations can.
`load` and `store` address `matrix[row, column]` and check no bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 16

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_operation: Callable[..., Any] = intrinsic


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="FloatVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix_type = signature.args[0]
    matrix = context.make_array(matrix_type)(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    return cgutils.get_item_pointer(context, builder, matrix_type, matrix, index)


def _call(builder: Any, name: str, result: Any, args: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **flags)


@_operation
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Sixteen neighbours in a row of float32 or uint8, as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        address = builder.bitcast(_address(context, builder, signature, args), stored.as_pointer())
        values = builder.load(address, align=1)
        return builder.uitofp(values, _VECTOR) if matrix.dtype == types.uint8 else values

    return _vector(matrix, row, column), emit


@_operation
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(address, _VECTOR.as_pointer()), align=1)

    return types.void(matrix, row, column, vector), emit


@_operation
def splat(_: Any, number: Any) -> Any:
    """The same number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = context.cast(builder, args[0], number, types.float32)
        first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))

    return _vector(number), emit


@_operation
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, args)

    return _vector(a, b, c), emit


@_operation
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _call(builder, name, _FLOAT, [_FLOAT(-0.0), args[0]], fastmath=("reassoc",))

    return types.float32(vector), emit


@_operation
def unequal_lanes(_: Any, a: Any, b: Any) -> Any:
    """An integer whose bit i is set where lane i differs. NaN differs from everything."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), emit


@_operation
def lowest_bit(_: Any, bits: Any) -> Any:
    """The index of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit
