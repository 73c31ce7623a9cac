"""From any observation to a network's input: images with channels first, and one vector."""

import functools
import operator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from asyncrl.errors import MisfitError
from asyncrl.observations import NUMERIC, fields
from asyncrl.replay_buffers.episode import stack_axis

_SMALLEST_SIDE, _SMALLEST_GREY_SIDE = 3, 16


class Field(NamedTuple):
    """One array of an observation."""

    path: tuple[Any, ...]
    space: Any

    def pick(self, obs: Any) -> Any:
        return functools.reduce(operator.getitem, self.path, obs)


class Features:
    """A `phi`. It gives the images and then the vector: as a tuple, unless there is only one.

    Fields that are no arrays of numbers, such as text, are left out.

    Attributes:
        images: The fields that are images.
        vector_size: The length of all other fields together, with discrete ones one-hot.
    """

    reads_only_numbers = True

    def __init__(self, space: gym.Space[Any]) -> None:
        numeric = [Field(path, x) for path, x in fields(space) if isinstance(x, NUMERIC)]
        if not numeric and any(fields(space)):
            raise MisfitError(
                f"No default network reads the observation space {space}. Convert it with "
                "gymnasium.wrappers.TransformObservation, or give an agent your own model and phi."
            )
        self.images = [field for field in numeric if _is_image(field.space)]
        self._others = [field for field in numeric if not _is_image(field.space)]
        self.vector_size = sum(spaces.flatdim(field.space) for field in self._others)
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        if not self.images and not self.vector_size:
            raise MisfitError(f"The observation space {space} is empty; give the env an input.")

    def __call__(self, obs: Any) -> Any:
        if self._is_vector:
            return np.asarray(obs, np.float32)
        parts = [channels_first(field.pick(obs)) for field in self.images]
        if self._others:
            flat: Any = [spaces.flatten(field.space, field.pick(obs)) for field in self._others]
            parts.append(np.concatenate(flat, dtype=np.float32))
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _of_batch(self, observations: Any) -> Any:
        """The same for a batch, field by field, which is far quicker than one at a time."""
        if self._is_vector:
            return np.asarray(observations, np.float32)
        parts = [np.array([channels_first(x) for x in f.pick(observations)]) for f in self.images]
        if self._others:
            flat = [_flatten_batch(x.space, x.pick(observations)) for x in self._others]
            parts.append(np.concatenate(flat, axis=1, dtype=np.float32))
        return parts[0] if len(parts) == 1 else tuple(parts)


def _flatten_batch(space: Any, batch: Any) -> Any:
    rows = batch.reshape(len(batch), -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.astype(space.dtype, copy=False)
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    places = rows.astype(np.int64) - np.ravel(space.start) + (counts.cumsum() - counts)
    one_hot = np.zeros((len(rows), counts.sum()), np.float32)
    np.put_along_axis(one_hot, places, 1, axis=1)
    return one_hot


def channels_first(image: Any) -> Any:
    """The channels are the shorter of the first and last axes. Bytes stay bytes."""
    image = np.asarray(image)
    image = image if image.dtype == np.uint8 else image.astype(np.float32)
    if image.ndim == 4:  # A stack of images.
        return np.concatenate([channels_first(frame) for frame in image])
    return image[None] if image.ndim == 2 else np.moveaxis(image, stack_axis(image) or 0, 0)


def has_images(space: gym.Space[Any]) -> bool:
    return any(_is_image(field) for _, field in fields(space))


def _is_image(space: gym.Space[Any]) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    if len(space.shape) == 2:
        return space.dtype == np.uint8 and min(space.shape) >= _SMALLEST_GREY_SIDE
    return len(space.shape) in (3, 4) and min(channels_first(space.low).shape[1:]) >= _SMALLEST_SIDE
