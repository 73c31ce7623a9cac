import math
import random
from collections import deque
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from asyncrl.checks import whole_number
from asyncrl.replay_buffers.episode import Episode, EpisodeWriter, Window
from asyncrl.replay_buffers.file import encode_episodes, read_episodes
from asyncrl.storage.folders import PathLike, replace_file

_LONGEST_PIECE = 10_000


class EpisodicReplayBuffer:
    """Whole episodes, of which the oldest make room. Each worker fills a copy of its own.

    Observations keep their dtype, and a frame that several stacks share is stored once.
    `len` counts the steps of finished episodes. One that outlasts 10,000 steps, or the
    capacity, is stored in pieces.

    Args:
        capacity: The most steps to hold, in each worker. None: no limit.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = None if capacity is None else whole_number("capacity", capacity)
        self.episodes: deque[Episode] = deque()
        self._writers: dict[Hashable, EpisodeWriter] = {}
        self._steps = self.evicted = 0
        self.is_full = False  # Evicting whole episodes keeps `len` a little under the capacity.

    def __len__(self) -> int:
        return self._steps

    @property
    def n_episodes(self) -> int:
        return len(self.episodes)

    def append(
        self,
        state: Any,
        action: Any,
        reward: float,
        next_state: Any,
        *,
        is_state_terminal: bool = False,
        env_id: Hashable = 0,
        mu: Any = (),
        legal: Any = None,
    ) -> None:
        """Add a step to the episode of `env_id`, where `state` is the last `next_state`.

        `mu` is an array of the acting policy's parameters, and `legal` is the two states' masks.
        """
        if env_id not in self._writers:
            self._writers[env_id] = EpisodeWriter(state)
        self._writers[env_id].add(action, float(reward), mu, next_state, legal)
        if is_state_terminal:
            self.extend([self._writers.pop(env_id).finish(terminated=True)])
        elif len(self._writers[env_id]) >= min(self.capacity or math.inf, _LONGEST_PIECE):
            self.stop_current_episode(env_id)

    def stop_current_episode(self, env_id: Hashable = 0) -> None:
        """End an episode that was cut off."""
        if env_id in self._writers:
            self.extend([self._writers.pop(env_id).finish(terminated=False)])

    def sample_episodes(
        self, n_episodes: int, max_len: int | None = None
    ) -> list[list[dict[str, Any]]]:
        """From each of `n_episodes` different episodes, up to `max_len` steps in a row.

        A step is a dict of the arguments of `append`.
        """
        count = whole_number("n_episodes", n_episodes, 0, self.n_episodes)
        chosen = random.sample(range(self.n_episodes), count)
        return [_as_steps(_cut(self.episodes[i], max_len)) for i in chosen]

    def save(self, filename: PathLike) -> None:
        """Write the finished episodes to one file."""
        replace_file(filename, encode_episodes(self.episodes))

    def load(self, filename: PathLike) -> None:
        """Replace the contents with a file's. On any error the buffer is unchanged."""
        episodes = read_episodes(Path(filename).expanduser())
        self.clear()
        self.extend(episodes)

    # For agents and the trainer.

    def sample_window(self, max_len: int) -> Window:
        return _cut(self.episodes[random.randrange(len(self.episodes))], max_len)

    def stop_all_episodes(self) -> None:
        for env_id in list(self._writers):
            self.stop_current_episode(env_id)

    def clear(self) -> None:
        self.evicted += len(self.episodes)
        self.episodes, self._writers, self._steps, self.is_full = deque(), {}, 0, False

    def extend(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.episodes.append(episode)
            self._steps += len(episode)
            while self.capacity and self._steps > self.capacity and len(self.episodes) > 1:
                self._steps -= len(self.episodes.popleft())
                self.evicted, self.is_full = self.evicted + 1, True


def _cut(episode: Episode, max_len: int | None) -> Window:
    length = min(len(episode), max_len or len(episode))
    start = random.randrange(len(episode) - length + 1)
    return episode.window(start, start + length)


def _as_steps(window: Window) -> list[dict[str, Any]]:
    assert window.behaviour is not None
    return [
        {
            "state": window.observations[t],
            "action": window.actions[t],
            "reward": reward,
            "next_state": window.observations[t + 1],
            "is_state_terminal": window.terminated and t + 1 == len(window.rewards),
            "mu": window.behaviour[t],
        }
        for t, reward in enumerate(window.rewards)
    ]
