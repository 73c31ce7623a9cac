"""Transitions as a NumPy .npz archive, without pickles. docs/formats.md describes it."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels import ring as kernels
from asyncrl.kernels.ring import COUNT
from asyncrl.kernels.sum_tree import SUM, set_priorities
from asyncrl.replay_buffers.layout import Layout
from asyncrl.replay_buffers.store import (
    BATCHES,
    HELD,
    MAX_PRIORITY,
    MISSING,
    OLDEST,
    PRIORITIZED,
    Store,
)
from asyncrl.storage.archive import encode_archive, open_archive

FORMAT = 2
_KIND = "transitions"
_PART_BYTES = 32 << 20
_Arrays = dict[str, NDArray[Any]]


def part_length(store: Store) -> int:
    """How many transitions are read or written at a time."""
    return max(_PART_BYTES // store.layout.step_bytes, 1)


def encode_transitions(store: Store | None, serials: range, with_state: bool) -> bytes:
    """These transitions and, if asked for, the priorities and the held states."""
    header: dict[str, Any] = {"format": FORMAT, "kind": _KIND, "layout": None, "parts": 0}
    if store is None:
        return encode_archive(header, ())
    starts = serials[:: part_length(store)]
    layout = json.loads(store.layout.to_json())
    header |= {"layout": layout, "parts": len(starts), "last": serials.stop - 1}

    def parts() -> Iterator[tuple[object, _Arrays]]:
        for number, start in enumerate(starts):
            yield number, _export(store, np.arange(start, min(start + starts.step, serials.stop)))
        if with_state:
            yield "state", _export_state(store)

    arrays = ((f"{folder}/{name}", x) for folder, part in parts() for name, x in part.items())
    return encode_archive(header, arrays)


@contextlib.contextmanager
def reading(source: Path | bytes) -> Iterator["Reader"]:
    """Raises ValueError unless what is read is whole."""
    with open_archive(source, FORMAT, _KIND) as (header, archive):
        yield Reader(header, archive)


class Reader:
    """Attributes: `layout` is None for an empty buffer, and `last` is the newest serial."""

    def __init__(self, header: dict[str, Any], archive: Any) -> None:
        self._archive, self._parts, self.last = archive, header["parts"], header.get("last", 0)
        self.layout = header["layout"] and Layout.from_json(json.dumps(header["layout"]))

    def read_into(self, store: Store, last: int) -> None:
        """Add what will still fit once the store has every serial up to `last`."""
        for number in range(self._parts):
            _import(store, self._folder(str(number)), last - store.capacity)
        if "state/priorities" in self._archive:
            _import_state(store, self._folder("state"))

    def _folder(self, prefix: str) -> Callable[[str], NDArray[Any]]:
        return lambda name: self._archive[f"{prefix}/{name}"]


def _export(store: Store, serials: NDArray[np.int64]) -> _Arrays:
    """The whole ones, with their frames, which they then name by row."""
    records, is_whole = store.records(serials)
    arrays: _Arrays = {}
    states = store.layout.state_names
    for i, ring in enumerate(store.frames):
        both = np.stack([records[f"{name}_{i}"] for name in states])
        wanted, rows = np.unique(both, return_inverse=True)
        rows = rows.reshape(both.shape)  # NumPy 1 gives them flat.
        is_there = np.ones(len(wanted), bool)
        arrays[f"frames_{i}"] = ring.get(wanted[:, None], is_there)[:, 0]
        is_whole &= is_there[rows].all(axis=(0, 2))
        for name, part in zip(states, rows, strict=True):
            records[f"{name}_{i}"] = part
    masks = {}
    for name in (f"{prefix}next_legal" for prefix in store.layout.horizons):
        masks[name], records[name] = store.legal(records[name], is_whole), records[name] > 0
    arrays |= {name: legal[is_whole] for name, legal in masks.items() if legal is not None}
    return {**arrays, "serials": serials[is_whole], "records": records[is_whole]}


def _import(store: Store, read: Callable[[str], NDArray[Any]], floor: int) -> None:
    ring, serials = store.transitions, read("serials")
    is_kept = serials > max(floor, ring.count)
    if not is_kept.any():
        return
    serials, records = serials[is_kept], _upgrade(read("records")[is_kept], store.record)
    frames = [read(f"frames_{i}") for i in range(len(store.frames))]
    widths = [(np.uint8, (field.frame_bytes,)) for field in store.layout.fields]
    if [(x.dtype, x.shape[1:]) for x in frames] != widths:
        raise ValueError("The header does not describe the arrays.")
    for i, frame_ring in enumerate(store.frames):
        names = [f"{name}_{i}" for name in store.layout.state_names]
        new = np.zeros(len(frames[i]), np.int64)
        for row in np.unique([records[name] for name in names]):
            new[row] = kernels.put(*frame_ring.arrays, frames[i][row])
        for name in names:
            records[name] = new[records[name]]
    for name in (f"{prefix}next_legal" for prefix in store.layout.horizons):
        if len(masked := np.flatnonzero(records[name])):
            records[name][masked] = [store.put_mask(x) for x in read(name)[is_kept][masked]]
    slots = serials % store.capacity
    ring.rows[slots], ring.stamps[slots] = records.view(np.uint8).reshape(len(slots), -1), serials
    if not ring.count:
        store.totals[OLDEST] = store.totals[PRIORITIZED] = serials[0] - 1
    store.totals[MISSING] += serials[-1] - ring.count - len(serials)
    ring.cursor[COUNT] = serials[-1]


def _upgrade(saved: NDArray[Any], record: np.dtype[Any]) -> NDArray[Any]:
    """Format 1 has the columns in another order, and no `next_legal`."""
    records = np.zeros(len(saved), record)
    for name in record.names or ():
        if name != "next_legal" or name in (saved.dtype.names or ()):
            if saved.dtype[name] != record[name]:
                raise ValueError("The header does not describe the arrays.")
            records[name] = saved[name]
    return records


def _export_state(store: Store) -> _Arrays:
    first, _ = store.span()
    slots = np.arange(first, int(store.totals[PRIORITIZED]) + 1) % store.capacity
    return {
        "first": np.array(first),
        "priorities": store.tree[len(store.tree) // 2 + slots, SUM].astype(np.float32),
        "max_priority": np.array(store.totals[MAX_PRIORITY]),
        "batches": np.array(int(store.totals[BATCHES])),
        **{f"held_{i}": x[: int(store.totals[HELD])] for i, x in enumerate(store.held)},
    }


def _import_state(store: Store, read: Callable[[str], NDArray[Any]]) -> None:
    for i, held in enumerate(store.held):
        states = read(f"held_{i}")
        held[: len(states)] = states
    store.totals[[HELD, BATCHES, MAX_PRIORITY]] = len(states), read("batches"), read("max_priority")
    saved, (first, stop) = read("priorities"), store.span()
    if len(saved):
        serials = np.arange(first, stop)
        places = serials - int(read("first"))
        is_known = (places >= 0) & (places < len(saved))
        priorities = np.full(len(serials), store.totals[MAX_PRIORITY])
        priorities[is_known] = saved[places[is_known]]
        set_priorities(store.tree, serials % store.capacity, priorities)
        store.totals[PRIORITIZED] = stop - 1
