"""The input layer: find what changed in an observation, normalise it, put channels last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import Floats, kernel
from asyncrl.kernels.layer import Layer
from asyncrl.kernels.simd import LANES, load, lowest_bit, unequal_lanes


@kernel
def read_observation(
    layer: Layer,
    observation: NDArray[Any],
    seen: NDArray[Any],
    is_first: bool,
    mean: Floats,
    scale: Floats,
    limit: float,
) -> None:
    """Set `layer.current` to clip((observation - mean) * scale, -limit, limit).

    Args:
        observation: [channels, P], uint8 or float32.
        seen: [channels, P], the observation before, unless this `is_first`. Updated.
        mean, scale: [channels, P], with strides of 0 where they repeat.
    """
    current, changed = layer.current, layer.changed
    channels, positions = seen.shape
    changed[:] = 0
    for c in range(channels):
        for start in range(0, positions, LANES):
            if is_first or start + LANES > positions:
                pending = (1 << min(positions - start, LANES)) - 1
            else:
                pending = unequal_lanes(load(observation, c, start), load(seen, c, start))
            while pending:
                p = np.uint64(start + lowest_bit(pending))
                pending &= pending - 1
                seen[c, p] = observation[c, p]
                value = (np.float32(seen[c, p]) - mean[c, p]) * scale[c, p]
                current[p, c] = limit if value > limit else -limit if value < -limit else value
                changed[p] = 1
