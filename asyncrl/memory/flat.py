"""Many tensors as views of one flat shared buffer."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Moves(enum.Enum):
    """Where tensors go if they are not yet laid out as wanted."""

    TO_SHARED = enum.auto()
    TO_PRIVATE = enum.auto()  # For snapshots, which would fill a small /dev/shm.
    NEVER = enum.auto()  # In a worker, which would part from the others.


class CannotMoveError(Exception):
    pass


class Slot(NamedTuple):
    """Where a tensor's elements lie in a flat buffer."""

    offset: int
    strides: tuple[int, ...]


def pack(tensors: Sequence[Tensor], moves: Moves = Moves.TO_SHARED) -> Tensor:
    """Move tensors of one dtype, end to end, into one buffer, and return it."""
    return place(tensors, *end_to_end(tensors), moves)


def end_to_end(tensors: Sequence[Tensor]) -> tuple[list[Slot], int]:
    """A contiguous slot for each tensor, and their total size."""
    slots, size = [], 0
    for tensor in tensors:
        slots.append(Slot(size, torch.empty(tensor.shape, device="meta").stride()))
        size += tensor.numel()
    return slots, size


def place(tensors: Sequence[Tensor], slots: Sequence[Slot], size: int, moves: Moves) -> Tensor:
    """Make each tensor a view of its slot in one buffer, and return the buffer.

    Values and object identities are kept, and gaps hold zeros. Tensors that are
    already in place stay there, so a worker finds the buffer that its parent made.
    """
    flat = tensors[0].new_empty(0).set_(tensors[0].untyped_storage())
    pairs = list(zip(tensors, slots, strict=True))
    in_place = len(flat) == size and all(_lies_at(flat, *pair) for pair in pairs)
    if in_place and (flat.is_shared() or moves is Moves.TO_PRIVATE):
        return flat
    if moves is Moves.NEVER:
        raise CannotMoveError
    flat = tensors[0].new_zeros(size)
    if moves is Moves.TO_SHARED:
        flat.share_memory_()
    for tensor, slot in pairs:
        view = flat.as_strided(tensor.shape, slot.strides, slot.offset)
        tensor.data = view.copy_(tensor.detach())
    return flat


def _lies_at(flat: Tensor, tensor: Tensor, slot: Slot) -> bool:
    address = flat.data_ptr() + slot.offset * flat.element_size()
    return tensor.data_ptr() == address and tensor.stride() == slot.strides
