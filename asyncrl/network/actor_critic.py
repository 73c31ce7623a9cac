"""One interface to a policy-and-value model, on either backend."""

import abc
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from asyncrl.kernels.actor_critic import actor_critic_gradient
from asyncrl.kernels.gaussian import gaussian_action, gaussian_gradient
from asyncrl.kernels.jit import Floats
from asyncrl.losses.actor_critic import LossWeights
from asyncrl.masks import NEVER, Legal, stacked
from asyncrl.network.backend import (
    Backend,
    CompiledBackend,
    EagerBackend,
    Parts,
    for_env,
    keep_legal,
    normal_noise,
    restrict,
    sample,
)
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.network.tape import Tape
from asyncrl.policies import (
    BoundedGaussianHead,
    GaussianHeadWithDiagonalCovariance,
    SoftmaxCategoricalHead,
)


class ActorCritic(Backend):
    """A rollout is `begin`, `act` for each step, `values`, and `learn`."""

    @abc.abstractmethod
    def act(self, obs: Any, legal: Legal = None) -> Any:
        """Sample an action, and record the step."""

    @abc.abstractmethod
    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        """The value of each recorded step, then that of `last_obs`, or 0 if it is terminal."""

    @abc.abstractmethod
    def learn(
        self,
        advantages: list[float],
        weights: LossWeights,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[float, str | None]:
        """Update the shared model, unless something is not finite.

        Returns the mean entropy, and what was not finite, if anything.
        """


def compile_actor_critic(agent: Parts) -> "CompiledActorCritic":
    plan = Plan(agent.model)
    for head, backend in [
        (SoftmaxCategoricalHead, CompiledActorCritic),
        (BoundedGaussianHead, CompiledGaussianActorCritic),
        (GaussianHeadWithDiagonalCovariance, CompiledGaussianActorCritic),
    ]:
        if plan.has_outputs(head, None) and plan.layer(plan.outputs[1]).channels == 1:
            return backend(agent, plan)
    raise NotCompilableError("the outputs are not a softmax or Gaussian policy and one value")


class CompiledActorCritic(CompiledBackend, ActorCritic):
    def __init__(self, agent: Parts, plan: Plan) -> None:
        super().__init__(agent, plan)
        self._draws: list[Any] = []

    def act(self, obs: Any, legal: Legal = None) -> Any:
        action = self._choose(self.network.forward(self._phi(obs)), random.random(), legal)
        self._draws.append(action)
        return action

    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        if not terminated:
            self.network.forward(self._phi(last_obs))
        values = self.network.outputs[1][: self.network.steps, 0].tolist()
        return [*values, 0.0] if terminated else values

    def learn(
        self,
        advantages: list[float],
        weights: LossWeights,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[float, str | None]:
        entropy = self.differentiate(advantages, weights)
        if measure and math.isfinite(entropy):
            self.last_loss = self._loss_per_step(advantages, weights, entropy)
        self._draws = []
        return entropy, self.network.update(len(advantages), max_grad_norm)

    def begin(self, memory: Any = None) -> None:
        super().begin(memory)
        self._draws = []

    def replay(self, obs: Any, action: Any, legal: Legal) -> None:
        """Record a step whose action is settled."""
        t = self.network.forward(self._phi(obs))
        if legal is not None:
            self.network.outputs[0][t, : self.n_actions][~legal] = NEVER
        self._draws.append(action)

    def differentiate(self, advantages: list[float], weights: LossWeights) -> float:
        """Fill the network's `output_grads`, and return the mean entropy."""
        floats = float(weights.policy), float(weights.entropy), float(weights.value)
        with np.errstate(over="ignore"):  # An overflow shows in the norm.
            return self._differentiate(advantages, floats)

    @np.errstate(all="ignore")
    def _loss_per_step(
        self, advantages: list[float], weights: LossWeights, entropy: float
    ) -> float:
        """The kernels have only the gradient of `actor_critic_loss`."""
        a = np.array(advantages)
        total = 0.5 * weights.value * (a @ a) - weights.policy * (a @ self.log_probs())
        return float(total / len(a) - weights.entropy * entropy)

    def log_probs(self) -> Floats:
        steps = len(self._draws)
        logits = self.network.outputs[0][:steps, : self.n_actions]
        return logits[np.arange(steps), self._draws] - np.logaddexp.reduce(logits, axis=1)

    def _differentiate(self, advantages: list[float], weights: tuple[float, float, float]) -> float:
        logits, taken = self.network.outputs[0], np.array([self._draws, advantages], np.float32)
        grads = self.network.output_grads
        return actor_critic_gradient(logits, self.n_actions, taken, weights, *grads)


class CompiledGaussianActorCritic(CompiledActorCritic):
    def __init__(self, agent: Parts, plan: Plan) -> None:
        head, width = plan.outputs[0].head, plan.layer(plan.outputs[0]).channels
        if type(head) is not BoundedGaussianHead:
            head = BoundedGaussianHead([-np.inf] * (width // 2), np.inf, min_variance=0)
        self._constants, self._size = head.constants.numpy().copy(), head.constants.shape[1]
        if width != 2 * self._size:
            raise NotCompilableError("the Gaussian head does not fit its input")
        super().__init__(agent, plan)

    def act(self, obs: Any, legal: Legal = None) -> Any:
        t = self.network.forward(self._phi(obs))
        self._draws.append(normal_noise(self._size))
        return self._action(t, self._draws[-1])

    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> Any:
        noise = np.zeros(self._size, np.float32) if deterministic else normal_noise(self._size)
        return self._action(self.network.play(self._phi(obs)), noise)

    def log_probs(self) -> Floats:
        (_, unit, _, floor), noise = self._constants, np.array(self._draws)
        raw = self.network.outputs[0][: len(noise), self._size : 2 * self._size]
        variance = (np.logaddexp(0, raw) + floor) * unit**2
        return -0.5 * (noise**2 + np.log(2 * np.pi * variance)).sum(1)

    def replay(self, obs: Any, action: Any, legal: Legal) -> None:
        t, (centre, unit, bounded, floor) = self.network.forward(self._phi(obs)), self._constants
        mean, raw = self.network.outputs[0][t, : 2 * self._size].reshape(2, -1)
        offset = (action - centre) / unit - np.where(bounded, np.tanh(mean), mean)
        self._draws.append(offset / np.sqrt(np.logaddexp(0, raw) + floor))

    def _action(self, t: int, noise: Floats) -> Floats:
        return gaussian_action(self.network.outputs[0], t, noise, self._constants)

    def _differentiate(self, advantages: list[float], weights: tuple[float, float, float]) -> float:
        known = np.array(self._draws), self._constants, np.array(advantages, np.float32), weights
        return gaussian_gradient(self.network.outputs[0], *known, *self.network.output_grads)


class EagerActorCritic(EagerBackend, ActorCritic):
    def __init__(
        self, agent: Parts, loss: Callable[[Tensor, Tensor, Tensor, Tensor, LossWeights], Tensor]
    ) -> None:
        super().__init__(agent)
        self._loss, self._tape = loss, Tape(agent.model)
        self._batches: list[Any] = []
        self._actions: list[Tensor] = []
        self._outputs: list[tuple[Distribution, Tensor]] = []
        self._masks: list[Legal] = []

    def act(self, obs: Any, legal: Legal = None) -> Any:
        batch, is_pure = self._batch([obs]), self.network.is_pure
        with torch.set_grad_enabled(not is_pure), self.network.local_weights():
            if is_pure:
                policy, value = self._tape.record(batch)
            else:
                (policy, value), self._memory = self._run(self._model, batch, self._memory)
            policy = restrict(policy, legal)
        self._batches.append(batch)
        self._masks.append(legal)
        self._outputs.append((policy, value))
        self._actions.append(keep_legal(sample(policy), legal))
        return for_env(self._actions[-1])

    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        values = [value.item() for _, value in self._outputs]
        if terminated:
            return [*values, 0.0]
        self._batches.append(self._batch([last_obs]))
        with torch.no_grad(), self.network.local_weights():
            (_, last_value), _ = self._run(self._model, self._batches[-1], self._memory)
        return [*values, last_value.item()]

    @torch.enable_grad()
    def learn(
        self,
        advantages: list[float],
        weights: LossWeights,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[float, str | None]:
        batches, outputs, actions = self._batches, self._outputs, self._actions
        legal = stacked(self._masks)
        self._batches, self._actions, self._outputs, self._masks = [], [], [], []
        with self.network.local_weights():  # An overridden loss may use the parameters too.
            if self.network.is_pure:
                policy, value = self._tape.replay(torch.cat(batches[: len(actions)]))
                outputs, actions = [(restrict(policy, legal), value)], [torch.cat(actions)]
            log_probs = torch.cat(
                [p.log_prob(a) for (p, _), a in zip(outputs, actions, strict=True)]
            )
            entropies = torch.cat([policy.entropy() for policy, _ in outputs])
            values = torch.cat([value.reshape(-1) for _, value in outputs])
            loss = self._loss(log_probs, entropies, values, values.new_tensor(advantages), weights)
        if measure:
            self.last_loss = loss.item() / len(advantages)
        return entropies.mean().item(), self.network.update(loss, max_grad_norm, batches)
