import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

_VARIANCE_FLOOR = 1e-8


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


class RunningNormalization(InputNormalization):
    """Standardise each input by the mean and variance of all training observations so far.

    It must be a model's first layer. Workers share it, and call `update` after each rollout.

    Args:
        shape: Of one observation, after `phi`.
        limit: The largest magnitude of the output.
    """

    variance: Tensor
    count: Tensor  # If it is negative, the statistics stay as they are.

    def __init__(self, shape: int | Sequence[int], limit: float = 10.0) -> None:
        super().__init__(np.zeros(shape), np.ones(shape), limit)
        self.register_buffer("variance", torch.zeros_like(self.mean))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def hide_until_measured(self) -> None:
        """Give zeros until the first update, so that nothing is learned from raw inputs."""
        if not self.count:
            self.scale.numpy()[...] = 0

    def update(self, batch: ArrayLike) -> None:
        """Merge in observations [B, *shape] (Chan et al. 1979), unless any is not finite."""
        new = np.asarray(batch, np.float64)
        mean, variance, count = self.mean.numpy(), self.variance.numpy(), self.count.numpy()
        if count < 0:
            return
        share = len(new) / (count + len(new))
        with np.errstate(all="ignore"):
            shift = new.mean(0) - mean
            merged = (1 - share) * (variance + share * shift**2) + share * new.var(0)
            if not np.isfinite(merged.astype(np.float32)).all():
                return
        mean += share * shift
        variance[...] = merged
        count += len(new)
        self.scale.numpy()[...] = 1 / np.sqrt(merged + _VARIANCE_FLOOR)
