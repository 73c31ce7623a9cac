"""The unit in which an agent learns its rewards, so that their size does not matter."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_MOST_UNITS = 10  # For any one reward, and for the mean return.


class Sums(NamedTuple):
    """Over some steps, of the discounted sum of rewards since each one's episode began."""

    steps: float = 0
    total: float = 0
    squares: float = 0
    largest_reward: float = 0

    def joined(self, other: Sequence[float]) -> "Sums":
        steps, total, squares, largest = other
        sums = self.steps + steps, self.total + total, self.squares + squares
        return Sums(*sums, max(self.largest_reward, largest))


class RewardScale(nn.Module):
    """The unit is the standard deviation of those sums (Engstrom et al. 2020, appendix A.2).

    Rewards are never clipped or shifted, since that changes the task. The unit has floors instead,
    which keep a rare reward, and returns that hardly vary, within bounds. It is a module so that
    workers share it, without a lock, and saves hold it.
    """

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(4, dtype=torch.float64))

    def unit(self, new: Sums | None = None) -> float:
        """With `new`, as it will be once those are added. 1 until there is a reward."""
        sums = self.sums.tolist()
        steps, total, squares, largest = new.joined(sums) if new else sums
        if not (steps and largest):
            return 1.0
        mean = total / steps
        deviation = math.sqrt(max(squares / steps - mean * mean, 0))
        return max(deviation, abs(mean) / _MOST_UNITS, largest / _MOST_UNITS)

    def add(self, new: Sums) -> None:
        self.sums.numpy()[:] = new.joined(self.sums.tolist())


class RunningReturns:
    """One process's discounted sums, which go on from one rollout to the next.

    Steps that are not finite count for nothing.
    """

    def __init__(self) -> None:
        self._by_env: dict[Hashable, float] = {}
        self._of_batch = np.zeros(0)

    def measure(self, env: Hashable, rewards: list[float], gamma: float, ended: bool) -> Sums:
        """Of one env's steps. Only the last may have `ended` its episode."""
        running, total, squares = self._by_env.pop(env, 0.0), 0.0, 0.0
        for reward in rewards:
            running = gamma * running + reward
            total += running
            squares += running * running
        if not math.isfinite(squares):
            return Sums()
        if not ended:
            self._by_env[env] = running
        return Sums(len(rewards), total, squares, max(map(abs, rewards)))

    @np.errstate(all="ignore")
    def measure_batch(
        self, rewards: NDArray[np.float64], discounts: NDArray[np.float64], *, steps: int
    ) -> Sums:
        """Of tables [time, env]. A discount is 0 at an episode's end, and where no step is."""
        running = rewards.copy()
        if len(self._of_batch) == running.shape[1]:
            running[0] += self._of_batch
        for t in range(1, len(running)):
            running[t] += discounts[t - 1] * running[t - 1]
        if not math.isfinite(squares := float(np.vdot(running, running))):
            self._of_batch = np.zeros(0)
            return Sums()
        self._of_batch = discounts[-1] * running[-1]
        return Sums(steps, float(running.sum()), squares, float(abs(rewards).max()))
