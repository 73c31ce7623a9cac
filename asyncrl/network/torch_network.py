"""The torch backend: any module, with its own forward and autograd."""

import bisect
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import Outputs
from asyncrl.masks import Legal, joined
from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.actions import restrict
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.inputs import (
    Inputs,
    as_action_value,
    evaluate,
    evaluating,
    make_inputs,
    run_sequence,
)
from asyncrl.network.local_weights import LocalWeights
from asyncrl.network.network import Network, Setup
from asyncrl.network.tape import Tape, is_pure
from asyncrl.q_functions import DiscreteActionValue
from asyncrl.storage.saved_agent import all_finite
from asyncrl.trees import leaves, map_leaves


class TorchNetwork(Network):
    """It learns on a copy of the weights. What only runs forward uses the shared ones.

    A pure model's steps are differentiated as one batch, which is faster. Any other's keep
    their own graphs, so that dropout and batch norm are differentiated as they acted.
    """

    name = "torch"
    _weights: LocalWeights | None = None
    _tape: Tape | None = None

    def __init__(self, setup: Setup, moves: Moves) -> None:
        super().__init__(setup, moves)
        self._model, self.joins_rollouts = setup.model, not setup.recurrent
        self._memory: Any = None
        self._first_memory: Any = None
        # For each step or batch of steps or, after a pass over many rows, for that pass.
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._masks: list[Legal] = []  # Only for steps, as are their numbers of rows.
        self._sizes: list[int] = []
        if setup.optimizer is not None:
            self._make_trainable()

    def begin(self, memory: Any = None) -> None:
        if not self._accumulated:
            self._refresh()
        if self._tape:
            self._tape.clear()
        self._memory = self._first_memory = memory
        self._inputs, self._outputs, self._masks, self._sizes = [], [], [], []

    def memory(self) -> Any:
        return _detached(self._memory)

    def step(self, obs: Any, legal: Legal = None, for_update: bool = True) -> None:
        self._add(self._batch([obs]), 1, None if legal is None else legal[None], for_update)
        self._legal = legal

    def step_batch(self, inputs: Inputs, legal: Legal = None, for_update: bool = True) -> None:
        batch = inputs.tensors
        if for_update:  # The caller may fill its arrays again.
            batch = map_leaves(torch.clone, batch)
        self._legal = None if legal is None else legal.copy()
        self._add(batch, len(leaves(batch)[0]), self._legal, for_update)

    def _add(self, batch: Any, rows: int, legal: Legal, for_update: bool) -> None:
        tape = self._tape if for_update else None
        with torch.set_grad_enabled(for_update and not tape), self._own_weights():
            output = tape.record(batch) if tape else self._run(batch, 1)
            self._outputs.append(_restricted(output, legal))
        self._inputs.append(batch)
        self._masks.append(legal)
        self._sizes.append(rows)

    def unroll(self, observations: Sequence[Any], legal: Legal = None) -> None:
        batch, rows, self._memory = self._batch(observations), len(observations), self._first_memory
        with torch.set_grad_enabled(self._setup.optimizer is not None), self._own_weights():
            output = _restricted(self._run(batch, rows), None if legal is None else legal[:rows])
        self._inputs, self._outputs, self._masks, self._sizes = [batch], [output], [], []

    @torch.no_grad()
    def play(self, obs: Any, legal: Legal = None, version: int = 0) -> None:
        if self._setup.batched:
            output = evaluate(self._setup, [obs])
        else:
            output = self._run(self._batch([obs]), 1)
        self._outputs, self._legal = [_restricted(output, legal)], legal

    def prepare(self, states: Any) -> Inputs:
        return make_inputs(self._setup, states, self._setup.device)

    def forward(self, inputs: Inputs, legal: Legal = None) -> None:
        self.begin()
        with torch.enable_grad(), self._own_weights():
            output = _restricted(inputs.run(self._model), legal)
        self._inputs, self._outputs = [inputs.tensors], [output]

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> Outputs:
        with evaluating(self._model):
            output = inputs.run(self._model)
        return Outputs(lambda: output)

    def outputs(self) -> Outputs:
        output = _joined(self._outputs, self._sizes) if self._masks else self._outputs[0]
        return Outputs(lambda: output)

    def last_output(self) -> Any:
        return self._outputs[-1]

    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        assert self._weights
        self._weights.apply(gradient, max_grad_norm)

    @torch.no_grad()
    def follow(self, leader: Self, keep: float) -> None:
        own, newest = self._model, leader._model
        torch._foreach_lerp_(list(own.parameters()), list(newest.parameters()), 1.0 - keep)
        for buffer, source in zip(own.buffers(), newest.buffers(), strict=True):
            if buffer is not source:
                buffer.copy_(source)

    def _batch(self, observations: Sequence[Any]) -> Any:
        return self._setup.batch_states(observations, self._setup.device, self._setup.phi)

    def _run(self, batch: Any, steps: int) -> Any:
        if not self._setup.recurrent:
            return self._model(batch)
        output, self._memory = run_sequence(self._model, batch, self._memory, steps)
        return output

    @torch.enable_grad()
    def _differentiate(self, loss: Loss) -> LossStatistics:
        if self._weights:
            self._weights.clear_shared_grads()
        with self._own_weights():  # A loss may use the parameters too.
            total, statistics = loss(self._with_graph(loss.rows))
        total.backward()
        return statistics

    def _with_graph(self, rows: int) -> Any:
        if not self._masks:
            return self._outputs[0]
        calls = bisect.bisect_left([*itertools.accumulate(self._sizes)], rows) + 1
        if not self._tape:
            return _joined(self._outputs[:calls], self._sizes[:calls])
        output = self._tape.replay(torch.cat(self._inputs[:calls]), calls)
        return _restricted(output, joined(self._masks[:calls], self._sizes[:calls]))

    def _backward(self, rows: int, accumulate: bool) -> float:
        grads, norm = self._take_gradient(self._grads if self._accumulated else {})
        self._grads: dict[Tensor, Tensor] = grads
        return norm

    def _inputs_are_finite(self) -> bool:
        return all_finite(self._inputs)

    # Where the weights are. A copy on a GPU overrides these.

    def _make_trainable(self) -> None:
        self._tape = Tape(self._model) if is_pure(self._model) else None
        self._weights = LocalWeights(self._model, self._optimizer, is_pure=bool(self._tape))

    def _refresh(self) -> None:
        if self._weights:
            self._weights.refresh()

    def _own_weights(self) -> contextlib.AbstractContextManager[None]:
        return self._weights.swapped_in() if self._weights else contextlib.nullcontext()

    def _take_gradient(self, earlier: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], float]:
        assert self._weights
        return self._weights.take_gradient(earlier)

    def _descend(self, rows: int, norm: float, max_grad_norm: float | None, l2: float) -> None:
        assert self._weights
        grads, self._grads = self._grads, {}
        if self.gradient_sum:
            self._weights.add_to(self.gradient_sum, grads)
        else:
            self._weights.descend(grads, rules.clip_scale(norm, max_grad_norm), l2)


class _Policies:
    """Each step's own distribution, used as one with a row for each."""

    def __init__(self, policies: Sequence[Any], sizes: list[int]) -> None:
        self._policies, self._sizes = policies, sizes

    def log_prob(self, actions: Tensor) -> Tensor:
        pairs = zip(self._policies, actions.split(self._sizes), strict=True)
        return torch.cat([policy.log_prob(action) for policy, action in pairs])

    def entropy(self) -> Tensor:
        return torch.cat([policy.entropy() for policy in self._policies])


def _joined(outputs: Sequence[Any], sizes: list[int]) -> Any:
    """The outputs of steps, which have so many rows each, as those of one batch."""
    first = outputs[0]
    if isinstance(first, tuple | list):
        return tuple(_joined(x, sizes) for x in zip(*outputs, strict=True))
    if isinstance(first, dict):
        return {key: _joined([x[key] for x in outputs], sizes) for key in first}
    if isinstance(first, Tensor):
        return torch.cat(outputs) if first.ndim else torch.stack(outputs)  # type: ignore[arg-type]
    if hasattr(first, "q_values"):
        return DiscreteActionValue(torch.cat([x.q_values for x in outputs]))
    return _Policies(outputs, sizes)


def _restricted(output: Any, legal: Legal) -> Any:
    return as_action_value(output) if legal is None else (restrict(output[0], legal), *output[1:])


def _detached(memory: Any) -> Any:
    if isinstance(memory, tuple | list):
        return type(memory)(map(_detached, memory))
    if isinstance(memory, dict):
        return {key: _detached(item) for key, item in memory.items()}
    return memory.detach() if isinstance(memory, Tensor) else memory
