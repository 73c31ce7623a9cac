"""One interface to a Q-function and its target, on either backend."""

import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.kernels.jit import Floats
from asyncrl.masks import Legal, best_legal
from asyncrl.network.backend import Backend, CompiledBackend, EagerBackend, Parts
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.eager import follow
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.q_functions import DiscreteActionValueHead


class QBackend(Backend):
    """A rollout is `begin`, `q_values` for each step and perhaps the next, and `learn`."""

    n_actions: int  # Known after `play`.

    @abc.abstractmethod
    def q_values(self, obs: Any) -> list[float]:
        """Record a step, and return each action's value."""

    @abc.abstractmethod
    def target_q_values(self, observations: list[Any]) -> Floats:
        """[observations, actions], from the target network."""

    @abc.abstractmethod
    def learn(
        self, actions: list[int], targets: list[float], max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        """Descend on the sum of (target - Q)^2 / 2, unless something is not finite.

        Returns that loss per step, and what was not finite, if anything.
        """

    @abc.abstractmethod
    def copy_to_target(self) -> None: ...


class CompiledQ(CompiledBackend, QBackend):
    def __init__(self, agent: Parts, target_model: nn.Module) -> None:
        plan, target_plan = Plan(agent.model), Plan(target_model)
        if not plan.has_outputs(DiscreteActionValueHead) and not plan.has_outputs(None):
            raise NotCompilableError("the output is not one value for each action")
        plan.require_same_layout(target_plan)
        super().__init__(agent, plan)
        self._target = CompiledModel(target_plan, agent.t_max, agent._moves)

    def q_values(self, obs: Any) -> list[float]:
        t = self.network.forward(self._phi(obs))
        return self.network.outputs[0][t, : self.n_actions].tolist()

    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> int:
        t = self.network.play(self._phi(obs))
        return best_legal(self.network.outputs[0][t, : self.n_actions], legal)

    def target_q_values(self, observations: list[Any]) -> Floats:
        self._target.begin()
        for obs in observations:
            self._target.forward(self._phi(obs))
        return self._target.outputs[0][: len(observations), : self.n_actions]

    def learn(
        self, actions: list[int], targets: list[float], max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        (q_values,), (grads,), loss = self.network.outputs, self.network.output_grads, 0.0
        grads[: len(actions)] = 0
        with np.errstate(over="ignore"):  # An overflow shows in the norm.
            for t, (action, target) in enumerate(zip(actions, targets, strict=True)):
                grads[t, action] = error = q_values.item(t, action) - target
                loss += 0.5 * error * error
        return loss / len(actions), self.network.update(len(actions), max_grad_norm)

    def copy_to_target(self) -> None:
        self._target.copy_from(self.network)


class EagerQ(EagerBackend, QBackend):
    def __init__(self, agent: Parts, target_model: nn.Module) -> None:
        super().__init__(agent)
        self._target = target_model
        self._batches: list[Any] = []
        self._outputs: list[Tensor] = []

    def begin(self, memory: Any = None) -> None:
        super().begin()
        self._batches, self._outputs = [], []

    def q_values(self, obs: Any) -> list[float]:
        self._batches.append(self._batch([obs]))
        with torch.set_grad_enabled(not self.network.is_pure), self.network.local_weights():
            self._outputs.append(as_table(self._model(self._batches[-1])))
        return self._outputs[-1][0].tolist()

    @torch.no_grad()
    def target_q_values(self, observations: list[Any]) -> Floats:
        return as_table(self._target(self._batch(observations))).float().numpy()

    @torch.enable_grad()
    def learn(
        self, actions: list[int], targets: list[float], max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        steps = len(actions)
        if self.network.is_pure:
            with self.network.local_weights():
                q_values = as_table(self._model(torch.cat(self._batches[:steps])))
        else:
            q_values = torch.cat(self._outputs[:steps])
        loss = 0.5 * (q_values.new_tensor(targets) - q_values[range(steps), actions]).square().sum()
        return loss.item() / steps, self.network.update(loss, max_grad_norm, self._batches)

    @torch.no_grad()
    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> int:
        (q_values,) = as_table(self._model(self._batch([obs])))
        self.n_actions = len(q_values)
        return best_legal(q_values.float().numpy(), legal)

    def copy_to_target(self) -> None:
        follow(self._target, self._model, keep=0)


def as_table(output: Any) -> Any:
    """Values [B, actions], from a model that may or may not end in a head."""
    return getattr(output, "q_values", output)
