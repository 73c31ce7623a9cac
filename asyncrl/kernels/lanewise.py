"""Formulas on vectors, written as plain Python that runs while a kernel is compiled.

`exp`, `tanh` and `sigmoid` are within a few units of float32's last place, and keep NaN.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from asyncrl.kernels.simd import LANES, VECTOR, call_llvm, spread, vector_type

_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_ROUNDER = 1.5 * 2**23  # Added to a float32, it leaves the nearest integer in the last bits.
_LOG_2_HIGH = 355 / 512  # So few bits that a multiple of it is exact.


def _arithmetic(name: str, swapped: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        operands = [self.value, self.like(other).value][:: -1 if swapped else 1]
        # With no flag at all, Numba would add those that allow reordering.
        return Lanes(self.builder, getattr(self.builder, name)(*operands, flags=["contract"]))

    return apply


def _comparison(sign: str) -> Callable[["Lanes", Any], Any]:
    def apply(self: "Lanes", other: Any) -> Any:
        mask = self.builder.fcmp_ordered(sign, self.value, self.like(other).value)
        return Lanes(self.builder, mask)

    return apply


class Lanes:
    """A vector in a formula. Each operator emits its instruction."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ["<", "<=", ">", ">="])
    equals = _comparison("==")

    def __neg__(self) -> "Lanes":
        return self * -1

    def like(self, other: Any) -> "Lanes":
        is_vector = isinstance(other, Lanes)
        return other if is_vector else Lanes(self.builder, VECTOR([float(other)] * LANES))

    def call(self, name: str) -> "Lanes":
        """One of LLVM's functions, such as sqrt."""
        name = f"llvm.{name}.v{LANES}f32"
        return Lanes(self.builder, call_llvm(self.builder, name, VECTOR, [self.value]))


def where(mask: Lanes, yes: Any, no: Any) -> Lanes:
    builder = mask.builder
    return Lanes(builder, builder.select(mask.value, mask.like(yes).value, mask.like(no).value))


def lanewise(formula: Callable[..., Any], results: int = 1) -> Any:
    """The formula for kernels to call, with vectors or numbers."""
    return one_of([formula], results, chooses=False)


def one_of(formulas: Sequence[Callable[..., Any]], results: int = 1, chooses: bool = True) -> Any:
    """Like `lanewise`, with a first argument that says which formula applies."""
    result = vector_type if results == 1 else types.UniTuple(vector_type, results)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            x if kind == vector_type else spread(builder, context.cast(builder, x, kind, types.f4))
            for kind, x in zip(signature.args[chooses:], args[chooses:], strict=True)
        ]
        blocks = [builder.append_basic_block() for _ in formulas]
        switch = builder.switch(args[0] if chooses else ir.IntType(64)(0), blocks[0])
        end = builder.append_basic_block()
        with builder.goto_block(end):
            chosen = builder.phi(context.get_value_type(result))
        for number, (formula, block) in enumerate(zip(formulas, blocks, strict=True)):
            switch.add_case(number, block)
            builder.position_at_end(block)
            answer = formula(*(Lanes(builder, x) for x in vectors))
            parts = [answer] if results == 1 else answer
            values = [Lanes(builder, None).like(x).value for x in parts]
            value = values[0] if results == 1 else context.make_tuple(builder, result, values)
            chosen.add_incoming(value, block)
            builder.branch(end)
        builder.position_at_end(end)
        return chosen

    def typed(_: Any, *kinds: Any) -> Any:
        return result(*kinds), emit

    names = ["context", *["which"] * chooses, *inspect.signature(formulas[0]).parameters]
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
    vars(typed)["__signature__"] = inspect.Signature(parameters)
    return intrinsic(typed)


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """The constant term comes first."""
    highest, *others = reversed(coefficients)
    return functools.reduce(lambda total, c: total * x + c, others, x.like(highest))


def clip(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def exp(x: Lanes) -> Lanes:
    power, rest = _split_exp(clip(x, -104, 89))
    half = power * 0.5 + _ROUNDER - _ROUNDER  # Each factor alone is a normal number.
    return (rest + 1) * _two_to(half) * _two_to(power - half)


def expm1(x: Lanes) -> Lanes:
    """For x up to 20, which stands for anything larger."""
    power, rest = _split_exp(clip(x, -20, 20))
    scale = _two_to(power)
    return rest * scale + (scale - 1)


def tanh(x: Lanes) -> Lanes:
    grown = expm1(x + x)
    return grown / (grown + 2)


def sigmoid(x: Lanes) -> Lanes:
    return 1 / (1 + exp(-x))


def log(x: Lanes) -> Lanes:
    builder = x.builder
    bits = builder.lshr(builder.bitcast((x * 2**0.5).value, _INTEGERS), _INTEGERS([23] * LANES))
    power = clip(Lanes(builder, builder.sitofp(bits, VECTOR)) - 127, -126, 126)
    result = power * math.log(2) + _log1p(x * _two_to(-power) - 1)
    return where(x > 0, result, where(x.equals(0), -math.inf, math.nan))


def softplus(x: Lanes) -> Lanes:
    return where(x < 0, 0, x) + _log1p(exp(-x.call("fabs")))


def normal_cdf(x: Lanes) -> Lanes:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1e-7."""
    t = 1 / (1 + 0.3275911 / 2**0.5 * x.call("fabs"))
    terms = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = 0.5 * terms * exp(-0.5 * x * x)
    return where(x < 0, tail, 1 - tail)


def _split_exp(x: Lanes) -> tuple[Lanes, Lanes]:
    """The whole number n, and the r for which exp(x) = 2^n (1 + r)."""
    power = x * (1 / math.log(2)) + _ROUNDER - _ROUNDER
    rest = x - power * _LOG_2_HIGH - power * (math.log(2) - _LOG_2_HIGH)
    return power, rest + rest * rest * polynomial(
        rest, [1 / math.factorial(n) for n in range(2, 8)]
    )


def _log1p(x: Lanes) -> Lanes:
    """From -1/2 to 1, as the series of 2 artanh(x / (2 + x))."""
    s = x / (2 + x)
    return s * polynomial(s * s, [2 / n for n in range(1, 16, 2)])


def _two_to(power: Lanes) -> Lanes:
    builder = power.builder
    bits = builder.bitcast((power + (_ROUNDER + 127)).value, _INTEGERS)
    return Lanes(builder, builder.bitcast(builder.shl(bits, _INTEGERS([23] * LANES)), VECTOR))
