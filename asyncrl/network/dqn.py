"""One interface to DQN's model and its target, on the kernels or on torch."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from asyncrl.checks import nearest_count
from asyncrl.kernels.dqn import dqn_gradient
from asyncrl.kernels.jit import Floats
from asyncrl.losses.dqn import Lesson, dqn_losses, margin_losses
from asyncrl.masks import Legal, best_legal
from asyncrl.memory.flat import Moves
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.eager import EagerNetwork, follow
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.network.q_heads import split_heads
from asyncrl.network.q_inputs import (
    Reader,
    as_action_value,
    evaluate,
    evaluating,
    features_of,
    make_batch,
    unbatch,
)

_CPU = torch.device("cpu")
_ACTING_STEPS = 32  # The most that one record of the compiled model takes.
_Results = tuple[NDArray[Any], float, float, float]  # `Outcome`, without its first and last.


class Parts(Reader, Protocol):
    """What a backend takes from its agent."""

    target_model: nn.Module
    optimizer: torch.optim.Optimizer
    minibatch_size: int
    double: bool
    clip_delta: bool
    max_grad_norm: float | None
    device: torch.device
    _moves: Moves
    _has_learner: bool


class Target(NamedTuple):
    """One temporal-difference loss. An update's first gives its priorities and statistics."""

    next_states: Any
    next_legal: Legal
    lesson: Lesson


class Margin(NamedTuple):
    size: float
    weights: Floats  # [B], with 0 for a transition that is no demonstration.


class Outcome(NamedTuple):
    """Of an update. If `problem` names something that was not finite, the update was dropped."""

    problem: str | None
    surprises: NDArray[Any]
    loss: float
    mean_q: float
    mean_td_error: float
    gradient_norm: float = math.nan


class DqnBackend(abc.ABC):
    name: str

    def __init__(self, agent: Parts) -> None:
        self._agent = agent

    @abc.abstractmethod
    def action_value(self, obs: Any, version: int) -> Any:
        """For a batch of one. The weights are read again when `version` changes, or sooner."""

    def greedy_action(self, obs: Any, version: int, legal: Legal = None) -> Any:
        return greedy_action(self.action_value(obs, version), legal)

    @abc.abstractmethod
    def learn(
        self, states: Any, targets: Sequence[Target], margin: Margin | None = None, l2: float = 0
    ) -> Outcome:
        """One step on the sum of the losses. Observations are batched by field, before `phi`."""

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
        if agent.recurrent:
            raise NotCompilableError("there is no kernel for a batch of histories")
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

    def greedy_action(self, obs: Any, version: int, legal: Legal = None) -> Any:
        if self._heads:
            return super().greedy_action(obs, version, legal)
        t = self._play(obs, version)
        return best_legal(self._player.outputs[0][t, : self._widths[0]], legal)

    def learn(
        self, states: Any, targets: Sequence[Target], margin: Margin | None = None, l2: float = 0
    ) -> Outcome:
        network = self._network
        futures = [self._look_ahead(target.next_states) for target in targets]
        network.forward_batch(self._features(states))
        differentiate = self._differentiate_heads if self._heads else self._differentiate_table
        results = differentiate(futures, targets, margin)
        if not math.isfinite(results[1]):  # The Huber loss's gradient would hide it.
            return Outcome("loss", *results)
        problem = network.update(network.capacity, self._agent.max_grad_norm, l2)
        return Outcome(problem, *results, network.gradient_norm)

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
        features = features_of(phi := self._agent.phi, states)
        return np.array([phi(obs) for obs in unbatch(states)]) if features is None else features

    def _look_ahead(self, next_states: Any) -> tuple[list[Floats], list[Floats]]:
        """The outputs of the target, and of the model that chooses the next action."""
        features = self._features(next_states)
        self._target.forward_batch(features)
        values = choices = [table.copy() for table in self._target.outputs]
        if self._agent.double:
            self._network.forward_batch(features)
            choices = [table.copy() for table in self._network.outputs]
        return values, choices

    def _differentiate_table(
        self, futures: list[Any], targets: Sequence[Target], margin: Margin | None
    ) -> _Results:
        q, width, total = self._network.outputs[0], self._widths[0], self._network.output_grads[0]

        def differentiate(index: int, grads: Floats) -> _Results:
            ((values,), (choices,)), (_, legal, lesson) = futures[index], targets[index]
            if legal is not None:
                choices = choices.copy()
                choices[:, :width][~legal] = -np.inf
            tables = q, values, choices
            return dqn_gradient(tables, width, (*lesson,), self._agent.clip_delta, grads)

        errors, loss, mean_q, mean_error = differentiate(0, total)
        for index in range(1, len(targets)):
            loss += differentiate(index, grads := np.zeros_like(total))[1]
            total += grads
        if margin is not None:
            loss += _add_margin_gradient(q[:, :width], targets[0].lesson.actions, margin, total)
        return errors, loss, mean_q, mean_error

    @torch.enable_grad()
    def _differentiate_heads(
        self, futures: list[Any], targets: Sequence[Target], margin: Margin | None
    ) -> _Results:
        outputs = [x.requires_grad_() for x in self._tensors(self._network.outputs)]
        pairs = []
        for values, choices in futures:
            value = self._apply_heads(self._tensors(values))
            chooser = value if choices is values else self._apply_heads(self._tensors(choices))
            pairs.append((value, chooser))
        loss, results = _total_loss(self._agent, self._apply_heads(outputs), pairs, targets, margin)
        grads = torch.autograd.grad(loss, outputs)
        for table, grad in zip(self._network.output_grads, grads, strict=True):
            table[:] = 0
            table[:, : grad.shape[1]] = grad.numpy()
        return results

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

    def learn(
        self, states: Any, targets: Sequence[Target], margin: Margin | None = None, l2: float = 0
    ) -> Outcome:
        agent, (network, model, target_model) = self._agent, self._start_learner()
        batch, futures = make_batch(agent, states, agent.device), []
        network.start_rollout()
        with torch.no_grad(), evaluating(target_model), evaluating(model):
            for target in targets:
                next_batch = make_batch(agent, target.next_states, agent.device)
                value = next_batch.values(target_model)
                futures.append((value, next_batch.values(model) if agent.double else value))
        with torch.enable_grad(), network.local_weights():
            loss, results = _total_loss(agent, batch.values(model), futures, targets, margin)
        if not math.isfinite(results[1]):
            return Outcome("loss", *results)
        problem = network.update(loss, agent.max_grad_norm, [batch.inputs], l2)
        return Outcome(problem, *results, network.gradient_norm)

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


def greedy_action(action_value: Any, legal: Legal = None) -> Any:
    if legal is not None:
        return best_legal(action_value.q_values[0].detach().numpy(), legal)
    (action,) = action_value.greedy_actions.numpy()
    return np.nan_to_num(action) if action.ndim else int(action)


def taken_and_best(action_value: Any, action: Any, legal: Legal) -> tuple[float, float]:
    """Of a batch of one: Q of the action, and of the best legal one."""
    if not hasattr(action_value, "q_values"):
        return action_value.evaluate_actions(torch.tensor(action)).item(), action_value.max.item()
    q = action_value.q_values[0].numpy()
    return q.item(action), q.item(best_legal(q, legal))


def _total_loss(
    agent: Parts, value: Any, futures: list[Any], targets: Sequence[Target], margin: Margin | None
) -> tuple[Tensor, _Results]:
    """`futures` has, for each target, its action values and those of the chooser."""

    def tensor(array: Any) -> Any:
        return None if array is None else torch.from_numpy(array).to(agent.device)

    lessons = [Lesson(*map(tensor, target.lesson)) for target in targets]
    each = [
        dqn_losses(value, future, chooser, lesson, agent.clip_delta, tensor(target.next_legal))
        for (future, chooser), lesson, target in zip(futures, lessons, targets, strict=True)
    ]
    terms = [x.losses * lesson.weights for x, lesson in zip(each, lessons, strict=True)]
    if margin is not None:
        terms.append(margin_losses(value, lessons[0].actions, margin.size) * tensor(margin.weights))
    loss, (_, q, errors, surprises) = sum(terms[1:], terms[0]).sum(), each[0]
    return loss, (surprises.cpu().numpy(), loss.item(), q.mean().item(), errors.abs().mean().item())


def _add_margin_gradient(q: Floats, actions: Any, margin: Margin, grads: Floats) -> float:
    """That of `margin_losses`, in closed form. Returns the weighted loss."""
    rows, raised = np.arange(len(q)), q + np.float32(margin.size)
    raised[rows, actions] = shown = q[rows, actions]
    rivals = raised.argmax(1)
    grads[rows, rivals] += margin.weights
    grads[rows, actions] -= margin.weights
    return float(margin.weights @ (raised[rows, rivals] - shown))
