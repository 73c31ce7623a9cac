"""A policy's actions from the kernels, which spare one observation all of torch's overhead."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from asyncrl.agents import DQN
from asyncrl.kernels.jit import Floats
from asyncrl.losses.outputs import OTHER_POLICY, SOFTMAX
from asyncrl.masks import Legal, best_legal
from asyncrl.memory.flat import Moves
from asyncrl.network.actions import greedy_action
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.heads import CompiledHead
from asyncrl.network.inputs import as_action_value
from asyncrl.network.layout import Layout
from asyncrl.network.modules import require_known
from asyncrl.network.verify import verified_plan
from asyncrl.network.watch import ModelWatch, NotCompilableError
from asyncrl.trees import leaves
from asyncrl.utils.batch import batch_states


class CompiledPolicy(threading.local):
    """It reads the agent's weights where they lie, so it sees every change to them.

    Each thread has its own activations. Nothing is built or compiled before it is needed.
    """

    _watched: Any = None
    _watch: ModelWatch
    _head: CompiledHead
    _model: CompiledModel | None = None

    def __init__(self, agent: Any) -> None:
        self._agent, self._noise = agent, functools.cache(_tensor_and_view)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._agent,)

    def is_usable(self, obs: Any) -> bool:
        """Whether the kernels can run the model as it is now."""
        agent = self._agent
        key = agent.model, [getattr(x, "dtype", None) == np.uint8 for x in leaves(obs)]
        if key != self._watched or self._watch.changed():
            self._watched, self._watch = key, ModelWatch(agent.model)
            self._model = model = _compile(agent, obs)
            if model and model.tables.heads[:1] == (OTHER_POLICY,):
                self._head = CompiledHead(model.plan.outputs[0].head, model.tables.widths[0])
        if self._model and self._model.plan.watch.change():
            self._model = None
        return self._model is not None and agent.batch_states is batch_states

    def act(self, obs: Any, memory: Any, deterministic: bool, legal: Legal) -> tuple[Any, Any]:
        """The action and the next memory, which is shaped as torch's layers have theirs."""
        model = self._model
        assert model
        model.begin(memory)
        model.forward(self._agent.phi(obs))
        return self._choose(model, deterministic, legal), model.memory()

    def _choose(self, model: CompiledModel, deterministic: bool, legal: Legal) -> Any:
        """Draws come from torch's generator, so its seed repeats them."""
        tables = model.tables
        if not tables.heads:
            pairs = zip(tables.values, tables.widths, strict=True)
            with one_thread():
                output = model.plan.apply_heads([torch.from_numpy(x[:1, :n]) for x, n in pairs])
                return greedy_action(as_action_value(output), legal)
        table, width, head = tables.values[0], tables.widths[0], tables.heads[0]
        if head == OTHER_POLICY:
            self._head.refresh()
            if legal is not None:
                self._head.mask(table, 0, legal[None])
            return self._head.draw(table, 0, 1, None if deterministic else self._normal)[0]
        scores = table[0, :width]
        if head == SOFTMAX and not deterministic:  # Gumbel noise makes the best score a draw.
            tensor, noise = self._noise(width)
            tensor.exponential_()
            scores = scores - np.log(noise)
        return best_legal(scores, legal)

    def _normal(self, shape: tuple[int, int]) -> Any:
        tensor, noise = self._noise(shape[1])
        tensor.normal_()
        return noise[None].astype(float)


def has_policy(agent: Any) -> bool:
    """Whether it has a distribution to draw from, which a Q-learner has not."""
    return "act_deterministically" in agent.hyperparameters


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """On a busy machine, torch waits milliseconds for a thread that has nothing to do."""
    count = torch.get_num_threads()
    if count > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if count > 1:
            torch.set_num_threads(count)


def _compile(agent: Any, obs: Any) -> CompiledModel | None:
    """An agent on torch does not have its weights in the kernels' order, and they stay put."""
    with contextlib.suppress(NotCompilableError), one_thread():
        if not (agent.recurrent and isinstance(agent, DQN)):  # That one reads histories.
            require_known(agent.model)
            Layout(agent.model).place(Moves.NEVER)
            plan = verified_plan(agent.model, agent.phi(obs), gradients=False)
            model = CompiledModel(plan, 1, Moves.NEVER, in_place=True)
            return model if model.tables.heads or not has_policy(agent) else None
    return None


def _tensor_and_view(size: int) -> tuple[torch.Tensor, Floats]:
    array = np.zeros(size, np.float32)
    return torch.from_numpy(array), array
