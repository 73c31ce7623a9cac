"""A record on a model's shared weights, which it steps."""

from typing import Any

from asyncrl.kernels import dense
from asyncrl.kernels import network as kernels
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.layer import zeros
from asyncrl.kernels.optimizer import Rule, follow
from asyncrl.memory.flat import Moves
from asyncrl.network.plan import Plan
from asyncrl.network.record import Record, entry_point


class CompiledModel(Record):
    """One worker's copy of a model, and its record of the rollout so far.

    Creating it moves the parameters into a flat shared buffer, in the kernels' order.
    They stay ordinary tensors, as strided views. With `in_place` it works on that buffer
    itself, which suits the only process that writes to it.

    Attributes:
        shared, local: The flat weights, and the copy that the kernels read.
    """

    _step: Any = None

    def __init__(
        self, plan: Plan, capacity: int, moves: Moves = Moves.TO_SHARED, in_place: bool = False
    ) -> None:
        self.shared = plan.layout.place(moves)
        super().__init__(plan, capacity, self.shared if in_place else zeros(plan.size))
        self._tensors, self._trained = [*plan.slots, *plan.sources], self.spans(plan.layout.trained)
        self._steps_all = len(self._program.trained) == len(plan.layout.trained)
        self._local_is_fresh, self._edits_at_start = False, -1

    def descend(self, rows: int, rule: Rule, squares: Floats, means: Floats) -> None:
        """Step the shared weights by the gradient from `backward`."""
        self._step_spans(rule, self._stored, self._program.gradient, squares, means)
        for layer, offset in self._unstored:
            dense.step_unstored(layer.address, rows, offset, rule, self.shared, squares, means)
        self._local_is_fresh = self._steps_all

    def step_by(self, gradient: Floats, rule: Rule, squares: Floats, means: Floats) -> None:
        """Step the shared weights by a gradient that is laid out like them."""
        self._step_spans(rule, self._trained, gradient, squares, means)

    def follow(self, leader: "CompiledModel", keep: float) -> None:
        """Shared weights = keep * themselves + (1 - keep) * the leader's."""
        if keep:
            weights = leader.local if leader._local_is_fresh else leader.shared
            follow(self.shared, self.local, weights, float(keep))
        else:
            self.shared[:] = leader.shared
        self._local_is_fresh = bool(keep)
        for own, newest in zip(self.plan.buffers, leader.plan.buffers, strict=True):
            if own is not newest:
                own.copy_(newest)

    def edits(self) -> int:
        """Counts this process's in-place changes to the model, such as a load."""
        return sum([tensor._version for tensor in self._tensors])

    def _start(self) -> None:
        if self.local is not self.shared:
            edits = self.edits()
            if not self._local_is_fresh or edits != self._edits_at_start:
                self.local[:] = self.shared
            self._edits_at_start = edits
        self._local_is_fresh = False
        super()._start()

    def _step_spans(self, rule: Rule, spans: Any, gradient: Floats, *averages: Floats) -> None:
        arguments = rule, spans, gradient, self.shared, *averages, self.local
        if self._step is None:
            self._step = entry_point(kernels.step, *arguments)
        self._step(*arguments)
