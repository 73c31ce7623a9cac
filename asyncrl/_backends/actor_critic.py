"""One interface to a policy-and-value model, on either backend."""

import random
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from asyncrl._backends.compiled import CompiledNetwork
from asyncrl._backends.eager import EagerNetwork
from asyncrl._backends.plan import NotCompilableError, Plan
from asyncrl._backends.replay import Tape
from asyncrl._kernels.actor_critic import actor_critic_gradient, choose_action
from asyncrl._kernels.layer import DENSE
from asyncrl._losses.actor_critic import LossWeights
from asyncrl._memory.flat import Moves

_MODE = -1.0  # The draw that makes `choose_action` take the likeliest action.


class ActorCritic(Protocol):
    """A rollout is `act` for each step, then `values`, then `learn`."""

    name: str
    t_max: int

    def act(self, obs: Any) -> Any:
        """Sample an action, and record the step."""

    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        """The value of each recorded step, then that of `last_obs`, or 0 if it is terminal."""

    def learn(
        self, advantages: list[float], weights: LossWeights, max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        """Update the shared model, unless something is not finite.

        Returns the mean entropy, and what was not finite, if anything.
        """

    def play(self, obs: Any, deterministic: bool) -> Any:
        """Choose an action without recording. Not for use in the middle of a rollout."""


class CompiledActorCritic:
    name = "compiled"

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        phi: Callable[[Any], Any],
        t_max: int,
        moves: Moves = Moves.TO_SHARED,
    ) -> None:
        plan = Plan(model)
        heads = [(x.softmax, plan.layer(x).kind) for x in plan.outputs]
        if heads != [(True, DENSE), (False, DENSE)] or plan.layer(plan.outputs[1]).channels != 1:
            raise NotCompilableError("the outputs are not a softmax policy and one value")
        self._network = CompiledNetwork(plan, optimizer, t_max + 1, moves)
        self._n_actions = plan.layer(plan.outputs[0]).channels
        self._phi, self.t_max = phi, t_max
        self._actions: list[int] = []

    def act(self, obs: Any) -> int:
        action = self._choose(obs, random.random())
        self._actions.append(action)
        return action

    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        if not terminated:
            self._network.forward(self._phi(last_obs))
        values = self._network.outputs[1][: self._network.steps, 0].tolist()
        return [*values, 0.0] if terminated else values

    def learn(
        self, advantages: list[float], weights: LossWeights, max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        network = self._network
        with np.errstate(over="ignore"):  # An overflow shows in the norm.
            taken = np.array([self._actions, advantages], np.float32)
        self._actions = []
        floats = float(weights.policy), float(weights.entropy), float(weights.value)
        entropy = actor_critic_gradient(
            network.outputs[0], self._n_actions, taken, floats, *network.output_grads
        )
        return entropy, network.update(len(advantages), max_grad_norm)

    def play(self, obs: Any, deterministic: bool) -> int:
        if self._network.steps == self._network.capacity or self._network.weights_changed():
            self._network.steps = 0
        return self._choose(obs, _MODE if deterministic else random.random())

    def _choose(self, obs: Any, draw: float) -> int:
        t = self._network.forward(self._phi(obs))
        return choose_action(self._network.outputs[0], t, self._n_actions, draw)


class EagerActorCritic:
    name = "torch"

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        make_batch: Callable[[Any], Any],
        loss: Callable[[Tensor, Tensor, Tensor, Tensor, LossWeights], Tensor],
        t_max: int,
    ) -> None:
        self._model, self._network = model, EagerNetwork(model, optimizer)
        self._make_batch, self._loss, self.t_max = make_batch, loss, t_max
        self._tape = Tape(model)
        self._batches: list[Any] = []
        self._actions: list[Tensor] = []
        self._outputs: list[tuple[Distribution, Tensor]] = []

    def act(self, obs: Any) -> Any:
        if not self._actions:
            self._network.start_rollout()
        batch = self._make_batch(obs)
        with torch.set_grad_enabled(not self._network.is_pure), self._network.local_weights():
            policy, value = (
                self._tape.record(batch) if self._network.is_pure else self._model(batch)
            )
        self._batches.append(batch)
        self._outputs.append((policy, value))
        self._actions.append(_sample(policy))
        return _for_env(self._actions[-1])

    def values(self, last_obs: Any, terminated: bool) -> list[float]:
        values = [value.item() for _, value in self._outputs]
        if terminated:
            return [*values, 0.0]
        self._batches.append(self._make_batch(last_obs))
        with torch.no_grad(), self._network.local_weights():
            return [*values, self._model(self._batches[-1])[1].item()]

    @torch.enable_grad()
    def learn(
        self, advantages: list[float], weights: LossWeights, max_grad_norm: float | None
    ) -> tuple[float, str | None]:
        batches, outputs, actions = self._batches, self._outputs, self._actions
        self._batches, self._actions, self._outputs = [], [], []
        with self._network.local_weights():  # An overridden loss may use the parameters too.
            if self._network.is_pure:
                outputs = [self._tape.replay(torch.cat(batches[: len(actions)]))]
                actions = [torch.cat(actions)]
            log_probs = torch.cat(
                [p.log_prob(a) for (p, _), a in zip(outputs, actions, strict=True)]
            )
            entropies = torch.cat([policy.entropy() for policy, _ in outputs])
            values = torch.cat([value.reshape(-1) for _, value in outputs])
            loss = self._loss(log_probs, entropies, values, values.new_tensor(advantages), weights)
        return entropies.mean().item(), self._network.update(loss, max_grad_norm, batches)

    @torch.no_grad()
    def play(self, obs: Any, deterministic: bool) -> Any:
        policy, _ = self._model(self._make_batch(obs))
        return _for_env(policy.mode if deterministic else _sample(policy))


def _sample(policy: Distribution) -> Tensor:
    if type(policy) is not Categorical or policy.batch_shape != (1,):
        return policy.sample()
    # Quicker than torch's sampler, and a seed gives the same actions on both backends.
    logits = policy.logits.detach().float().contiguous().numpy()
    return torch.tensor([choose_action(logits, 0, logits.shape[1], random.random())])


def _for_env(action: Tensor) -> Any:
    return action.item() if action.ndim == 1 else action[0].numpy().copy()
