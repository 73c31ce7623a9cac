"""Bounded queues of rollouts, in shared memory, from a machine's senders to its learner."""

import os
from typing import Any

import torch

from asyncrl.kernels.atomic import add
from asyncrl.memory.arena import Arena

_DEPTH = 2
_SLOT_BYTES = 1 << 30  # Of a sparse file, in which only what is written takes memory.
_PUT, _TAKEN, _FIRST_LENGTH = range(3)


class RolloutQueue:
    """Each lane has one sender, which counts a payload only once it is whole. So none locks.

    Attributes:
        updates: [1], how many the learner has made in this call.
    """

    _lanes: Any
    _last_lane: int

    def __init__(self, lanes: int) -> None:
        cells = torch.zeros(lanes + 1, _FIRST_LENGTH + _DEPTH).long().share_memory_()
        self.__setstate__((Arena(), cells))
        add(self.updates, 0, 0)  # Compiles the kernel before any fork.

    def has_room(self, lane: int) -> bool:
        return self._lanes.item(lane, _PUT) - self._lanes.item(lane, _TAKEN) < _DEPTH

    def has_payload(self) -> bool:
        return bool((self._lanes[:, _PUT] > self._lanes[:, _TAKEN]).any())

    def put(self, lane: int, payload: bytes) -> None:
        """There must be room."""
        if len(payload) > _SLOT_BYTES:
            raise ValueError(f"A rollout takes {len(payload):,} bytes, over 1 GB; lower t_max.")
        row = self._lanes[lane]
        slot, rest = row.item(_PUT) % _DEPTH, memoryview(payload)
        while rest:
            place = _offset(lane, slot) + len(payload) - len(rest)
            rest = rest[os.pwrite(self._arena.descriptor, rest, place) :]
        row[_FIRST_LENGTH + slot] = len(payload)
        add(row, _PUT, 1)

    def take(self) -> bytes | None:
        """From the lanes in turn."""
        for _ in self._lanes:
            lane = self._last_lane = (self._last_lane + 1) % len(self._lanes)
            row = self._lanes[lane]
            if add(row, _PUT, 0) > row.item(_TAKEN):
                slot = row.item(_TAKEN) % _DEPTH
                size = row.item(_FIRST_LENGTH + slot)
                payload = os.pread(self._arena.descriptor, size, _offset(lane, slot))
                add(row, _TAKEN, 1)
                return payload
        return None

    def __getstate__(self) -> tuple[Arena, torch.Tensor]:
        return self._arena, self._cells

    def __setstate__(self, state: tuple[Arena, Any]) -> None:
        self._arena, self._cells = state
        cells, self._last_lane = self._cells.numpy(), 0
        self.updates, self._lanes = cells[0, :1], cells[1:]


def _offset(lane: int, slot: int) -> int:
    return (lane * _DEPTH + slot) * _SLOT_BYTES
