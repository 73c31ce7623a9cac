"""The rollout of several envs that were stepped together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.episodes import Steps
from asyncrl.kernels.jit import Floats, Ints
from asyncrl.masks import Legal, joined
from asyncrl.replay_buffers.episode import Window
from asyncrl.trees import concatenated, rows_of


class BatchRollout:
    """It has a row for each step: first those of all envs at time 0, then those at time 1.

    An env may lack a row at some times, as a vector env's does while it resets.

    Attributes:
        observations: Those that the agent acted on, as one batch.
        last_observations: Where a time limit, or the rollout's end, cut an episode off.
        values: Of `observations`, once `set_values` has been called.
    """

    values: Floats

    def __init__(
        self,
        observations: Sequence[Any],
        masks: Sequence[Legal],
        actions: Sequence[NDArray[Any]],
        results: Sequence[Steps],
    ) -> None:
        """Each argument has a batch for each time."""
        self.observations, self.actions = concatenated(observations), np.concatenate(actions)
        counts = [len(x) for x in actions]
        self.legal, self.length = joined(masks, counts), len(results)
        envs, _, *columns = zip(*results, strict=True)
        self.envs, self.rewards, self.done, reset = map(np.concatenate, (envs, *columns))
        self.ended = self.done | reset
        self._places = np.repeat(np.arange(self.length), counts), self.envs
        self._is_cut = reset & ~self.done
        self._is_cut[-counts[-1] :] = ~results[-1].done
        reached = concatenated([x.observations for x in results])
        self.last_observations = rows_of(reached, self._is_cut)

    @property
    def bootstraps(self) -> bool:
        return bool(self._is_cut.any())

    def set_values(self, values: Floats) -> None:
        """Those of `observations`, and then those of `last_observations`."""
        rows = len(self.rewards)
        self.values = values[:rows]
        self._next_values = np.roll(self.table(self.values), -1, axis=0)[self._places]
        self._next_values[self._is_cut] = values[rows:]
        self._next_values[self.done] = 0

    @np.errstate(all="ignore")  # What is not finite shows in the gradient's norm.
    def advantages(self, gamma: float, gae_lambda: float) -> Floats:
        """As `generalized_advantages` gives them, for each stretch of one episode."""
        advantages = self.table(self.rewards + gamma * self._next_values - self.values)
        decays = self.table(gamma * gae_lambda * ~self.ended)
        for t in reversed(range(self.length - 1)):
            advantages[t] += decays[t] * advantages[t + 1]
        return advantages[self._places].astype(np.float32)

    def table(self, column: NDArray[Any]) -> NDArray[np.float64]:
        """[time, env], from a number for each row. It has 0 where there is no row."""
        table = np.zeros((self.length, self.envs.max() + 1))
        table[self._places] = column
        return table

    def episodes(self) -> list[Ints]:
        """The rows of each stretch of one episode, in order."""
        by_env = np.argsort(self.envs, kind="stable")
        is_last = (self.ended | self._is_cut)[by_env]
        return np.split(by_env, np.flatnonzero(is_last)[:-1] + 1)

    def by_episode(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """The sum over `episodes` of a loss, whose arguments are columns and then weights."""
        episodes = self.episodes()
        return lambda *x: sum(
            loss(*(column[rows] for column in x[:-1]), x[-1]) for rows in episodes
        )

    def windows(self) -> Iterator[tuple[Ints, Window]]:
        """Each of `episodes` with its steps, but without the observation that it reached."""
        for rows in self.episodes():
            seen = [*(rows_of(self.observations, row) for row in rows), None]
            rewards, done = self.rewards[rows].tolist(), bool(self.done[rows[-1]])
            yield rows, Window(seen, self.actions[rows], rewards, None, done)
