"""Lock-free counting in shared memory, which a killed process cannot leave locked."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic

from asyncrl.kernels.jit import Ints, kernel

_operation: Callable[..., Any] = intrinsic


@_operation
def fetch_add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "seq_cst")

    return types.int64(counters, types.int64, types.int64), emit


@_operation
def fence(_: Any) -> Any:
    """Other processes see every access before this one before any after it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@kernel
def add(counters: Ints, index: int, amount: int) -> int:
    """Add to one counter, and return its new value."""
    return fetch_add(counters, index, amount) + amount


@kernel
def increment(counters: Ints) -> int:
    """Add one to each counter, and return the first one's new value."""
    for index in range(1, len(counters)):
        fetch_add(counters, index, 1)
    return fetch_add(counters, 0, 1) + 1
