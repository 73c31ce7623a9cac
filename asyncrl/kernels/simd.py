"""A vector of 16 floats for kernels, which LLVM maps to AVX-512, AVX2, SSE or NEON.

Numba's own vectoriser cannot keep a tile of sums in registers; these few operations can.
`load` and `store` address `matrix[row, column]` and check no bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

LANES = 16
LINE = 64  # Bytes, of a vector and of a cache line.
PANEL = 256  # Vectors, which fill half of a first-level cache.
MATRIX = types.float32[:, ::1]

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
VECTOR = ir.VectorType(_FLOAT, LANES)
operation: Callable[..., Any] = intrinsic


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="FloatVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


vector_type = _VectorType()


def make_array(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    """A C-ordered array of type `kind`, on memory that it does not own."""
    array = context.make_array(kind)(context, builder)
    size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
    strides = [builder.mul(n, size) for n in shape[1:]] + [size]
    data = builder.bitcast(data, array.data.type)
    populate_array(array, data, shape, strides, size, None)
    return array._getvalue()


def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix_type = signature.args[0]
    matrix = context.make_array(matrix_type)(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    return cgutils.get_item_pointer(context, builder, matrix_type, matrix, index)


def call_llvm(builder: Any, name: str, result: Any, args: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **flags)


@operation
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Sixteen neighbours in a row of float32 or uint8, as floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        address = builder.bitcast(_address(context, builder, signature, args), stored.as_pointer())
        values = builder.load(address, align=1)
        return builder.uitofp(values, VECTOR) if matrix.dtype == types.uint8 else values

    return vector_type(matrix, row, column), emit


@operation
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(address, VECTOR.as_pointer()), align=1)

    return types.void(matrix, row, column, vector), emit


@operation
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to bring this place into the cache. It may lie outside the matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        hints = map(_INT32, (0, 2, 1))  # For reading, into the second level, as data.
        name = f"llvm.prefetch.{address.type.intrinsic_name}"
        call_llvm(builder, name, ir.VoidType(), [address, *hints])

    return types.void(matrix, row, column), emit


@operation
def splat(_: Any, number: Any) -> Any:
    """The same number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return spread(builder, context.cast(builder, args[0], number, types.float32))

    return vector_type(number), emit


@operation
def load_one(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """One number of a matrix, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return spread(builder, builder.load(_address(context, builder, signature, args)))

    return vector_type(matrix, row, column), emit


@operation
def add_to(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        address = builder.bitcast(address, VECTOR.as_pointer())
        builder.store(builder.fadd(builder.load(address, align=1), args[3]), address, align=1)

    return types.void(matrix, row, column, vector), emit


@operation
def first_lanes(_: Any, vector: Any, count: Any) -> Any:
    """The vector, with zeros from lane `count` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = spread(builder, context.cast(builder, args[1], count, types.float32))
        is_kept = builder.fcmp_ordered("<", VECTOR(list(map(float, range(LANES)))), limit)
        return builder.select(is_kept, args[0], VECTOR(None))

    return vector_type(vector, count), emit


@operation
def transpose_square(_: Any, square: Any, row: Any, column: Any) -> Any:
    """Transpose in place the LANES x LANES numbers that start here."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lines = ([args[0], builder.add(args[1], args[1].type(i)), args[2]] for i in range(LANES))
        places = [_address(context, builder, signature, line) for line in lines]
        places = [builder.bitcast(place, VECTOR.as_pointer()) for place in places]
        rows = [builder.load(place, align=1) for place in places]
        for bit in (1, 2, 4, 8):  # Swap one bit of the row's number with that of the lane's.
            upper = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
            masks = [ir.VectorType(_INT32, LANES)(lanes) for lanes in (upper, lower)]
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], masks[bool(i & bit)])
                for i in range(LANES)
            ]
        for place, values in zip(places, rows, strict=True):
            builder.store(values, place, align=1)

    return types.void(square, types.intp, types.intp), emit


@operation
def new_panel(_: Any) -> Any:
    """An unfilled matrix [PANEL, LANES] on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            data = builder.alloca(VECTOR, size=PANEL)
        shape = [context.get_constant(types.intp, n) for n in (PANEL, LANES)]
        return make_array(context, builder, MATRIX, data, shape)

    return MATRIX(), emit


@operation
def matrix_at(_: Any, flat: Any, offset: Any, rows: Any, columns: Any) -> Any:
    """A matrix on the memory of a contiguous array, from its element `offset` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(flat)(context, builder, args[0]).data
        return make_array(context, builder, MATRIX, builder.gep(data, [args[1]]), args[2:])

    return MATRIX(flat, types.intp, types.intp, types.intp), emit


@operation
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, args)

    return vector_type(a, b, c), emit


@operation
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return call_llvm(builder, name, _FLOAT, [_FLOAT(-0.0), args[0]], fastmath=("reassoc",))

    return types.float32(vector), emit


@operation
def unequal(_: Any, a: Any, a_row: Any, column: Any, b: Any, b_row: Any) -> Any:
    """Compare LINE bytes of two rows. Bit i is set if the numbers at `column` + i differ."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count, lines = 8 * LINE // a.dtype.bitwidth, []
        line = ir.VectorType(ir.IntType(a.dtype.bitwidth), count)
        for start in (args[:3], [*args[3:], args[2]]):
            place = _address(context, builder, signature, start)
            lines.append(builder.load(builder.bitcast(place, line.as_pointer()), align=1))
        bits = builder.bitcast(builder.icmp_unsigned("!=", *lines), ir.IntType(count))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, types.intp, types.intp, a, types.intp), emit


@operation
def first_bits(_: Any, count: Any) -> Any:
    """An integer whose lowest `count` bits are set, for a count from 1 to 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.lshr(args[0].type(-1), builder.sub(args[0].type(64), args[0]))

    return types.int64(types.int64), emit


@operation
def lowest_bit(_: Any, bits: Any) -> Any:
    """The index of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit
