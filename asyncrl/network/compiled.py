"""Train a plain network on the kernels."""

import math
from typing import Any

import numpy as np
import torch

from asyncrl.kernels import network as kernels
from asyncrl.kernels.atomic import increment
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.optimizer import Rule, step_matrix
from asyncrl.memory.flat import CannotMoveError, Moves, pack
from asyncrl.network import rules
from asyncrl.network.compiled_model import BEGAN_OTHERWISE, CompiledModel
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.plan import NotCompilableError, Plan


class CompiledNetwork(CompiledModel):
    """A model with its optimizer, whose state moves into buffers like that of the weights.

    Attributes:
        gradient_sum: If set, `update` adds to it instead of stepping.
        gradient_norm: Of the last `update`, before clipping.
    """

    gradient_sum: GradientSum | None = None
    gradient_norm = math.nan

    def __init__(
        self,
        plan: Plan,
        optimizer: torch.optim.Optimizer,
        capacity: int,
        moves: Moves = Moves.TO_SHARED,
        in_place: bool = False,
    ) -> None:
        parameters = list(plan.slots)
        if reason := rules.why_not_fused(optimizer):
            raise NotCompilableError(reason)
        if [set(group["params"]) for group in optimizer.param_groups] != [set(parameters)]:
            raise NotCompilableError("the optimizer does not hold all parameters in one group")
        super().__init__(plan, capacity, moves, in_place)
        self._optimizer, self._count_at_start = optimizer, 0
        averages = zip(*(rules.moving_averages(optimizer, p) for p in parameters), strict=True)
        self._squares, self._means = (self._place(tensors, moves) for tensors in averages)
        try:
            self._counts = pack([optimizer.state[p]["step"] for p in parameters], moves).numpy()
        except CannotMoveError:
            raise NotCompilableError(BEGAN_OTHERWISE) from None

    def play(self, features: Any) -> int:
        """Like `forward`, for any number of steps, each on the latest weights."""
        changed = (self._counts[0], self.edits()) != (self._count_at_start, self._edits_at_start)
        if changed or self.steps == self.capacity:
            self.begin(self.memory())
        return self.forward(features)

    def update(self, steps: int, max_grad_norm: float | None, l2: float = 0) -> str | None:
        """Learn from output_grads[:steps]. If something is not finite, name it instead.

        `l2` times the weights joins the gradient, after clipping.
        """
        norm = self.gradient_norm = kernels.backward(self._network, steps)
        recorded, self.steps = self.steps, 0
        if not math.isfinite(norm):
            return rules.blame(kernels.observations_are_finite(self._network, recorded))
        if not math.isfinite(self._optimizer.param_groups[0]["lr"]):
            return "learning rate"
        if self.gradient_sum:
            kernels.add_gradient(self._network, steps, self.gradient_sum.own.numpy())
            return None
        rule = self._next_rule(norm, max_grad_norm, l2)
        kernels.step(self._network, steps, rule, self._shared, self._squares, self._means)
        self._local_is_fresh = True
        return None

    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        """Step by the workers' total."""
        total: Floats = gradient.total.numpy()
        norm = self.gradient_norm = float(np.linalg.norm(total))
        if math.isfinite(norm) and math.isfinite(self._optimizer.param_groups[0]["lr"]):
            rows = [x[None] for x in (total, self._shared, self._squares, self._means, self._local)]
            step_matrix(self._next_rule(norm, max_grad_norm), *rows)

    def _next_rule(self, norm: float, max_grad_norm: float | None, l2: float = 0) -> Rule:
        group, scale = self._optimizer.param_groups[0], rules.clip_scale(norm, max_grad_norm)
        return rules.make_rule(self._optimizer, group, increment(self._counts), scale, l2)

    def _start_rollout(self, shape: tuple[int, ...]) -> None:
        super()._start_rollout(shape)
        self._count_at_start = self._counts[0]
