import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

_VARIANCE_FLOOR = 1e-8
_FRAMES_PER_CHANGE = 64  # After each change, every worker must prepare its kernels' table again.
_RECENCY = 4  # Frame i weighs i (i + 1) (i + 2), so the later half of a run counts 94%.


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
    stride = 1  # `update` reads one observation in so many.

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


class FrameNormalization(RunningNormalization):
    """(pixel - mean) / sqrt(variance + floor^2), by each pixel's statistics in recent training.

    The background becomes 0, whatever changes often stays near 1, and a rare thing, such as a ball,
    stands out. It reads stacks of frames [frames, *shape], and must be a model's first layer.

    The statistics look back over about a quarter of the run so far. With a fixed memory they would
    still wander at the end, when the rate is too low for the weights to follow them.

    Args:
        shape: Of one frame.
        floor: In grey levels. It bounds the scale of a pixel that has hardly ever changed.
    """

    latest_mean: Tensor
    stride = 32  # Frames that follow each other are too alike to be worth their time.

    def __init__(self, shape: Sequence[int], floor: float = 12.0) -> None:
        super().__init__(shape, math.inf)
        if not 0 < floor < math.inf:
            raise ValueError(f"floor is {floor!r}; use a positive number.")
        self.floor = floor
        self.register_buffer("latest_mean", torch.zeros_like(self.mean))

    def update(self, batch: Any) -> None:
        """Merge in a sample of the newest frames of observations [B, frames, *shape]."""
        mean, variance, count = self.latest_mean.numpy(), self.variance.numpy(), self.count.numpy()
        if count < 0:
            return
        for stack in batch[:: self.stride]:
            shift = stack[-1] - mean
            if not np.isfinite(shift).all():
                continue
            count += 1
            frames = int(count)
            share = _RECENCY / (frames + _RECENCY - 1)
            mean += share * shift
            variance[...] = (1 - share) * (variance + share * shift**2)
            if frames < _FRAMES_PER_CHANGE or frames % _FRAMES_PER_CHANGE == 0:
                self.mean.numpy()[...] = mean
                self.scale.numpy()[...] = 1 / np.sqrt(variance + self.floor**2)


NORMALIZATIONS = InputNormalization, RunningNormalization, FrameNormalization
