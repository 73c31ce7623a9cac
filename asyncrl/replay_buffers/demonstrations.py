"""Recorded episodes, for an agent to learn from. docs/formats.md describes their file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from asyncrl.checks import import_extra
from asyncrl.errors import MisfitError
from asyncrl.masks import KEY, stacked
from asyncrl.observations import numeric_part
from asyncrl.replay_buffers.demonstration_fit import find_misfit
from asyncrl.replay_buffers.episode import Episode, EpisodeWriter, in_order
from asyncrl.replay_buffers.file import encode_episodes, read_episodes
from asyncrl.storage.folders import PathLike, check_writable, replace_file
from asyncrl.trees import map_leaves

FORMAT = 1
_KIND = "demonstrations"


class Demonstrations:
    """Episodes as the env gave them, for `DQN(demonstrations=...)`.

    `experiments.record_demonstrations` fills one from any policy. Observations keep their dtype,
    and a frame that several stacks share is stored once. `len` counts the steps.
    """

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.source = "the demonstrations"

    def __len__(self) -> int:
        return sum(map(len, self.episodes))

    def __copy__(self) -> Self:
        """Episodes that either one gains later are its own."""
        other = type(self)()
        other.episodes, other.source = list(self.episodes), self.source
        return other

    @property
    def n_episodes(self) -> int:
        return len(self.episodes)

    @property
    def returns(self) -> list[float]:
        """Each episode's sum of rewards."""
        return [float(episode.rewards.sum()) for episode in self.episodes]

    def add_episode(
        self,
        observations: Sequence[Any],
        actions: Sequence[Any],
        rewards: Sequence[float],
        terminated: bool,
        action_masks: Sequence[Any] | None = None,
    ) -> None:
        """Add T steps.

        Args:
            observations, action_masks: T + 1 each, from the one that `reset` gave.
            actions, rewards: T each. The actions are as the env got them.
            terminated: False if the episode was cut off.
        """
        steps, name = len(rewards), f"Episode {self.n_episodes}"
        counts = {"observations": (observations, steps + 1), "actions": (actions, steps)}
        if action_masks is not None:
            counts["action_masks"] = action_masks, steps + 1
        if not steps:
            raise ValueError(f"{name} has no rewards; give it at least one step.")
        for field, (values, wanted) in counts.items():
            if len(values) != wanted:
                raise ValueError(
                    f"{name} has {len(values)} {field} for {steps} rewards; give {wanted}."
                )
        try:
            writer = EpisodeWriter(observations[0])
            for action, reward, obs in zip(actions, rewards, observations[1:], strict=True):
                writer.add(action, float(reward), (), obs)
            episode = writer.finish(bool(terminated))
            if action_masks is not None:
                episode.legal = stacked(
                    [x if x is None else np.array(x, bool) for x in action_masks]
                )
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ValueError(f"{name} has steps of unlike shapes or types: {error}") from error
        self._add(episode)

    def check(self, env: Any) -> None:
        """Raise ValueError, naming the episode and the field, unless they all fit the env."""
        if not self.episodes:
            raise MisfitError(f"There is no episode in {self.source}; record some.")
        for number, episode in enumerate(self.episodes):
            if problem := find_misfit(
                episode, numeric_part(env.observation_space), env.action_space
            ):
                raise MisfitError(
                    f"Episode {number} of {self.source} does not fit the env: {problem}. "
                    "Record on the same env, with the same wrappers."
                )

    def save(self, filename: PathLike) -> None:
        """Write the episodes to one .npz file."""
        path = Path(filename).expanduser().absolute()
        check_writable(path.parent)
        replace_file(path, encode_episodes(self.episodes, _KIND, FORMAT))

    @classmethod
    def load(cls, source: Any) -> Self:
        """Read a file that `save` wrote, or a Minari dataset: its folder, or the object itself."""
        loaded = cls()
        if hasattr(source, "iterate_episodes"):
            loaded.source = "the Minari dataset"
            loaded._add_minari(source)
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"Cannot load demonstrations from {source!r}; give a path.")
        elif (path := Path(source).expanduser()).is_dir():
            loaded.source = str(path)
            loaded._add_minari(_open_minari(path))
        else:
            loaded.source, loaded.episodes = str(path), read_episodes(path, _KIND, FORMAT)
        return loaded

    def _add(self, episode: Episode) -> None:
        name = f"Episode {self.n_episodes}"
        arrays = [episode.actions, *(track.frames for track in episode.tracks)]
        if any(array.dtype.kind not in "biuf" for array in arrays):
            raise ValueError(f"{name} holds more than numbers; give arrays, in dicts and tuples.")
        for first in self.episodes[:1]:
            if (found := _shapes(episode)) != (wanted := _shapes(first)):
                raise ValueError(f"{name} has {found}, but episode 0 has {wanted}; use one env.")
            order = in_order(first.structure, episode.structure)
            episode.structure, episode.tracks = first.structure, [episode.tracks[i] for i in order]
        self.episodes.append(episode)

    def _add_minari(self, dataset: Any) -> None:
        for episode in dataset.iterate_episodes():
            steps, masks = len(episode.rewards), (episode.infos or {}).get(KEY)
            observations = [_row(episode.observations, t) for t in range(steps + 1)]
            actions = [_row(episode.actions, t) for t in range(steps)]
            has_masks = masks is not None and len(masks) == steps + 1
            ending = episode.terminations[-1], masks if has_masks else None
            self.add_episode(observations, actions, episode.rewards, *ending)


def _shapes(episode: Episode) -> dict[str, Any]:
    observation = map_leaves(lambda x: list(np.shape(x)), episode.observation(0))
    return {"observations": observation, "actions": list(episode.actions.shape[1:])}


def _row(arrays: Any, t: int) -> Any:
    return map_leaves(lambda array: array[t], arrays)


def _open_minari(folder: Path) -> Any:
    data = folder / "data" if (folder / "data").is_dir() else folder
    if not (data / "metadata.json").exists():
        raise ValueError(f"{folder} is no Minari dataset; name one's folder, or a .npz file.")
    minari = import_extra("minari", "minari")
    try:
        if not (code := _code_to_run(json.loads((data / "metadata.json").read_bytes()))):
            return minari.MinariDataset(data)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        raise ValueError(f"Cannot read the Minari dataset in {folder}: {error!r}.") from error
    raise ValueError(
        f"The Minari dataset in {folder} lacks its spaces, so Minari would make the env that it "
        f"names: {code}. If you trust that, pass Demonstrations.load a minari.MinariDataset."
    )


def _code_to_run(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """What Minari would call to find missing spaces, unless that is an env as it is registered."""
    if {"observation_space", "action_space"} <= metadata.keys():
        return None
    spec = json.loads(metadata["env_spec"])
    call = {name: spec.get(name) for name in ("entry_point", "kwargs", "additional_wrappers")}
    known = gym.registry.get(spec["id"])
    is_registered = known and list(call.values()) == [known.entry_point, known.kwargs, []]
    return None if is_registered else call
