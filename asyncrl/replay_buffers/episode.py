"""One episode's steps, with each frame of a stack kept once."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.masks import Legal, stacked
from asyncrl.trees import leaves, map_leaves


class Window(NamedTuple):
    """T steps in a row, from one episode."""

    observations: list[Any]  # [T + 1]
    actions: NDArray[Any]
    rewards: list[float]
    behaviour: NDArray[np.float32] | None  # [T, ...], the acting policy's parameters
    terminated: bool
    legal: Legal = None  # [T + 1, actions]

    @property
    def valued_observations(self) -> list[Any]:
        """All but a terminal one, whose value is 0."""
        return self.observations[:-1] if self.terminated else self.observations


class Track(NamedTuple):
    """One array of an observation, over an episode's T + 1 observations."""

    frames: NDArray[Any]
    stacks: NDArray[np.int32]  # [T + 1, depth], indices of frames
    axis: int | None  # along which frames are stacked; None if a frame is the whole array

    def at(self, t: int) -> Any:
        if self.axis is None:
            return self.frames[t]
        stack = self.frames.take(self.stacks[t], axis=0)
        return stack if self.axis == 0 else np.moveaxis(stack, 0, self.axis)


def stack_axis(array: NDArray[Any]) -> int | None:
    """An image's channel axis, which is where wrappers stack frames."""
    if array.ndim < 3:
        return None
    return array.ndim - 1 if array.ndim == 3 and array.shape[-1] < array.shape[0] else 0


@dataclasses.dataclass(slots=True)
class Episode:
    structure: Any  # An observation, with an index of `tracks` in place of each array.
    tracks: list[Track]
    actions: NDArray[Any]
    rewards: NDArray[np.float64]
    behaviour: NDArray[np.float32]
    terminated: bool
    legal: Legal = None  # [T + 1, actions]

    def __len__(self) -> int:
        return len(self.rewards)

    def window(self, start: int, stop: int) -> Window:
        return Window(
            [self.observation(t) for t in range(start, stop + 1)],
            self.actions[start:stop],
            self.rewards[start:stop].tolist(),
            self.behaviour[start:stop],
            self.terminated and stop == len(self),
            None if self.legal is None else self.legal[start : stop + 1],
        )

    def observation(self, t: int) -> Any:
        if self.structure == 0:
            return self.tracks[0].at(t)
        return map_leaves(lambda index: self.tracks[index].at(t), self.structure)


class EpisodeWriter:
    """Collects an episode, copying whatever it keeps."""

    def __init__(self, first_obs: Any) -> None:
        self._tracks: list[_TrackWriter] = []
        self._structure = map_leaves(self._add_track, first_obs)
        self._steps: list[tuple[Any, float, Any]] = []
        self._masks: list[Legal] = [None]

    def __len__(self) -> int:
        return len(self._steps)

    def add(
        self, action: Any, reward: float, behaviour: Any, next_obs: Any, legal: Any = None
    ) -> None:
        """`legal` has the masks before and after the step."""
        self._masks[-1:] = (self._masks[-1], None) if legal is None else np.array(legal, bool)
        self.add_observation(next_obs)
        self._steps.append((np.array(action), reward, np.array(behaviour, np.float32)))

    def add_observation(self, obs: Any) -> None:
        """For a caller that keeps the rest of each step itself, until `finish_with`."""
        if self._structure == 0:
            self._tracks[0].add(obs)
        else:
            for track, array in zip(self._tracks, in_order(self._structure, obs), strict=True):
                track.add(array)

    def finish(self, terminated: bool) -> Episode:
        actions, rewards, behaviour = zip(*self._steps, strict=True)
        return self.finish_with(actions, rewards, behaviour, terminated, self._masks)

    def finish_with(
        self, actions: Any, rewards: Any, behaviour: Any, terminated: bool, masks: list[Legal]
    ) -> Episode:
        tracks = [track.finish() for track in self._tracks]
        steps = np.array(actions), np.array(rewards, np.float64), np.array(behaviour, np.float32)
        return Episode(self._structure, tracks, *steps, terminated, stacked(masks))

    def _add_track(self, array: Any) -> int:
        self._tracks.append(_TrackWriter(array))
        return len(self._tracks) - 1


def in_order(structure: Any, obs: Any) -> list[Any]:
    """The arrays of `obs` in the order of `structure`, whatever the order of its own keys."""
    if isinstance(structure, int):
        return leaves(obs)
    keys = structure if isinstance(structure, dict) else range(len(structure))
    return [array for key in keys for array in in_order(structure[key], obs[key])]


class _TrackWriter:
    def __init__(self, first: Any) -> None:
        self._axis = stack_axis(np.asarray(first))
        self._frames: list[NDArray[Any]] = []
        self._stacks: list[list[int]] = []
        self.add(first)

    def add(self, array: Any) -> None:
        if self._axis is None:
            self._frames.append(np.array(array))
            return
        frames, before, stack = self._frames, self._stacks[-1] if self._stacks else [], []
        for i, frame in enumerate(np.moveaxis(np.asarray(array), self._axis, 0)):
            # A stack moves along by one frame a step, and starts as copies of one frame.
            known = before[i + 1] if i + 1 < len(before) else len(frames) - 1
            if known < 0 or frame.tobytes() != frames[known].tobytes():
                known = len(frames)
                frames.append(frame.copy())
            stack.append(known)
        self._stacks.append(stack)

    def finish(self) -> Track:
        stacks = self._stacks or np.zeros((len(self._frames), 0))
        return Track(np.array(self._frames), np.array(stacks, np.int32), self._axis)
