"""The compiled backend: a plain network on the kernels."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from asyncrl.kernels import network as kernels
from asyncrl.kernels.actor_critic import choose_action
from asyncrl.kernels.atomic import increment
from asyncrl.kernels.gaussian import gaussian_action
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.linalg import new_matrix
from asyncrl.kernels.optimizer import Rule, step_matrix
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import GAUSSIAN, PLAIN, SOFTMAX, Outputs
from asyncrl.masks import NEVER, Legal, best_legal, require_width
from asyncrl.memory.flat import CannotMoveError, Moves, pack
from asyncrl.network import rules
from asyncrl.network.actions import normal_noise
from asyncrl.network.compiled_model import BEGAN_OTHERWISE, CompiledModel
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.inputs import as_action_value, features_of, unbatch
from asyncrl.network.network import Network, Setup
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.utils.batch import batch_states

_MODE = -1.0  # The draw that makes `choose_action` take the likeliest action.


class CompiledNetwork(Network):
    """The kernels run the layers. Torch runs any head or loss that has no closed form.

    Creating it moves the optimizer's state into buffers like that of the weights. It raises
    NotCompilableError.
    """

    name = "compiled"

    def __init__(self, setup: Setup, moves: Moves) -> None:
        super().__init__(setup, moves)
        plan = _plan_of(setup)
        self._model = CompiledModel(plan, setup.rows, moves, setup.in_place)
        self._phi, self._tables = setup.phi, self._model.tables
        self._head, self._width = next(iter(self._tables.heads), None), self._tables.widths[0]
        self._played: tuple[int, int] | None = None  # The weights that `play` has read.
        if (optimizer := setup.optimizer) is not None:
            averages = zip(*(rules.moving_averages(optimizer, p) for p in plan.slots), strict=True)
            self._squares, self._means = (self._model.place(x, moves) for x in averages)
            try:
                self._counts = pack([optimizer.state[p]["step"] for p in plan.slots], moves).numpy()
            except CannotMoveError:
                raise NotCompilableError(BEGAN_OTHERWISE) from None

    def begin(self, memory: Any = None) -> None:
        self._model.begin(memory)

    def memory(self) -> Any:
        return self._model.memory()

    def step(self, obs: Any, legal: Legal = None, for_update: bool = True) -> None:
        self._model.forward(self._phi(obs))
        self._legal = legal
        if legal is not None:
            self._mask(self._model.steps - 1, legal)

    def unroll(self, observations: Sequence[Any], legal: Legal = None) -> None:
        for obs in observations[self._model.steps :]:
            self._model.forward(self._phi(obs))
        if legal is not None:
            self._mask(slice(len(observations)), legal[: len(observations)])

    def play(self, obs: Any, legal: Legal = None, version: int = 0) -> None:
        model = self._model
        if (now := (version, model.edits())) != self._played or model.steps == model.capacity:
            self._played = now
            model.begin(model.memory())
        self.step(obs, legal)

    def prepare(self, states: Any) -> Any:
        features = features_of(phi := self._phi, states)
        return np.array([phi(obs) for obs in unbatch(states)]) if features is None else features

    def forward(self, inputs: Any) -> None:
        self._model.forward_batch(inputs)

    def predict(self, inputs: Any) -> Outputs:
        self._model.forward_batch(inputs)
        return self.outputs()

    def outputs(self) -> Outputs:
        arrays = self._copies(0, self._model.steps)
        if self._head is not None:
            return Outputs(lambda: self._apply_heads(arrays), arrays)
        tensors = self._apply_heads(arrays)
        return Outputs(lambda: tensors)

    def last_output(self) -> Any:
        return self._apply_heads(self._copies(self._model.steps - 1, self._model.steps))

    def sample(self, deterministic: bool = False) -> Any:
        table, t, legal = self._tables.values[0], self._model.steps - 1, self._legal
        if self._head == SOFTMAX:
            action = choose_action(
                table, t, self._width, _MODE if deterministic else random.random()
            )
            return action if legal is None or legal[action] else best_legal(self._last_row(), legal)
        if self._head == GAUSSIAN:
            size = self._width // 2
            noise = np.zeros(size, np.float32) if deterministic else normal_noise(size)
            return gaussian_action(table, t, noise, self._tables.constants)
        return super().sample(deterministic)

    def policy_parameters(self) -> Floats:
        return self._last_row().copy() if self._head == SOFTMAX else super().policy_parameters()

    def q_values(self) -> Floats:
        return self._last_row() if self._head == PLAIN else super().q_values()

    def greedy_action(self, legal: Legal = None) -> Any:
        if self._head == PLAIN:
            return best_legal(self._last_row(), legal)
        return super().greedy_action(legal)

    def values(self) -> list[float]:
        if self._head is not None and self._tables.widths[1] == 1:
            return self._tables.values[1][: self._model.steps, 0].tolist()
        return super().values()

    def log_probs(self, actions: NDArray[Any]) -> Floats:
        if self._head in (SOFTMAX, GAUSSIAN):
            return self._tables.log_probs(actions)
        return super().log_probs(actions)

    @property
    def version(self) -> int:
        return self._counts.item(0)

    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        total: Floats = gradient.total.numpy()
        norm = float(np.linalg.norm(total))
        if math.isfinite(norm) and rules.rates_are_finite(self._optimizer):
            self._step_by(total, self._next_rule(norm, max_grad_norm, 0))

    def follow(self, leader: Self, keep: float) -> None:
        self._model.follow(leader._model, keep)

    def _mask(self, rows: int | slice, legal: NDArray[np.bool_]) -> None:
        """Masks the recorded logits, so that the gradient too is that of the masked policy."""
        if self._head == SOFTMAX:
            require_width(legal, [self._width])
            self._tables.values[0][rows, : self._width][~legal] = NEVER

    def _last_row(self) -> Floats:
        return self._tables.values[0][self._model.steps - 1, : self._width]

    def _copies(self, start: int, stop: int) -> list[Floats]:
        pairs = zip(self._tables.values, self._tables.widths, strict=True)
        return [table[start:stop, :width].copy() for table, width in pairs]

    def _apply_heads(self, arrays: Sequence[Any]) -> Any:
        return as_action_value(self._model.plan.apply_heads([*map(torch.as_tensor, arrays)]))

    def _differentiate(self, loss: Loss) -> LossStatistics:
        if (statistics := loss.gradient(self._tables)) is not None:
            return statistics
        leaves = [torch.from_numpy(x).requires_grad_() for x in self._copies(0, self._model.steps)]
        with torch.enable_grad():
            total, statistics = loss(self._apply_heads(leaves))
        grads = torch.autograd.grad(total, leaves, materialize_grads=True)
        for table, grad in zip(self._tables.grads, grads, strict=True):
            table[:] = 0
            table[: len(grad), : grad.shape[1]] = grad.numpy()
        return statistics

    def _backward(self, rows: int, accumulate: bool) -> float:
        norm = self._model.backward(rows)
        if not (accumulate or self._accumulated):
            return norm
        if not self._accumulated:
            self._total[:] = 0
        kernels.add_gradient(self._model.layers, rows, self._total)
        with np.errstate(over="ignore"):
            return norm if accumulate else float(np.linalg.norm(self._total))

    def _descend(self, rows: int, norm: float, max_grad_norm: float | None, l2: float) -> None:
        model = self._model
        if self.gradient_sum and self._accumulated:
            self.gradient_sum.own += torch.from_numpy(self._total)
        elif self.gradient_sum:
            kernels.add_gradient(model.layers, rows, self.gradient_sum.own.numpy())
        elif self._accumulated:
            self._step_by(self._total, self._next_rule(norm, max_grad_norm, l2))
        else:
            model.descend(
                rows, self._next_rule(norm, max_grad_norm, l2), self._squares, self._means
            )

    def _inputs_are_finite(self) -> bool:
        return kernels.observations_are_finite(self._model.layers, self._model.steps)

    @functools.cached_property
    def _total(self) -> Floats:
        """The accumulated gradient, laid out like the weights."""
        return new_matrix(1, self._model.plan.size)[0]

    def _step_by(self, gradient: Floats, rule: Rule) -> None:
        flat = gradient, self._model.shared, self._squares, self._means, self._model.local
        step_matrix(rule, *(x[None] for x in flat))

    def _next_rule(self, norm: float, max_grad_norm: float | None, l2: float) -> Rule:
        optimizer, scale = self._optimizer, rules.clip_scale(norm, max_grad_norm)
        return rules.make_rule(
            optimizer, optimizer.param_groups[0], increment(self._counts), scale, l2
        )


def _plan_of(setup: Setup) -> Plan:
    if setup.batch_states is not batch_states:
        raise NotCompilableError("batch_states is replaced")
    plan = Plan(setup.model)
    if plan.is_recurrent != setup.recurrent:
        raise NotCompilableError("the model does not agree with `recurrent`")
    if setup.optimizer is not None:
        if reason := rules.why_not_fused(setup.optimizer):
            raise NotCompilableError(reason)
        if [set(group["params"]) for group in setup.optimizer.param_groups] != [set(plan.slots)]:
            raise NotCompilableError("the optimizer does not hold all parameters in one group")
    return plan
