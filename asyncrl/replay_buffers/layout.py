"""What the transitions of a buffer look like. Its first one settles that."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.replay_buffers.episode import in_order, stack_axis
from asyncrl.replay_buffers.file import structure_from_json, structure_to_json
from asyncrl.trees import map_leaves

FAR = "far_"  # The prefix of a transition's second, longer look ahead.


class History(NamedTuple):
    """What an agent with memory acts on: the last observations, of which the newest is last."""

    observations: Any  # Each array is [window, ...]. Copies of an episode's first fill it up.
    length: Any  # How many of them are real.


def fits(array: NDArray[Any], dtype: str) -> bool:
    """Whether storing it as `dtype` does no more than round a float."""
    if array.dtype == dtype or np.dtype(dtype).kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        return bool((array.astype(dtype) == array).all())


def _holds_as_much(stored: str, given: str) -> bool:
    return np.dtype(stored).kind == "f" or np.dtype(given).kind != "f"


class Field(NamedTuple):
    """One array of an observation, as `depth` frames of `frame_bytes` each."""

    shape: tuple[int, ...]
    dtype: str
    axis: int | None  # along which frames are stacked; None if a frame is the whole array

    @property
    def depth(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize // self.depth

    def to_frames(self, value: Any) -> NDArray[np.uint8]:
        """[depth, frame_bytes]."""
        array = np.asarray(value)
        if array.shape != self.shape or not fits(array, self.dtype):
            raise ValueError(
                f"Replay holds observations of {self.dtype} {self.shape}, but got {array.dtype} "
                f"{array.shape}. Give each env a buffer of its own, and keep to one dtype."
            )
        array = np.moveaxis(array, self.axis, 0) if self.axis else array
        return np.array(array, self.dtype, order="C").reshape(self.depth, -1).view(np.uint8)

    def from_frames(self, frames: NDArray[np.uint8]) -> NDArray[Any]:
        """A batch, from [B, depth, frame_bytes]."""
        arrays = frames.view(self.dtype)
        if not self.axis:
            return arrays.reshape(len(frames), *self.shape)
        return np.moveaxis(arrays.reshape(len(frames), self.depth, *self.shape[:-1]), 1, -1)


class Layout(NamedTuple):
    structure: Any  # An observation, with an index of `fields` in place of each array.
    fields: list[Field]
    action_shape: tuple[int, ...]
    action_dtype: str
    num_steps: int
    far_steps: int = 0

    @classmethod
    def of(cls, obs: Any, action: Any, num_steps: int, far_steps: int = 0) -> "Layout":
        fields: list[Field] = []

        def add(value: Any) -> int:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf" or not array.size:
                raise ValueError(f"Replay cannot store {value!r}; give it arrays of numbers.")
            axis = 0 if isinstance(obs, History) and array.ndim else stack_axis(array)
            fields.append(Field(array.shape, array.dtype.name, axis))
            return len(fields) - 1

        structure = map_leaves(add, tuple(obs) if isinstance(obs, History) else obs)
        action = np.asarray(action)
        dtype = "float32" if action.dtype.kind == "f" else "int64"
        return cls(structure, fields, action.shape, dtype, num_steps, far_steps)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Layout":
        saved = json.loads(text)
        return cls(
            structure_from_json(saved["structure"]),
            [Field(tuple(shape), dtype, axis) for shape, dtype, axis in saved["fields"]],
            tuple(saved["action_shape"]),
            saved["action_dtype"],
            saved["num_steps"],
            saved.get("far_steps", 0),
        )

    def to_json(self) -> str:
        return json.dumps({**self._asdict(), "structure": structure_to_json(self.structure)})

    def with_dtypes_of(self, stored: "Layout") -> "Layout":
        """A saved replay may hold the dtypes that an env gave, and not those that it declares."""
        if len(stored.fields) != len(self.fields):
            return self
        pairs = zip(self.fields, stored.fields, strict=True)
        fields = [
            x._replace(dtype=y.dtype) if _holds_as_much(y.dtype, x.dtype) else x for x, y in pairs
        ]
        return self._replace(fields=fields)

    def describe(self) -> str:
        arrays = ", ".join(f"{field.dtype} {field.shape}" for field in self.fields)
        far = f", with {self.far_steps}-step returns for demonstrations" * bool(self.far_steps)
        actions = f"{self.action_dtype} {self.action_shape}"
        return f"observations of {arrays} and actions of {actions}{far}"

    @property
    def horizons(self) -> dict[str, int]:
        """For each look ahead, the prefix of its names in `record`, and its steps."""
        return {"": self.num_steps} | ({FAR: self.far_steps} if self.far_steps else {})

    @property
    def state_names(self) -> list[str]:
        return ["state", *(f"{prefix}next_state" for prefix in self.horizons)]

    @property
    def record(self) -> np.dtype[Any]:
        """A transition, with its observations and masks as serials. A mask of 0 is none."""

        def frames(name: str) -> list[Any]:
            return [(f"{name}_{i}", "<i8", (x.depth,)) for i, x in enumerate(self.fields)]

        columns = [*frames("state"), ("action", self.action_dtype, self.action_shape)]
        for prefix, steps in self.horizons.items():
            ahead = [("next_legal", "<i8"), ("rewards", "<f4", (steps,))]
            ahead += [("length", "<i4"), ("terminal", "?")]
            columns += [(prefix + name, *rest) for name, *rest in frames("next_state") + ahead]
        return np.dtype(columns)

    @property
    def step_bytes(self) -> int:
        """The least that a transition takes: each stack moves along by one frame."""
        return self.record.itemsize + 8 + sum(field.frame_bytes + 8 for field in self.fields)

    def split(self, obs: Any) -> list[NDArray[np.uint8]]:
        arrays = [obs] if self.structure == 0 else in_order(self.structure, obs)
        return [field.to_frames(x) for field, x in zip(self.fields, arrays, strict=True)]

    def join(self, frames: list[NDArray[np.uint8]]) -> Any:
        """A batch of observations, field by field."""
        if self.structure == 0:
            return self.fields[0].from_frames(frames[0])
        return map_leaves(lambda i: self.fields[i].from_frames(frames[i]), self.structure)
