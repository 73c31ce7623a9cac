"""Episodes as a NumPy .npz archive, without pickles. docs/formats.md describes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.replay_buffers.episode import Episode, Track
from asyncrl.storage.archive import encode_archive, open_archive
from asyncrl.trees import leaves

FORMAT = 2
_PER_STEP = ("actions", "rewards", "behaviour")


def encode_episodes(
    episodes: Sequence[Episode], kind: str = "episodes", version: int = FORMAT
) -> bytes:
    tracks = list(zip(*(episode.tracks for episode in episodes), strict=True))
    header = {
        "format": version,
        "kind": kind,
        "structure": structure_to_json(episodes[0].structure) if episodes else None,
        "axes": [column[0].axis for column in tracks],
    }
    parts: dict[str, list[NDArray[Any]]] = {
        "lengths": [np.array([len(episode) for episode in episodes], np.int64)],
        "terminated": [np.array([episode.terminated for episode in episodes], bool)],
    }
    for name in _PER_STEP:
        parts[name] = [getattr(episode, name) for episode in episodes] or [np.zeros(0)]
    if widths := [x.legal.shape[1] for x in episodes if x.legal is not None]:
        parts["legal"] = [
            np.ones((len(x) + 1, widths[0]), bool) if x.legal is None else x.legal for x in episodes
        ]
    for i, column in enumerate(tracks):
        parts[f"frames_{i}"] = [track.frames for track in column]
        parts[f"frame_counts_{i}"] = [np.array([len(track.frames) for track in column])]
        parts[f"stacks_{i}"] = [track.stacks for track in column]
    return encode_archive(header, ((name, np.concatenate(x)) for name, x in parts.items()))


def read_episodes(path: Path, kind: str = "episodes", version: int = FORMAT) -> list[Episode]:
    """Raises ValueError unless the file is whole."""
    with open_archive(path, version, kind) as (header, archive):
        return _decode(header, archive)


def _decode(header: dict[str, Any], archive: Any) -> list[Episode]:
    lengths = archive["lengths"]
    if not len(lengths):
        return []
    structure, columns = structure_from_json(header["structure"]), []
    if leaves(structure) != list(range(len(header["axes"]))) or lengths.min() < 1:
        raise ValueError("The header does not describe the arrays.")
    for i, axis in enumerate(header["axes"]):
        frames = _split(archive[f"frames_{i}"], archive[f"frame_counts_{i}"])
        stacks = _split(archive[f"stacks_{i}"], lengths + 1)
        columns.append([Track(*pair, axis) for pair in zip(frames, stacks, strict=True)])
        if not all(map(_is_whole, columns[-1])):
            raise ValueError("An observation lacks a frame.")
    steps: list[Any] = [_split(archive[name], lengths) for name in _PER_STEP]
    steps.append(archive["terminated"].tolist())
    if "legal" in archive:
        steps.append(_split(archive["legal"].astype(bool), lengths + 1))
    rows = zip(zip(*columns, strict=True), *steps, strict=True)
    return [Episode(structure, list(tracks), *fields) for tracks, *fields in rows]


def _is_whole(track: Track) -> bool:
    if track.axis is None:
        return len(track.frames) == len(track.stacks)
    return bool(0 <= track.stacks.min() <= track.stacks.max() < len(track.frames))


def _split(array: NDArray[Any], lengths: NDArray[Any]) -> list[NDArray[Any]]:
    """Copies, so that evicting an episode frees its memory."""
    if len(array) != lengths.sum():
        raise ValueError("The lengths do not add up.")
    return [part.copy() for part in np.split(array, lengths.cumsum()[:-1])]


def structure_to_json(structure: Any) -> Any:
    """A dict becomes a list of pairs, since JSON's own keys must be text."""
    if isinstance(structure, dict):
        return {"dict": [[key, structure_to_json(x)] for key, x in structure.items()]}
    return list(map(structure_to_json, structure)) if isinstance(structure, tuple) else structure


def structure_from_json(fields: Any) -> Any:
    if isinstance(fields, dict):
        return {key: structure_from_json(item) for key, item in fields["dict"]}
    return tuple(map(structure_from_json, fields)) if isinstance(fields, list) else fields
