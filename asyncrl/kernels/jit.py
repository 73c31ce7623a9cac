"""How kernels are compiled and cached."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Plain fastmath=True would also erase every NaN and infinity check.
_REORDERING = {"reassoc", "contract", "arcp", "nsz", "afn"}
_LEAN: dict[str, Any] = {"fastmath": _REORDERING, "_nrt": False}  # No counting of references.
_POINTED_TO: dict[Callable[..., Any], Any] = {}


def kernel(function: _Function) -> _Function:
    """Compile on first call, letting float arithmetic be reordered for speed."""
    return _compile(function, fastmath=_REORDERING)


def inlined_kernel(function: _Function) -> _Function:
    """A kernel for inner loops, where a call would cost as much as the work."""
    return _compile(function, fastmath=_REORDERING, forceinline=True)


def exact_kernel(function: _Function) -> _Function:
    """A kernel whose float operations round exactly as they are written."""
    return _compile(function)


def helper(function: _Function) -> _Function:
    """For kernels alone to call. It allocates nothing, which makes it quick to compile."""
    jit: Any = functools.partial(numba.njit, forceinline=True, error_model="numpy", **_LEAN)
    return jit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def address_of(function: Callable[..., Any], signature: Any) -> int:
    """Compile or load a function that kernels call through a pointer, and so do not contain."""
    if function not in _POINTED_TO:
        _POINTED_TO[function] = _compile(function, functools.partial(_c_function, signature))
    return _POINTED_TO[function].address


def _c_function(signature: Any, function: Callable[..., Any], **options: Any) -> Any:
    return numba.cfunc(signature, **_LEAN, **options)(function)


def _compile(function: Callable[..., Any], jit: Any = numba.njit, **options: Any) -> Any:
    # Numba names a cache entry after its function, and misses edits to callees in other files.
    digest = _source_digest(function.__module__.rpartition(".")[2])
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return jit(function, cache=True, error_model="numpy", **options)
    except RuntimeError:  # No cache folder is writable.
        return jit(function, error_model="numpy", **options)


@functools.cache
def _source_digest(module: str) -> str:
    """Of a file of this folder, and of all those that it imports from it."""
    source = Path(__file__).with_name(f"{module}.py").read_bytes()
    imported = re.findall(rb"^from asyncrl\.kernels\.(\w+) import", source, re.MULTILINE)
    digests = "".join(_source_digest(name.decode()) for name in imported)
    return hashlib.sha256(source + digests.encode()).hexdigest()[:8]
