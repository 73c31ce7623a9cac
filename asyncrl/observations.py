"""An env's observations, checked against its space and converted to that space's dtypes."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl.errors import MisfitError

NUMERIC = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
Path = tuple[Any, ...]  # The keys and indices that lead to one field.
Reader = Callable[[Any], Any]
_FEW = 64  # For so few numbers, Python is quicker than NumPy.
_REMEDY = "Make the two agree."


def fields(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every space inside Dicts and Tuples that is neither."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from fields(child, (*path, key))
    else:
        yield path, space


def field_name(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def numeric_part(space: Any) -> Any:
    """The space without fields that are no arrays of numbers, such as text.

    In a Tuple an empty one takes their place, so that the others keep their indices.
    """
    if all(isinstance(x, NUMERIC) for path, x in fields(space) if path):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, numeric_part(x)) for k, x in space.items() if _has_numbers(x)])
    return spaces.Tuple([numeric_part(x) if _has_numbers(x) else spaces.Tuple(()) for x in space])


def space_seen_by(agent: Any, space: Any) -> Any:
    """A default network reads only numbers. A `phi` of the user's may read anything."""
    is_default = getattr(getattr(agent, "phi", None), "reads_only_numbers", False)
    return numeric_part(space) if is_default else space


def describe_left_out(whole: Any, seen: Any) -> str | None:
    kept = {path for path, _ in fields(seen)}
    names = [f"{field_name(k)} ({type(x).__name__})" for k, x in fields(whole) if k not in kept]
    return f"Leaving out {', '.join(names)}: the network reads only numbers." if names else None


def observation_reader(space: Any, path: Path = ()) -> Reader:
    """A function that gives an observation in the form of `space`, or raises MisfitError.

    It drops keys that the space lacks, and never changes a value by more than a float's rounding.
    A Box's bounds are not held to, since many envs overstep theirs.
    """
    if isinstance(space, spaces.Dict):
        return _dict_reader(space, path)
    if isinstance(space, spaces.Tuple):
        return _tuple_reader(space, path) if len(space) else lambda _: ()
    if isinstance(space, spaces.Discrete):
        return _discrete_reader(space, path)
    if isinstance(space, spaces.Box):
        return _array_reader(space, path)
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return _choices_reader(space, path)
    return lambda value: value


def holds_only_arrays(space: Any) -> bool:
    """If so, its observations can be stacked."""
    return all(isinstance(x, NUMERIC) for _, x in fields(space))


def _has_numbers(space: Any) -> bool:
    return any(isinstance(x, NUMERIC) for _, x in fields(space))


def _dict_reader(space: spaces.Dict, path: Path) -> Reader:
    readers = {key: observation_reader(child, (*path, key)) for key, child in space.items()}

    def read(value: Any) -> Any:
        is_dict = type(value) is dict or isinstance(value, Mapping)
        for key in readers:
            if not is_dict or key not in value:
                found = f"the keys {list(value)}" if is_dict else _show(value)
                raise MisfitError(
                    f"The env's observation_space has {field_name((*path, key))}, but it gave "
                    f"{found}. {_REMEDY}"
                )
        return {key: readers[key](item) for key, item in value.items() if key in readers}

    return read


def _tuple_reader(space: spaces.Tuple, path: Path) -> Reader:
    readers = [observation_reader(child, (*path, i)) for i, child in enumerate(space)]

    def read(value: Any) -> Any:
        is_row = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
        if not is_row or len(value) != len(readers):
            raise _misfit(f"is {_show(value)}", space, path)
        items = [reader(item) for reader, item in zip(readers, value, strict=True)]
        return getattr(value, "_make", tuple)(items)

    return read


def _discrete_reader(space: Any, path: Path) -> Reader:
    first, stop = int(space.start), int(space.start) + int(space.n)

    def read(value: Any) -> int:
        is_whole = type(value) is int or isinstance(value, np.integer)
        number = int(value if is_whole else _converted(value, space, path, np.dtype(np.int64)))
        if not first <= number < stop:
            raise _misfit(f"is {number}", space, path)
        return number

    return read


def _array_reader(space: Any, path: Path) -> Reader:
    dtype, shape, array = space.dtype, space.shape, np.ndarray
    convert = functools.partial(_converted, space=space, path=path, dtype=dtype)

    def read(value: Any) -> Any:
        if type(value) is array and value.dtype == dtype and value.shape == shape:
            return value
        return convert(value)

    return read


def _choices_reader(space: Any, path: Path) -> Reader:
    read_array, first = _array_reader(space, path), getattr(space, "start", 0)
    last = first + (getattr(space, "nvec", 2) - 1)
    ends = (np.broadcast_to(x, space.shape).ravel().tolist() for x in (first, last))
    ranges = [range(low, high + 1) for low, high in zip(*ends, strict=True)]

    def read(value: Any) -> Any:
        array = read_array(value)
        if len(ranges) <= _FEW:
            is_within = all(map(operator.contains, ranges, array.ravel().tolist()))
        else:
            is_within = not np.count_nonzero((array < first) | (array > last))
        if not is_within:
            raise _misfit(f"is {_show(array)}", space, path)
        return array

    return read


def _converted(value: Any, space: Any, path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise _misfit(f"is {_show(value)}", space, path)
    if array.shape != space.shape:
        # Other axes of the same size would be an image that is read the wrong way round.
        is_flat = array.squeeze().ndim <= 1 or sum(n > 1 for n in space.shape) <= 1
        is_alike = array.squeeze().shape == tuple(n for n in space.shape if n != 1)
        if array.size != math.prod(space.shape) or not (is_flat or is_alike):
            raise _misfit(f"has shape {array.shape}", space, path)
        array = array.reshape(space.shape)
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if np.count_nonzero(is_lost := cast != array):
        raise MisfitError(
            f"The env's {field_name(path)} holds {array[is_lost][0]!s}, but its space is {space}, "
            f"and {dtype} has no such number. Declare a Box of float32, or give what it declares."
        )
    return cast


def _misfit(finding: str, space: Any, path: Path) -> MisfitError:
    return MisfitError(
        f"The env's {field_name(path)} {finding}, but its space is {space}. {_REMEDY}"
    )


def _show(value: Any) -> str:
    text = " ".join(repr(value.tolist() if isinstance(value, np.ndarray) else value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."
