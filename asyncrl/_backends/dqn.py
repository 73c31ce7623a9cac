"""One interface to DQN's model and its target, on the kernels or on torch."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from asyncrl._backends.compiled import CompiledNetwork
from asyncrl._backends.compiled_model import CompiledModel
from asyncrl._backends.device import DeviceNetwork
from asyncrl._backends.eager import EagerNetwork, follow
from asyncrl._backends.plan import NotCompilableError, Plan
from asyncrl._backends.q_heads import split_heads
from asyncrl._checks import nearest_count
from asyncrl._kernels.dqn import dqn_gradient
from asyncrl._losses.dqn import Lesson, Losses, dqn_losses
from asyncrl._memory.flat import Moves
from asyncrl._trees import leaves, map_leaves
from asyncrl.q_functions import DiscreteActionValue
from asyncrl.utils._batch import batch_states, identity

_CPU = torch.device("cpu")
_ACTING_STEPS = 32  # The most that one record of the compiled model takes.


class Parts(Protocol):
    """What a backend takes from its agent."""

    model: nn.Module
    target_model: nn.Module
    optimizer: torch.optim.Optimizer
    phi: Callable[[Any], Any]
    batch_states: Callable[..., Any]
    minibatch_size: int
    double: bool
    clip_delta: bool
    max_grad_norm: float | None
    device: torch.device
    _moves: Moves
    _has_learner: bool


class Outcome(NamedTuple):
    """Of an update. If `problem` names something that was not finite, the update was dropped."""

    problem: str | None
    surprises: NDArray[Any]
    loss: float
    mean_q: float
    mean_td_error: float


class DqnBackend(abc.ABC):
    name: str

    def __init__(self, agent: Parts) -> None:
        self._agent = agent

    @abc.abstractmethod
    def action_value(self, obs: Any, version: int) -> Any:
        """For a batch of one. The weights are read again when `version` changes, or sooner."""

    def greedy_action(self, obs: Any, version: int) -> Any:
        return greedy_action(self.action_value(obs, version))

    @abc.abstractmethod
    def learn(self, states: Any, next_states: Any, lesson: Lesson) -> Outcome:
        """Take one step. The observations are batched field by field, before `phi`."""

    @abc.abstractmethod
    def move_target(self, keep: float) -> None:
        """The target's weights = keep * themselves + (1 - keep) * the model's."""

    def publish(self, everything: bool) -> None:
        """Bring the agent's weights, and perhaps its other state, back from a GPU."""
        return


class CompiledDqn(DqnBackend):
    """The kernels run the layers. A head other than a plain table runs on torch."""

    name = "compiled"

    def __init__(self, agent: Parts) -> None:
        super().__init__(agent)
        if agent.device != _CPU:
            raise NotCompilableError("the learner is on a GPU")
        (body, self._heads), (target_body, _) = map(split_heads, (agent.model, agent.target_model))
        plan, target_plan = Plan(body), Plan(target_body)
        self._widths = [plan.layer(output).channels for output in plan.outputs]
        if not plan.has_outputs(*[None] * (len(self._widths) if self._heads else 1)):
            raise NotCompilableError("the output is not one value for each action")
        plan.require_same_layout(target_plan)
        size, moves = nearest_count(agent.minibatch_size), agent._moves
        self._network = CompiledNetwork(plan, agent.optimizer, size, moves, in_place=True)
        self._target = CompiledModel(target_plan, size, moves, in_place=True)
        self._player = CompiledModel(plan, _ACTING_STEPS, moves, in_place=not agent._has_learner)
        self._version: tuple[int, int] | None = None

    def action_value(self, obs: Any, version: int) -> Any:
        t = self._play(obs, version)
        return self._apply_heads(self._tensors(self._player.outputs, slice(t, t + 1)))

    def greedy_action(self, obs: Any, version: int) -> Any:
        if self._heads:
            return super().greedy_action(obs, version)
        t = self._play(obs, version)
        return int(self._player.outputs[0][t, : self._widths[0]].argmax())

    def learn(self, states: Any, next_states: Any, lesson: Lesson) -> Outcome:
        agent, network, target = self._agent, self._network, self._target
        next_features = self._features(next_states)
        target.forward_batch(next_features)
        choices = target.outputs
        if agent.double:
            network.forward_batch(next_features)
            choices = [table.copy() for table in network.outputs]
        network.forward_batch(self._features(states))
        if self._heads:
            results = self._differentiate_heads(choices, lesson)
        else:
            tables = network.outputs[0], target.outputs[0], choices[0]
            results = dqn_gradient(
                tables, self._widths[0], (*lesson,), agent.clip_delta, network.output_grads[0]
            )
        if not math.isfinite(results[1]):  # The Huber loss's gradient would hide it.
            return Outcome("loss", *results)
        return Outcome(network.update(len(lesson.actions), agent.max_grad_norm), *results)

    def move_target(self, keep: float) -> None:
        if keep:
            self._target.follow(self._network, keep)
        else:
            self._target.copy_from(self._network)

    def _play(self, obs: Any, version: int) -> int:
        player = self._player
        if (now := (version, player.edits())) != self._version or player.steps == player.capacity:
            self._version = now
            player.begin()
        return player.forward(self._agent.phi(obs))

    def _features(self, states: Any) -> Any:
        phi = self._agent.phi
        return states if phi is identity else np.array([phi(obs) for obs in unbatch(states)])

    @torch.enable_grad()
    def _differentiate_heads(self, choices: Any, lesson: Lesson) -> tuple[Any, float, float, float]:
        outputs = [x.requires_grad_() for x in self._tensors(self._network.outputs)]
        chooser = target = self._apply_heads(self._tensors(self._target.outputs))
        if self._agent.double:
            chooser = self._apply_heads(self._tensors(choices))
        lesson = Lesson(*map(torch.from_numpy, lesson))
        value = self._apply_heads(outputs)
        losses = dqn_losses(value, target, chooser, lesson, self._agent.clip_delta)
        loss = losses.losses @ lesson.weights
        grads = torch.autograd.grad(loss, outputs)
        for table, grad in zip(self._network.output_grads, grads, strict=True):
            table[:] = 0
            table[:, : grad.shape[1]] = grad.numpy()
        return _summarise(losses, loss)

    def _tensors(self, tables: list[Any], rows: slice = slice(None)) -> list[Tensor]:
        pairs = zip(tables, self._widths, strict=True)
        return [torch.from_numpy(table[rows, :width].copy()) for table, width in pairs]

    def _apply_heads(self, outputs: list[Tensor]) -> Any:
        x = outputs[0] if len(outputs) == 1 else tuple(outputs)
        for head in self._heads:
            x = head.forward(x)
        return as_action_value(x)


class EagerDqn(DqnBackend):
    """Only the pass that is differentiated runs in the modules' training mode."""

    name = "torch"
    _learner: tuple[EagerNetwork | DeviceNetwork, nn.Module, nn.Module] | None = None

    def action_value(self, obs: Any, version: int) -> Any:
        return evaluate(self._agent, [obs])

    def learn(self, states: Any, next_states: Any, lesson: Lesson) -> Outcome:
        agent, (network, model, target_model) = self._agent, self._start_learner()
        batch, next_batch = (self._batch(x) for x in (states, next_states))
        lesson = Lesson(*(torch.from_numpy(x).to(agent.device) for x in lesson))
        network.start_rollout()
        with torch.no_grad(), evaluating(target_model), evaluating(model):
            chooser = target = as_action_value(target_model(next_batch))
            if agent.double:
                chooser = as_action_value(model(next_batch))
        with torch.enable_grad(), network.local_weights():
            value = as_action_value(model(batch))
            losses = dqn_losses(value, target, chooser, lesson, agent.clip_delta)
            loss = (losses.losses * lesson.weights).sum()
        if not loss.isfinite():
            return Outcome("loss", *_summarise(losses, loss))
        problem = network.update(loss, agent.max_grad_norm, [batch])
        return Outcome(problem, *_summarise(losses, loss))

    def move_target(self, keep: float) -> None:
        _, model, target_model = self._start_learner()
        follow(target_model, model, keep)

    def publish(self, everything: bool) -> None:
        if self._learner and isinstance(network := self._learner[0], DeviceNetwork):
            network.publish(everything)

    def _start_learner(self) -> tuple[EagerNetwork | DeviceNetwork, nn.Module, nn.Module]:
        """On first use, so that no actor touches the GPU."""
        if self._learner is None:
            agent = self._agent
            if agent.device == _CPU:
                network = EagerNetwork(agent.model, agent.optimizer)
                self._learner = network, agent.model, agent.target_model
            else:
                copy = DeviceNetwork(agent.model, agent.target_model, agent.optimizer, agent.device)
                self._learner = copy, copy.model, copy.target_model
        return self._learner

    def _batch(self, states: Any) -> Any:
        agent = self._agent
        is_ready = isinstance(states, np.ndarray) and states.dtype != np.float64
        if is_ready and agent.phi is identity and agent.batch_states is batch_states:
            return torch.from_numpy(states).to(agent.device)
        return agent.batch_states(unbatch(states), agent.device, agent.phi)


@torch.no_grad()
def evaluate(
    agent: Parts, observations: list[Any], weights: dict[str, Tensor] | None = None
) -> Any:
    """The model's action values on torch, perhaps with some `weights` in place of its own."""
    model, batch = agent.model, agent.batch_states(observations, _CPU, agent.phi)
    with evaluating(model):
        output = torch.func.functional_call(model, weights, (batch,)) if weights else model(batch)
    return as_action_value(output)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [vars(module) for module in model.modules() if module.training]
    for fields in training:
        fields["training"] = False  # Module.eval is far slower.
    try:
        yield
    finally:
        for fields in training:
            fields["training"] = True


def as_action_value(output: Any) -> Any:
    """A model may end in a bare table of values."""
    return DiscreteActionValue(output) if isinstance(output, Tensor) else output


def greedy_action(action_value: Any) -> Any:
    (action,) = action_value.greedy_actions.numpy()
    return np.nan_to_num(action) if action.ndim else int(action)


def unbatch(states: Any) -> list[Any]:
    if isinstance(states, np.ndarray):
        return list(states)
    rows = range(len(leaves(states)[0]))
    return [map_leaves(lambda x, row=row: x[row], states) for row in rows]  # type: ignore[misc]


def _summarise(losses: Losses, loss: Tensor) -> tuple[NDArray[Any], float, float, float]:
    means = losses.q.mean().item(), losses.td_errors.abs().mean().item()
    return losses.surprises.cpu().numpy(), loss.item(), *means
