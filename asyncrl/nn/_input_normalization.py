import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


class InputNormalization(nn.Module):
    """clip((x - mean) * scale, -limit, limit), with constants that are saved in the model.

    As a model's first layer it takes frames as bytes, so they need no `phi`.

    Args:
        mean, scale: Numbers, or arrays that broadcast to one observation.
        limit: The largest magnitude of the output.
    """

    mean: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, mean: ArrayLike = 0, scale: ArrayLike = 1, limit: float = math.inf) -> None:
        super().__init__()
        if not limit > 0:
            raise ValueError(f"limit is {limit!r}; use a positive number.")
        finite_limit = min(limit, torch.finfo(torch.float32).max)  # Checkpoints hold no infinity.
        for name, value in [("mean", mean), ("scale", scale), ("limit", finite_limit)]:
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float32).clone())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.scale).clamp(-self.limit, self.limit)
