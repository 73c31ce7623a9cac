"""A number that processes share without a lock."""

import torch

from asyncrl.kernels.atomic import increment


class SharedCounter:
    def __init__(self, value: int = 0) -> None:
        self._tensor = torch.tensor([value - 1]).share_memory_()
        self._array = self._tensor.numpy()
        self.increment()  # Compiles the kernel before any fork.

    def increment(self) -> int:
        """Add one and return the result, which no other caller gets."""
        return increment(self._array)

    def set(self, value: int) -> None:
        self._array[0] = value

    @property
    def value(self) -> int:
        return self._array.item()

    def __getstate__(self) -> torch.Tensor:
        return self._tensor

    def __setstate__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._array = tensor, tensor.numpy()
