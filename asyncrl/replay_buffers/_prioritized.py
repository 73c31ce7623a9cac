import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from asyncrl._checks import real_number
from asyncrl._kernels.jit import Floats, Ints
from asyncrl._kernels.sum_tree import LEAST, SUM, find_slots, set_priorities
from asyncrl.replay_buffers._store import BATCHES, MAX_PRIORITY, PRIORITIZED, Store
from asyncrl.replay_buffers._uniform import ReplayBuffer

_MAY_BE_UNWRITTEN = 1024  # An actor may still be writing one of this many newest transitions.


class PrioritizedReplayBuffer(ReplayBuffer):
    """Transitions, drawn in proportion to their priorities (Schaul et al. 2016).

    A priority is (clip(|error|, error_min, error_max) + eps) ** alpha. A new transition gets
    the highest so far. Only one process may sample.

    Args:
        capacity, num_steps: As for `ReplayBuffer`.
        beta0, betasteps: The weights' exponent rises from `beta0` to 1 over this many batches.
            With None it stays.
        normalize_by_max: Divide the weights by the largest of the "batch" (or True), or of the
            whole "memory", or by nothing (False).
        error_min, error_max: None sets no limit.
    """

    _sampled: Ints | None = None

    def __init__(
        self,
        capacity: int | None = None,
        alpha: float = 0.6,
        beta0: float = 0.4,
        betasteps: float | None = 2e5,
        eps: float = 0.01,
        normalize_by_max: bool | Literal["batch", "memory"] = True,
        error_min: float | None = 0,
        error_max: float | None = 1,
        num_steps: int = 1,
    ) -> None:
        if normalize_by_max not in (True, False, "batch", "memory"):
            raise ValueError(
                f"normalize_by_max is {normalize_by_max!r}; use 'batch', 'memory' or False."
            )
        self.alpha, self.beta0 = real_number("alpha", alpha), real_number("beta0", beta0, 0, 1)
        self.betasteps = None if betasteps is None else real_number("betasteps", betasteps, 1)
        self.eps, self.normalize_by_max = real_number("eps", eps), normalize_by_max
        self.error_min = real_number("error_min", error_min or 0)
        self.error_max = (
            math.inf if error_max is None else real_number("error_max", error_max, self.error_min)
        )
        if not self.error_min + self.eps:
            raise ValueError("eps is 0, so a transition could never be drawn again; raise it.")
        super().__init__(capacity, num_steps)

    @property
    def beta(self) -> float:
        if self.betasteps is None or (store := self._find_store()) is None:
            return self.beta0
        return min(self.beta0 + (1 - self.beta0) * store.totals.item(BATCHES) / self.betasteps, 1)

    def update_errors(self, errors: ArrayLike) -> None:
        """Set the priorities of the last sample, except where an actor has overwritten it."""
        serials, store, sizes = self._sampled, self._store, np.abs(np.asarray(errors, np.float64))
        if serials is None or store is None or sizes.shape != serials.shape:
            raise ValueError(f"Got {sizes.size} errors; give one for each of the last sample.")
        slots, self._sampled = serials % store.capacity, None
        is_kept = (store.transitions.stamps[slots] == serials) & np.isfinite(sizes)
        clipped = np.minimum(np.maximum(sizes[is_kept], self.error_min), self.error_max)
        priorities = (clipped + self.eps) ** self.alpha
        set_priorities(store.tree, slots[is_kept], priorities)
        store.totals[MAX_PRIORITY] = priorities.max(initial=store.totals[MAX_PRIORITY])

    def _draw(self, store: Store, n: int, lost: Ints | None) -> Ints:
        (first, stop), capacity = store.span(), store.capacity
        if lost is not None:
            gone = lost[lost < stop - _MAY_BE_UNWRITTEN]
            set_priorities(store.tree, gone % capacity, np.zeros(len(gone)))
        new = np.arange(max(first, int(store.totals.item(PRIORITIZED)) + 1), stop)
        if len(new):
            highest = np.full(len(new), store.totals.item(MAX_PRIORITY))
            set_priorities(store.tree, new % capacity, highest)
            store.totals[PRIORITIZED] = stop - 1
        slots = find_slots(store.tree, np.random.random(n))
        return stop - 1 - (stop - 1 - slots) % capacity

    def _weigh(self, store: Store, serials: Ints) -> Floats:
        tree = store.tree
        priorities = tree[len(tree) // 2 + serials % store.capacity, SUM]
        if self.normalize_by_max == "memory":
            unit = tree[1, LEAST]
        else:
            unit = priorities.min() if self.normalize_by_max else tree[1, SUM] / len(store)
        weights = (priorities / unit) ** -self.beta
        store.totals[BATCHES] += 1
        self._sampled = serials
        return weights.astype(np.float32)
