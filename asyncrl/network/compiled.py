"""The compiled backend: a traced model on the kernels."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from asyncrl.kernels.atomic import increment
from asyncrl.kernels.jit import Floats
from asyncrl.kernels.layer import zeros
from asyncrl.kernels.optimizer import Rule
from asyncrl.kernels.policy import MODE, choose
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import PLAIN, SOFTMAX, Outputs
from asyncrl.masks import Legal, best_legal, stacked
from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.actions import restrict
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.heads import CompiledHead
from asyncrl.network.inputs import CPU, as_action_value, features_of, unbatch
from asyncrl.network.network import Network, Setup
from asyncrl.network.plan import Plan
from asyncrl.trees import map_leaves, stack
from asyncrl.utils.batch import batch_states

_FEWEST_TO_STACK = 4


class CompiledNetwork(Network):
    """The kernels run the layers. Torch runs any head or loss that has no closed form.

    Creating it moves the optimizer's state into buffers like that of the weights. It raises
    NotCompilableError.
    """

    name = "compiled"

    def __init__(self, setup: Setup, moves: Moves, plan: Plan) -> None:
        super().__init__(setup, moves)
        self._model = CompiledModel(plan, setup.rows, moves, setup.in_place)
        self._phi, self._tables = setup.phi, self._model.tables
        self._head, self._width = next(iter(self._tables.heads), None), self._tables.widths[0]
        self._tables.apply_heads = self._apply_heads
        self._policy: CompiledHead | None = None
        if (parts := self._tables.parts) is not None:
            self._policy = CompiledHead(plan.outputs[0].head, self._width, parts)
        self._masks: dict[int, NDArray[np.bool_]] = {}  # By row, for a head that torch applies.
        self._first = 0  # The first row of the last step, or batch of steps.
        self._own_grads: dict[torch.Tensor, torch.Tensor] = {}  # Left on the parameters by a loss.
        self._played: tuple[int, int] | None = None  # The weights that `play` has read.
        if (optimizer := setup.optimizer) is not None:
            self._squares, self._means, self._counts = plan.layout.place_state(optimizer, moves)

    def begin(self, memory: Any = None) -> None:
        self._model.begin(memory)
        self._masks = {}
        if self._policy:
            self._policy.refresh()

    def memory(self) -> Any:
        return self._model.memory()

    def step(self, obs: Any, legal: Legal = None, for_update: bool = True) -> None:
        self._first, self._legal = self._model.steps, legal
        self._model.forward(self._phi(obs))
        if legal is not None:
            self._mask(self._first, legal[None])

    def step_batch(self, inputs: Any, legal: Legal = None, for_update: bool = True) -> None:
        self._first, self._legal = self._model.steps, legal
        self._model.append(inputs)
        if legal is not None:
            self._mask(self._first, legal)

    def unroll(self, observations: Sequence[Any], legal: Legal = None) -> None:
        features = map(self._phi, rest := observations[self._model.steps :])
        if len(rest) >= _FEWEST_TO_STACK and not self._setup.recurrent:
            self._model.append(stack([*features]))
        else:
            for row in features:
                self._model.forward(row)
        if legal is not None:
            self._mask(0, legal[: len(observations)])

    def play(self, obs: Any, legal: Legal = None, version: int = 0) -> None:
        model = self._model
        if (now := (version, model.edits())) != self._played or model.steps == model.capacity:
            self._played = now
            self.begin(model.memory())
        self.step(obs, legal)

    def prepare(self, states: Any) -> Any:
        features = features_of(phi := self._phi, states)
        if features is None:
            return map_leaves(torch.Tensor.numpy, batch_states(unbatch(states), CPU, phi))
        return features

    def forward(self, inputs: Any, legal: Legal = None) -> None:
        self.begin()
        self.step_batch(inputs, legal)

    def predict(self, inputs: Any) -> Outputs:
        self.forward(inputs)
        return self.outputs()

    def outputs(self) -> Outputs:
        arrays = self._copies(0, self._model.steps)
        if self._head is not None:
            return Outputs(lambda: self._apply_heads(arrays), arrays)
        tensors = self._apply_heads(arrays)
        return Outputs(lambda: tensors)

    def last_output(self) -> Any:
        return self._apply_heads(self._copies(self._first, self._model.steps), self._first)

    def sample(self, deterministic: bool = False) -> Any:
        if self._head == SOFTMAX:
            draw = MODE if deterministic else random.random()
            return choose(self._tables.values[0], self._first, 0, self._width, draw)
        if self._policy:
            return self.sample_batch(deterministic)[0]
        return super().sample(deterministic)

    def sample_batch(self, deterministic: bool = False) -> NDArray[Any]:
        if self._policy is None:
            return super().sample_batch(deterministic)
        rows, noise = self._model.steps - self._first, np.random.standard_normal
        table = self._tables.values[0]
        return self._policy.draw(table, self._first, rows, None if deterministic else noise)

    def policy_parameters(self) -> Floats:
        return self._last_row().copy() if self._head == SOFTMAX else super().policy_parameters()

    def q_values(self) -> Floats:
        return self._last_row() if self._head == PLAIN else super().q_values()

    def greedy_action(self, legal: Legal = None) -> Any:
        if self._head == PLAIN:
            return best_legal(self._last_row(), legal)
        return super().greedy_action(legal)

    def values(self) -> Floats:
        if self._head is not None and self._tables.widths[1] == 1:
            return self._tables.values[1][: self._model.steps, 0].copy()
        return super().values()

    def log_probs(self, actions: NDArray[Any]) -> Floats:
        return self._tables.scores(actions)[0] if self._policy else super().log_probs(actions)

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

    def _mask(self, first: int, legal: NDArray[np.bool_]) -> None:
        if self._policy:
            self._policy.mask(self._tables.values[0], first, legal)
        else:
            self._masks.update(enumerate(legal.copy(), first))

    def _last_row(self) -> Floats:
        return self._tables.values[0][self._model.steps - 1, : self._width]

    def _copies(self, start: int, stop: int) -> list[Floats]:
        pairs = zip(self._tables.values, self._tables.widths, strict=True)
        return [table[start:stop, :width].copy() for table, width in pairs]

    def _apply_heads(self, arrays: Sequence[Any], first: int = 0) -> Any:
        output = as_action_value(self._model.plan.apply_heads([*map(torch.as_tensor, arrays)]))
        if not self._masks:
            return output
        legal = stacked([self._masks.get(first + t) for t in range(len(arrays[0]))])
        return restrict(output[0], legal), *output[1:]

    def _differentiate(self, loss: Loss) -> LossStatistics:
        tables, parameters = self._tables, self._model.plan.slots
        tables.rows, self._own_grads = self._model.steps, {}
        if not loss.runs_own_code and (statistics := loss.gradient(tables)) is not None:
            return statistics
        for parameter in parameters:
            parameter.grad = None
        if not loss.runs_own_code or (statistics := loss.gradient(tables)) is None:
            tables.clear_grads()
            statistics = tables.add_autograd(loss)
        for parameter in parameters:
            if parameter.grad is not None:
                self._own_grads[parameter], parameter.grad = parameter.grad, None
        return statistics

    def _backward(self, rows: int, accumulate: bool) -> float:
        norm = self._model.backward(rows)
        self._is_in_total = bool(accumulate or self._accumulated or self._own_grads)
        if not self._is_in_total:
            return norm
        if not self._accumulated:
            self._total[:] = 0
        self._model.add_gradient(rows, self._total)
        for parameter, grad in self._own_grads.items():
            offset, strides = self._model.plan.slots[parameter]
            torch.from_numpy(self._total).as_strided(parameter.shape, strides, offset).add_(grad)
        with np.errstate(over="ignore"):
            is_known = accumulate and not self._own_grads
            return norm if is_known else float(np.linalg.norm(self._total))

    def _descend(self, rows: int, norm: float, max_grad_norm: float | None, l2: float) -> None:
        model = self._model
        if self.gradient_sum and self._is_in_total:
            self.gradient_sum.own += torch.from_numpy(self._total)
        elif self.gradient_sum:
            model.add_gradient(rows, self.gradient_sum.own.numpy())
        elif self._is_in_total:
            self._step_by(self._total, self._next_rule(norm, max_grad_norm, l2))
        else:
            model.descend(
                rows, self._next_rule(norm, max_grad_norm, l2), self._squares, self._means
            )

    def _inputs_are_finite(self) -> bool:
        return self._model.inputs_are_finite()

    @functools.cached_property
    def _total(self) -> Floats:
        """The accumulated gradient, laid out like the weights."""
        return zeros(self._model.plan.size)

    def _step_by(self, gradient: Floats, rule: Rule) -> None:
        self._model.step_by(gradient, rule, self._squares, self._means)

    def _next_rule(self, norm: float, max_grad_norm: float | None, l2: float) -> Rule:
        optimizer, scale = self._optimizer, rules.clip_scale(norm, max_grad_norm)
        return rules.make_rule(
            optimizer, optimizer.param_groups[0], increment(self._counts), scale, l2
        )
