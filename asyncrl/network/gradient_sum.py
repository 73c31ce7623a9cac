"""In synchronous training, the gradients that workers collect for the next update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from asyncrl.memory.flat import Slot, end_to_end


class GradientSum:
    """Flat buffers, laid out like the weights, so that both backends can add to them.

    Attributes:
        own: This worker's gradients of the round.
        total: Shared. The mean over the workers, once all have handed theirs in.
        deferred: This worker's other writes to shared state, which wait for its turn.
    """

    def __init__(self, model: nn.Module, total: Tensor, workers: int) -> None:
        self.total, self.own, self._workers = total, torch.zeros_like(total), workers
        slots = zip(model.parameters(), _layout(model)[0], strict=True)
        self._slots: dict[Tensor, Slot] = dict(slots)
        self.deferred: list[Callable[[], object]] = []

    @staticmethod
    def make_total(model: nn.Module) -> Tensor:
        return next(model.parameters()).new_zeros(_layout(model)[1]).share_memory_()

    def part(self, flat: Tensor, parameter: Tensor) -> Tensor:
        slot = self._slots[parameter]
        return flat.as_strided(parameter.shape, slot.strides, slot.offset)

    def hand_in(self) -> None:
        """Call this in one worker at a time, always in the same order."""
        self.total.add_(self.own, alpha=1 / self._workers)
        self.own.zero_()
        for write in self.deferred:
            write()
        self.deferred.clear()


def _layout(model: nn.Module) -> tuple[list[Slot], int]:
    parameters = list(model.parameters())
    storage = parameters[0].untyped_storage()
    if any(p.untyped_storage().data_ptr() != storage.data_ptr() for p in parameters):
        return end_to_end(parameters)
    slots = [Slot(int(p.storage_offset()), p.stride()) for p in parameters]
    return slots, storage.nbytes() // parameters[0].element_size()
