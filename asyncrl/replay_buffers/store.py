"""A buffer's shared memory: a ring of transitions, and a ring of frames for each field."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.errors import MisfitError
from asyncrl.kernels import ring as kernels
from asyncrl.kernels.jit import Bytes, Ints
from asyncrl.kernels.ring import COUNT, PERIOD
from asyncrl.masks import Legal
from asyncrl.memory.arena import Arena
from asyncrl.memory.limit import memory_limit
from asyncrl.replay_buffers.layout import Layout

HELD_STATES = 128
_HEADER_BYTES = 1 << 20
_CACHE_LINE = 64
_SPARE_FRAMES = 256
_SMALL_RING_BYTES = 64 << 20
_MOST_BY_DEFAULT = 2**24
_N_ACTIONS = 3  # The header's cell for the width of the masks.

# The cells of `Store.totals`.
MISSING, OLDEST, HELD, BATCHES, PRIORITIZED, MAX_PRIORITY = range(6)


class Ring:
    def __init__(self, rows: Bytes, stamps: Ints, cursor: Ints) -> None:
        self.rows, self.stamps, self.cursor = self.arrays = rows, stamps, cursor

    @property
    def count(self) -> int:
        return self.cursor.item(COUNT)

    def get(self, serials: Ints, is_whole: NDArray[np.bool_]) -> Bytes:
        """[B, D, bytes] for serials [B, D]. Clears is_whole [B] where an entry is gone."""
        out = np.zeros((*serials.shape, self.rows.shape[1]), np.uint8)
        kernels.get(*self.arrays, np.array(serials), out, is_whole)
        return out


class Store:
    """The views of one process.

    Attributes:
        totals: How many serials a load left out, the one before the oldest that it brought,
            the held states, the prioritized batches, the last serial that has a priority, and
            the highest priority so far.
        held: For each field, the frames of the states that the agent tracks Q on.
        tree: The sum tree. Only the process that samples writes to it.
    """

    def __init__(self, arena: Arena, layout: Layout, capacity: int, memory: int) -> None:
        self.layout, self.capacity, self.record = layout, capacity, layout.record
        plan: list[tuple[Any, tuple[int, ...]]] = [
            (np.float64, (6,)),
            (np.float64, (2 << (capacity - 1).bit_length(), 2)),
            *_ring_plan(capacity, self.record.itemsize),
        ]
        for field in layout.fields:
            # Room for transitions that share no frame. `_close_frame_rings` cuts it down.
            most = min(2 * field.depth * capacity, max(memory // field.frame_bytes, capacity))
            plan += _ring_plan(most + _SPARE_FRAMES, field.frame_bytes)
            plan.append((np.uint8, (HELD_STATES, field.depth, field.frame_bytes)))
        (self.totals, self.tree, *arrays), self._end = _carve(arena, plan, _HEADER_BYTES)
        self._arena, self._header = arena, arena.map(_CACHE_LINE).view(np.int64)
        self._masks: dict[int, Ring] = {}
        self.transitions = Ring(*arrays[:3])
        self.frames = [Ring(*arrays[i : i + 3]) for i in range(3, len(arrays), 4)]
        self.held = arrays[6::4]
        self._is_closed = False

    @classmethod
    def create(cls, arena: Arena, layout: Layout, capacity: int | None) -> "Store":
        memory = int(min(memory_limit(), 2**40))
        capacity = capacity or max(min(_MOST_BY_DEFAULT, memory // 2 // layout.step_bytes), 1)
        store, text = cls(arena, layout, capacity, memory), layout.to_json().encode()
        for ring in [store.transitions, *store.frames]:
            ring.cursor[PERIOD] = len(ring.rows)
        store.totals[MAX_PRIORITY] = 1
        header = arena.map(_HEADER_BYTES)
        header[_CACHE_LINE:][: len(text)] = np.frombuffer(text, np.uint8)
        header.view(np.int64)[:3] = capacity, memory, len(text)
        return store

    @classmethod
    def find(cls, arena: Arena) -> "Store | None":
        """The store that some process has created in the arena, if one has."""
        header = arena.map(_HEADER_BYTES)
        capacity, memory, length = header.view(np.int64)[:3].tolist()
        text = header[_CACHE_LINE:][:length].tobytes()
        return cls(arena, Layout.from_json(text), capacity, memory) if length else None

    def __len__(self) -> int:
        return min(self.transitions.count - int(self.totals.item(MISSING)), self.capacity)

    def span(self) -> tuple[int, int]:
        """The first serial that may be here, and the one after the last."""
        count = self.transitions.count
        return max(count - self.capacity, int(self.totals.item(OLDEST))) + 1, count + 1

    def put_observation(self, obs: Any, before: list[Ints] | None, shift: int) -> list[Ints] | None:
        """Each field's serials. With no shift, None means that it is the observation `before`."""
        found, is_new = [], False
        for i, (ring, stack) in enumerate(zip(self.frames, self.layout.split(obs), strict=True)):
            found.append(serials := np.zeros(len(stack), np.int64))
            known = before[i] if before else np.zeros_like(serials)
            is_new |= kernels.put_stack(*ring.arrays, stack, known, shift, serials)
            is_new |= not shift and known.tobytes() != serials.tobytes()
        return found if is_new or shift else None

    def put_field(self, index: int, value: Any) -> Ints:
        """The serials of one field of an observation. In a `History`, every step gets `value`."""
        field = self.layout.fields[index]
        stack = field.to_frames(np.broadcast_to(value, field.shape))
        serials = np.zeros(len(stack), np.int64)
        kernels.put_stack(*self.frames[index].arrays, stack, np.zeros_like(serials), 0, serials)
        return serials

    @property
    def n_actions(self) -> int:
        """The width of the masks, or 0 if there is no room for any yet."""
        return self._header.item(_N_ACTIONS)

    @property
    def masks(self) -> Ring:
        """Rows of packed bits. They lie after all else, since their width is settled later."""
        if (n_actions := self.n_actions) not in self._masks:
            plan = _ring_plan(2 * self.capacity + _SPARE_FRAMES, -(-n_actions // 8))
            cursor, rows, stamps = _carve(self._arena, [plan[2], *plan[:2]], self._end)[0]
            cursor[PERIOD] = len(rows)
            self._masks[n_actions] = Ring(rows, stamps, cursor)
        return self._masks[n_actions]

    def reserve_masks(self, n_actions: int) -> Ring:
        """One process must go first."""
        if self.n_actions != n_actions:
            if self.n_actions and self.masks.count:
                raise MisfitError(
                    f"The buffer holds masks of {self.n_actions} actions, not {n_actions}. "
                    "Use a new buffer, or a new outdir."
                )
            self._header[_N_ACTIONS] = n_actions
        return self.masks

    def put_mask(self, legal: Any) -> int:
        legal = np.asarray(legal, bool)
        return kernels.put(*self.reserve_masks(legal.size).arrays, np.packbits(legal))

    def legal(self, serials: Ints, is_whole: NDArray[np.bool_]) -> Legal:
        """[B, actions], or None if none of the serials names a mask."""
        if not np.count_nonzero(serials):  # Several times as fast as `any`.
            return None
        is_there = np.ones(len(serials), bool)
        rows = self.masks.get(serials[:, None], is_there)[:, 0]
        is_whole &= is_there | (serials == 0)
        rows[serials == 0] = 255
        return np.unpackbits(rows, axis=1, count=self.n_actions).view(bool)

    def put(self, *values: Any) -> int:
        """Add a transition, given the values of `record`. Returns its serial."""
        row = np.array([values], self.record).view(np.uint8)
        serial = kernels.put(*self.transitions.arrays, row)
        if not self._is_closed and len(self) == self.capacity:
            self._close_frame_rings()
        return serial

    def records(self, serials: Ints) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The transitions, and which of them are whole."""
        is_whole = np.ones(len(serials), bool)
        rows = self.transitions.get(serials[:, None], is_whole)
        return rows.reshape(-1).view(self.record), is_whole

    def stacks(self, records: NDArray[Any], name: str, is_whole: NDArray[np.bool_]) -> list[Bytes]:
        """Each field's frames, for one of the layout's `state_names`."""
        return [ring.get(records[f"{name}_{i}"], is_whole) for i, ring in enumerate(self.frames)]

    def clear(self) -> None:
        """For a store that nobody else uses yet."""
        for ring in [self.transitions, *self.frames]:
            ring.stamps[: ring.count + 1], ring.cursor[COUNT] = 0, 0

    def _close_frame_rings(self) -> None:
        """A full buffer shows how many frames it needs, so its large rings stop growing."""
        self._is_closed = True
        for ring in self.frames:
            if ring.rows.nbytes > _SMALL_RING_BYTES and ring.cursor[PERIOD] == len(ring.rows):
                needed = ring.count + ring.count // 200 + _SPARE_FRAMES
                ring.cursor[PERIOD] = min(needed, len(ring.rows))


def _ring_plan(slots: int, row_bytes: int) -> list[tuple[Any, tuple[int, ...]]]:
    return [(np.uint8, (slots, row_bytes)), (np.int64, (slots,)), (np.int64, (2,))]


def _carve(
    arena: Arena, plan: list[tuple[Any, tuple[int, ...]]], first: int
) -> tuple[list[NDArray[Any]], int]:
    """Arrays of these dtypes and shapes, each from a cache line's start, and where more may go."""
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in plan]
    starts = np.cumsum([0, *(size + -size % _CACHE_LINE for size in sizes)]).tolist()
    end = first + starts[-1]
    try:
        memory = arena.map(end, first)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"Cannot reserve {end / 1e9:,.1f} GB of addresses for replay: {error}. "
            "Lower the buffer's capacity, or raise the limits of ulimit -v and -f."
        ) from error
    arrays = [
        memory[start : start + size].view(dtype).reshape(shape)
        for start, size, (dtype, shape) in zip(starts, sizes, plan, strict=False)
    ]
    return arrays, end + -end % _HEADER_BYTES
