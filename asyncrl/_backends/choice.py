"""Choose a backend for an agent, and choose again whenever its user changes a part."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl._backends import rules
from asyncrl._backends.actor_critic import ActorCritic, CompiledActorCritic, EagerActorCritic
from asyncrl._backends.plan import ModelWatch, NotCompilableError
from asyncrl._losses.actor_critic import LossWeights
from asyncrl._memory.flat import Moves
from asyncrl.nn import Branched
from asyncrl.optimizers import SharedAdam
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.utils import batch_states

_CPU = torch.device("cpu")


class Parts(Protocol):
    """What a backend takes from its agent."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    phi: Callable[[Any], Any]
    batch_states: Callable[..., Any]
    t_max: int
    training: bool
    _moves: Moves

    def loss(
        self,
        log_probs: Tensor,
        entropies: Tensor,
        values: Tensor,
        advantages: Tensor,
        weights: LossWeights,
    ) -> Tensor: ...


class ActorCriticChoice:
    _watch: ModelWatch

    def __init__(self, requested: str) -> None:
        if requested not in ("auto", "torch", "compiled"):
            raise ValueError(f"backend is {requested!r}; use 'auto', 'torch' or 'compiled'.")
        self.requested, self._reason = requested, ""
        self._key: tuple[Any, ...] = ()
        # Evaluation has a backend of its own, so that it leaves a paused rollout alone.
        self._backends: dict[bool, ActorCritic] = {}

    def current(self, agent: Parts, own_loss: bool) -> ActorCritic:
        """The backend for the agent as it is now, in its present mode."""
        optimizer = agent.optimizer
        key = (agent.model, optimizer, agent.phi, agent.batch_states, agent.t_max, own_loss)
        fused = (rules.why_not_fused(optimizer), len(optimizer.param_groups))
        if (key, fused) != self._key or self._watch.changed():
            self._backends = {}
        if agent.training not in self._backends:
            self._backends[agent.training] = self._build(agent, own_loss)
            self._key, self._watch = (key, fused), ModelWatch(agent.model)
        return self._backends[agent.training]

    def warm_up(self, backend: ActorCritic) -> str:
        """Compile or load the backend's kernels, and return a line that explains the choice."""
        _exercise_kernels(compiled=backend.name == "compiled")
        return f"Using the {backend.name} backend: {self._reason}."

    def _build(self, agent: Parts, own_loss: bool) -> ActorCritic:
        trained = {p for group in agent.optimizer.param_groups for p in group["params"]}
        if trained.isdisjoint(agent.model.parameters()):
            raise ValueError("The optimizer is another model's; build it from model.parameters().")
        self._reason = "it was asked for"
        if self.requested != "torch":
            try:
                if own_loss or agent.batch_states is not batch_states:
                    raise NotCompilableError(
                        f"{'loss' if own_loss else 'batch_states'} is replaced"
                    )
                backend = CompiledActorCritic(
                    agent.model, agent.optimizer, agent.phi, agent.t_max, agent._moves
                )
            except NotCompilableError as obstacle:
                self._reason = str(obstacle)
                if self.requested == "compiled":
                    raise ValueError(
                        f"backend='compiled' cannot run this agent: {obstacle}. Use 'auto'."
                    ) from None
            else:
                self._reason = "every layer has a kernel"
                return backend
        return EagerActorCritic(
            agent.model,
            agent.optimizer,
            lambda obs: agent.batch_states([obs], _CPU, agent.phi),
            lambda *terms: agent.loss(*terms),
            agent.t_max,
        )


def _exercise_kernels(compiled: bool) -> None:
    """Kernels do not depend on a network's size, so a toy one compiles them all."""
    with torch.random.fork_rng(devices=[]):
        model = Branched(nn.Sequential(nn.Linear(1, 2), SoftmaxCategoricalHead()), nn.Linear(1, 1))
    optimizer = SharedAdam(model.parameters())
    backend: ActorCritic
    if compiled:
        backend = CompiledActorCritic(model, optimizer, np.asarray, 1)
    else:
        backend = EagerActorCritic(model, optimizer, torch.ones_like, lambda *x: x[2].sum(), 1)
    for obs in [np.ones(1, np.uint8), np.ones(1, np.float32)] if compiled else [torch.ones(1, 1)]:
        backend.act(obs)
        backend.learn([0.0], LossWeights(1, 1, 1), None)
