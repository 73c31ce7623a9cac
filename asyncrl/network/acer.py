"""One interface to an ACER model and its average, on either backend."""

import abc
import math
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from asyncrl.kernels.acer import acer_gradient
from asyncrl.kernels.jit import Floats
from asyncrl.losses.acer import (
    AcerSettings,
    AcerStatistics,
    discrete_acer_loss,
    gaussian,
    gaussian_acer_loss,
)
from asyncrl.masks import NEVER, Legal, require_width
from asyncrl.network.backend import (
    Backend,
    CompiledBackend,
    EagerBackend,
    Parts,
    for_env,
    keep_legal,
    restrict,
    sample,
)
from asyncrl.network.compiled_model import CompiledModel
from asyncrl.network.eager import follow
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.q_functions import DiscreteActionValueHead
from asyncrl.replay_buffers.episode import Window


class AcerBackend(Backend):
    """An update is `begin`, `act` for each step unless it is a replay, and `learn`."""

    @abc.abstractmethod
    def act(self, obs: Any, legal: Legal = None) -> tuple[Any, Floats]:
        """Sample an action. Also returns the policy's logits, or its means and deviations."""

    @abc.abstractmethod
    def learn(
        self,
        window: Window,
        settings: AcerSettings,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[AcerStatistics, str | None]:
        """Update the shared model, or else name what was not finite.

        What it can `measure` is Q's loss. The trust region gives the policy only a gradient.
        """

    @abc.abstractmethod
    def move_average(self, keep: float) -> None:
        """Average weights = keep * themselves + (1 - keep) * the model's."""


class CompiledAcer(CompiledBackend, AcerBackend):
    def __init__(self, agent: Parts, average_model: nn.Module) -> None:
        plan, average_plan = Plan(agent.model), Plan(average_model)
        fits = plan.has_outputs(SoftmaxCategoricalHead, DiscreteActionValueHead)
        if not fits or len({plan.layer(x).channels for x in plan.outputs}) != 1:
            raise NotCompilableError("the outputs are not a softmax policy and its action values")
        plan.require_same_layout(average_plan)
        super().__init__(agent, plan)
        self._average = CompiledModel(average_plan, agent.t_max + 1, agent._moves)
        self._on_policy = np.zeros((0, self.n_actions), np.float32)

    def begin(self, memory: Any = None) -> None:
        for model, state in zip((self.network, self._average), memory or (None, None), strict=True):
            model.begin(state)

    def memory(self) -> Any:
        return self.network.memory(), self._average.memory()

    def act(self, obs: Any, legal: Legal = None) -> tuple[int, Floats]:
        features = self._phi(obs)
        t, _ = self.network.forward(features), self._average.forward(features)
        action = self._choose(t, random.random(), legal)
        return action, self.network.outputs[0][t, : self.n_actions].copy()

    def learn(
        self,
        window: Window,
        settings: AcerSettings,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[AcerStatistics, str | None]:
        network, steps = self.network, len(window.rewards)
        for obs in window.observations[network.steps : steps + (not window.terminated)]:
            features = self._phi(obs)
            if network.forward(features) < steps and settings.delta < math.inf:
                self._average.forward(features)
        behaviour = self._on_policy if window.behaviour is None else window.behaviour
        self._check_bounds(window, behaviour)
        with np.errstate(over="ignore"):  # An overflow shows in the norm.
            taken = np.array([window.actions, window.rewards], np.float32)
        logits, q_values = network.outputs
        average_logits = (self._average.outputs or [logits])[0]
        if window.legal is not None:
            require_width(window.legal, [self.n_actions])
            for table in (logits, average_logits):
                table[: steps + 1, : self.n_actions][~window.legal] = NEVER
        statistics = acer_gradient(
            *(logits, q_values, average_logits, behaviour, taken),
            *(not window.terminated, tuple(settings), *network.output_grads),  # type: ignore[arg-type]
        )
        if measure:
            self.last_loss = _q_loss(network.output_grads[1][:steps], steps, settings)
        return AcerStatistics(*statistics), network.update(steps, max_grad_norm)

    def move_average(self, keep: float) -> None:
        self._average.follow(self.network, keep)

    def _check_bounds(self, window: Window, behaviour: Floats) -> None:
        """The kernel checks none, and a buffer may have been filled by hand or from a file."""
        actions = window.actions.tolist()
        in_range = window.actions.ndim == 1 and 0 <= min(actions) <= max(actions) < self.n_actions
        if not in_range or behaviour.shape[1:] != (self.n_actions,):
            raise ValueError(
                f"The replay buffer holds actions {actions} with mu of shape "
                f"{behaviour.shape[1:]}, but the model has {self.n_actions} actions. "
                "Start with an empty buffer."
            )


class EagerAcer(EagerBackend, AcerBackend):
    def __init__(self, agent: Parts, average_model: nn.Module) -> None:
        super().__init__(agent)
        self._average = average_model
        self._average_memory: Any = None

    def begin(self, memory: Any = None) -> None:
        self._first_memory = memory or (None, None)
        super().begin(self._first_memory[0])
        self._average_memory = self._first_memory[1]

    def memory(self) -> Any:
        return self._memory, self._average_memory

    @torch.no_grad()
    def act(self, obs: Any, legal: Legal = None) -> tuple[Any, Floats]:
        batch = self._batch([obs])
        with self.network.local_weights():
            (policy, _, _), self._memory = self._run(self._model, batch, self._memory)
        if self._recurrent:
            _, self._average_memory = self._run(self._average, batch, self._average_memory)
        policy = restrict(policy, legal)
        return for_env(keep_legal(sample(policy), legal)), _parameters(policy)[0].float().numpy()

    @torch.enable_grad()
    def learn(
        self,
        window: Window,
        settings: AcerSettings,
        max_grad_norm: float | None,
        measure: bool = False,
    ) -> tuple[AcerStatistics, str | None]:
        steps, (memory, average_memory) = len(window.rewards), self._first_memory
        rows = steps + (not window.terminated)
        batch = self._batch(window.observations[:rows])
        with self.network.local_weights():
            (policy, q, values), _ = self._run(self._model, batch, memory, rows)
            if (legal := None if window.legal is None else window.legal[:rows]) is not None:
                policy = restrict(policy, legal)
                values = (policy.probs * q.q_values).sum(1)
            average = policy
            with torch.no_grad():
                if settings.delta < math.inf:
                    (average, _, _), _ = self._run(self._average, batch, average_memory, rows)
                average_parameters = _parameters(restrict(average, legal))[:steps].detach()
            values, actions = values.reshape(-1), torch.tensor(window.actions)
            bootstrap = 0.0 if window.terminated else values[steps].item()
            mu = None if window.behaviour is None else torch.tensor(window.behaviour)
            q_outputs: list[Tensor] = []  # The first is what Q's loss is on.
            if isinstance(policy, Categorical):
                q_outputs.append(q.q_values)
                log_mu = None if mu is None else mu.log_softmax(1)
                loss, statistics = discrete_acer_loss(
                    *(
                        _parameters(policy)[:steps],
                        q.q_values[:steps],
                        bootstrap,
                        average_parameters,
                    ),
                    *(log_mu, actions, window.rewards, settings),
                )
            else:

                def q_function(actions: Tensor) -> Tensor:  # The bootstrap row needs an action too.
                    padded = torch.cat([actions, actions[-1:]])[:rows]
                    q_outputs.append(q.evaluate_actions(padded))
                    return q_outputs[-1].reshape(-1)[:steps]

                normal = policy.base_dist
                pi = gaussian(normal.loc[:steps], normal.scale[:steps])
                loss, statistics = gaussian_acer_loss(
                    *(pi, q_function, values[:steps], bootstrap),
                    gaussian(*average_parameters.unbind(1)),
                    None if mu is None else gaussian(*mu.unbind(1)),
                    *(actions, window.rewards, settings),
                )
        if measure and q_outputs[0].requires_grad:
            (grads,) = torch.autograd.grad(loss, q_outputs[0], retain_graph=True)
            self.last_loss = _q_loss(grads.numpy(), steps, settings)
        return statistics, self.network.update(loss, max_grad_norm, [batch])

    def move_average(self, keep: float) -> None:
        follow(self._average, self._model, keep)


@np.errstate(all="ignore")
def _q_loss(q_grads: Floats, steps: int, settings: AcerSettings) -> float:
    """The mean of (Q_ret - Q)^2 / 2, from its gradient, which is all that the kernel gives."""
    return float(0.5 * np.square(q_grads / settings.q_weight).sum() / steps)


def _parameters(policy: Any) -> Tensor:
    """Log-probabilities [B, A], or means and standard deviations [B, 2, D]."""
    if isinstance(policy, Categorical):
        return policy.logits.clamp(min=-1e9)  # A mask of -inf would make 0 * inf.
    return torch.stack([policy.base_dist.loc, policy.base_dist.scale], 1)
