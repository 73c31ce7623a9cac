"""Start states as a NumPy .npz archive, without pickles. docs/formats.md describes it."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ale_py import ALEState
from numpy.typing import NDArray

from asyncrl.errors import MisfitError
from asyncrl.storage.archive import encode_archive, open_archive
from asyncrl.storage.folders import PathLike, replace_file
from asyncrl.storage.saved_agent import NewerFormatError

FORMAT = 1
_KIND = "start states"


def save_start_states(path: PathLike, states: Mapping[str, Any] | Sequence[Any]) -> None:
    """Write a file for `SavedStarts`, from a dict of states by name or from a list.

    A state is an ALE state, bytes, a number, an array of numbers, or a dict of such things.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass the file's name first.")
    arrays: list[NDArray[Any]] = []
    layout = {name: _take_apart(name, x, arrays) for name, x in named_states(states).items()}
    header, file = {"format": FORMAT, "kind": _KIND, "states": layout}, Path(path).expanduser()
    content = encode_archive(header, ((f"array_{i}", array) for i, array in enumerate(arrays)))
    try:
        replace_file(file, content)
    except OSError as error:
        raise ValueError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error


def read_start_states(path: Any) -> dict[str, Any]:
    try:
        with open_archive(Path(path).expanduser(), FORMAT, _KIND) as (header, archive):
            layout = header["states"].items()
            return named_states({name: _put_together(x, archive) for name, x in layout})
    except NewerFormatError:
        raise
    except ValueError as error:
        raise MisfitError(f"{error} save_start_states writes such files.") from error


def named_states(states: Any) -> dict[str, Any]:
    """A list's states are named "0", "1" and so on."""
    if not isinstance(states, Mapping | list | tuple | np.ndarray):
        raise TypeError(f"states is a {type(states).__name__}; pass a dict or a list of states.")
    pairs = states.items() if isinstance(states, Mapping) else enumerate(states)
    named = {str(name): state for name, state in pairs}
    if not named:
        raise ValueError("states is empty; pass one or more.")
    return named


def _take_apart(name: str, state: Any, arrays: list[NDArray[Any]]) -> dict[str, Any]:
    """Append the state's arrays, and return its entry for the header."""
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        return {"dict": {key: _take_apart(name, x, arrays) for key, x in state.items()}}
    state = state.serialize() if isinstance(state, ALEState) else state
    is_bytes = isinstance(state, bytes)
    try:
        array = np.frombuffer(state, np.uint8) if is_bytes else np.asarray(state)
    except ValueError:  # It is ragged.
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The state {name!r} holds {reprlib.repr(state)}, which cannot be saved. Use ALE "
            "states, bytes, numbers, arrays of numbers, and dicts of them with text keys."
        )
    arrays.append(array)
    return {"bytes" if is_bytes else "array": len(arrays) - 1}


def _put_together(entry: dict[str, Any], archive: Any) -> Any:
    ((kind, content),) = entry.items()
    if kind == "dict":
        return {key: _put_together(item, archive) for key, item in content.items()}
    array = archive[f"array_{content}"]
    if kind == "bytes":
        return array.tobytes()
    return array if array.ndim else array.item()
