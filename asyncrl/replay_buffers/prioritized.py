import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.checks import real_number
from asyncrl.kernels.jit import Floats, Ints
from asyncrl.kernels.sum_tree import LEAST, SUM, find_slots, set_priorities
from asyncrl.replay_buffers.batch import Rows
from asyncrl.replay_buffers.store import BATCHES, MAX_PRIORITY, PRIORITIZED, Store
from asyncrl.replay_buffers.uniform import ReplayBuffer
from asyncrl.typed import typed

_MAY_BE_UNWRITTEN = 1024  # An actor may still be writing one of this many newest transitions.


@typed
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

    _sampled: list[tuple[Store, Ints]] | None = None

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

    def is_as_usual(self) -> bool:
        """Whether it weighs its transitions as the defaults do, whatever its `betasteps`."""
        names = "alpha", "beta0", "eps", "error_min", "error_max", "normalize_by_max"
        usual = PrioritizedReplayBuffer()
        is_alike = all(getattr(self, name) == getattr(usual, name) for name in names)
        return is_alike and self.betasteps is not None

    @property
    def beta(self) -> float:
        if self.betasteps is None or (store := self.find_store()) is None:
            return self.beta0
        return min(self.beta0 + (1 - self.beta0) * store.totals.item(BATCHES) / self.betasteps, 1)

    def update_errors(self, errors: ArrayLike) -> None:
        """Set the priorities of the last sample, except where an actor has overwritten it."""
        sampled, sizes = self._sampled, np.abs(np.asarray(errors, np.float64))
        if sampled is None or sizes.shape != (sum(len(serials) for _, serials in sampled),):
            raise ValueError(f"Got {sizes.size} errors; give one for each of the last sample.")
        self._sampled = None
        for store, serials in sampled:
            own, sizes = sizes[: len(serials)], sizes[len(serials) :]
            slots = serials % store.capacity
            is_there = (store.transitions.stamps[slots] == serials) & np.isfinite(own)
            clipped = np.minimum(np.maximum(own[is_there], self.error_min), self.error_max)
            bonus = self.eps if store is self._store else max(self.demonstration_bonus, self.eps)
            priorities = (clipped + bonus) ** self.alpha
            set_priorities(store.tree, slots[is_there], priorities)
            store.totals[MAX_PRIORITY] = priorities.max(initial=store.totals[MAX_PRIORITY])

    def set_first_priorities(self) -> None:
        if self._store is not None and (errors := self._first_errors):
            _prioritize_new(self._store)
            self._sampled = [(self._store, np.array(list(errors)))]
            self.update_errors(list(errors.values()))
        super().set_first_priorities()

    def _total_weight(self, store: Store) -> float:
        _prioritize_new(store)
        return store.tree.item(1, SUM)

    def _draw(self, store: Store, n: int, lost: Ints | None) -> Ints:
        capacity = store.capacity
        if lost is not None:
            gone = lost[lost < store.span()[1] - _MAY_BE_UNWRITTEN]
            set_priorities(store.tree, gone % capacity, np.zeros(len(gone)))
        newest = _prioritize_new(store)
        slots = find_slots(store.tree, np.random.random(n))
        return newest - (newest - slots) % capacity

    def _weigh(self, parts: list[Rows], stores: list[Store]) -> Floats:
        self._sampled = [(x.store, x.serials) for x in parts]
        priorities = np.concatenate(
            [x.tree[len(x.tree) // 2 + serials % x.capacity, SUM] for x, serials in self._sampled]
        )
        if self.normalize_by_max == "memory":
            unit = min(x.tree[1, LEAST] for x in stores)
        elif self.normalize_by_max:
            unit = priorities.min()
        else:
            unit = sum(x.tree[1, SUM] for x in stores) / sum(map(len, stores))
        weights = (priorities / unit) ** -self.beta
        self.lay_out(stores[0].layout).totals[BATCHES] += 1
        return weights.astype(np.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sampled": None}


def _prioritize_new(store: Store) -> int:
    """Give new transitions the highest priority so far, and return the newest serial."""
    first, stop = store.span()
    new = np.arange(max(first, int(store.totals.item(PRIORITIZED)) + 1), stop)
    if len(new):
        highest = np.full(len(new), store.totals.item(MAX_PRIORITY))
        set_priorities(store.tree, new % store.capacity, highest)
        store.totals[PRIORITIZED] = stop - 1
    return stop - 1
