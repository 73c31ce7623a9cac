"""Rollouts as bytes. One that follows another leaves out the frames that the two share."""

import dataclasses
import pickle
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from asyncrl.replay_buffers.episode import Track
from asyncrl.replay_buffers.rollout import Rollout

# So many in a row may depend on the last. Then one is whole, in case the learner is a new one.
_MOST_IN_A_CHAIN = 63


class Packer:
    """An actor's side. `sender` tells it from all other actors."""

    def __init__(self, sender: int) -> None:
        self._sender = sender
        self._counts: dict[Hashable, int] = {}  # Of each env's rollouts in this episode.
        self._packed: list[tuple[int, Rollout]] = []

    def add(self, rollout: Rollout) -> None:
        number, steps = self._counts.pop(rollout.env, 0), rollout.steps
        if not (steps.terminated or rollout.reset):
            self._counts[rollout.env] = number + 1
        if _omits_frames(number):
            steps = dataclasses.replace(steps, tracks=list(map(_without_first, steps.tracks)))
        self._packed.append(
            (number, rollout._replace(steps=steps, env=(self._sender, rollout.env)))
        )

    def take_payload(self) -> bytes | None:
        packed, self._packed = self._packed, []
        return pickle.dumps(packed, pickle.HIGHEST_PROTOCOL) if packed else None


class Unpacker:
    """The learner's side. It drops a rollout that depends on one that it never got."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[int, list[Any]]] = {}

    def read(self, payload: bytes) -> Iterator[Rollout]:
        for number, rollout in pickle.loads(payload):
            steps, (previous, frames) = rollout.steps, self._latest.pop(rollout.env, (-2, []))
            goes_on = number == previous + 1
            if _omits_frames(number):
                if not goes_on:
                    continue
                steps.tracks = list(map(_with_first, steps.tracks, frames))
            if not (steps.terminated or rollout.reset):
                self._latest[rollout.env] = number, list(map(_last_frames, steps.tracks))
            yield rollout._replace(goes_on=goes_on)


def _omits_frames(number: int) -> bool:
    return number % (_MOST_IN_A_CHAIN + 1) != 0


def _first_places(track: Track) -> Any:
    return np.zeros(1, int) if track.axis is None else track.stacks[0]


def _last_frames(track: Track) -> Any:
    return track.frames[[-1] if track.axis is None else track.stacks[-1]]


def _without_first(track: Track) -> Track:
    return track._replace(frames=track.frames[_first_places(track).max() + 1 :])


def _with_first(track: Track, frames: Any) -> Track:
    places = _first_places(track)
    first = np.empty((places.max() + 1, *frames.shape[1:]), frames.dtype)
    first[places] = frames
    return track._replace(frames=np.concatenate([first, track.frames]))
