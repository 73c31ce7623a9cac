"""What every algorithm's backend has, on the kernels and on torch."""

import abc
import math
import random
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from asyncrl.errors import MisfitError
from asyncrl.kernels.actor_critic import choose_action
from asyncrl.kernels.jit import Floats
from asyncrl.masks import NEVER, Legal, best_legal, require_width
from asyncrl.memory.flat import Moves
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.eager import EagerNetwork
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.nn.recurrent import pack, unpack

_MODE = -1.0  # The draw that makes `choose_action` take the likeliest action.
_CPU = torch.device("cpu")


class Parts(Protocol):
    """What a backend takes from its agent."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    phi: Callable[[Any], Any]
    batch_states: Callable[..., Any]
    t_max: int
    recurrent: bool
    training: bool
    _moves: Moves


class Backend(abc.ABC):
    """A rollout is `begin`, then its steps, and then what its algorithm needs for an update.

    Attributes:
        memories: For its agent's use: each env's recurrent state between rollouts.
        last_loss: Per step, of the last `learn` that was told to `measure` it.
    """

    name: str
    network: CompiledNetwork | EagerNetwork
    last_loss = math.nan

    def __init__(self, agent: Parts) -> None:
        self.t_max, self._phi = agent.t_max, agent.phi
        self.memories: dict[int, Any] = {}

    @abc.abstractmethod
    def begin(self, memory: Any = None) -> None:
        """Start a sequence from a recurrent state. None is that of a new episode."""

    @abc.abstractmethod
    def memory(self) -> Any:
        """The recurrent state after the last step."""

    @abc.abstractmethod
    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> Any:
        """Choose an action without recording. Not for use in the middle of a rollout."""


class CompiledBackend(Backend):
    """`play` is for a model whose first output scores each action."""

    name = "compiled"
    network: CompiledNetwork

    def __init__(self, agent: Parts, plan: Plan) -> None:
        super().__init__(agent)
        if plan.is_recurrent != agent.recurrent:
            raise NotCompilableError("the model does not agree with `recurrent`")
        self.network = CompiledNetwork(plan, agent.optimizer, agent.t_max + 1, agent._moves)
        self.n_actions = plan.layer(plan.outputs[0]).channels

    def begin(self, memory: Any = None) -> None:
        self.network.begin(memory)

    def memory(self) -> Any:
        return self.network.memory()

    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> Any:
        t = self.network.play(self._phi(obs))
        return self._choose(t, _MODE if deterministic else random.random(), legal)

    def _choose(self, t: int, draw: float, legal: Legal) -> int:
        """Masks the recorded logits, so that the gradient too is that of the masked policy."""
        logits = self.network.outputs[0]
        if legal is None:
            return choose_action(logits, t, self.n_actions, draw)
        require_width(legal, [self.n_actions])
        logits[t, : self.n_actions][~legal] = NEVER
        action = choose_action(logits, t, self.n_actions, draw)
        return action if legal[action] else best_legal(logits[t, : self.n_actions], legal)


class EagerBackend(Backend):
    """`play` is for a model whose first output is a distribution."""

    name = "torch"
    network: EagerNetwork

    def __init__(self, agent: Parts) -> None:
        super().__init__(agent)
        self._model, self.network = agent.model, EagerNetwork(agent.model, agent.optimizer)
        self._batch_states, self._recurrent = agent.batch_states, agent.recurrent
        self._memory: Any = None

    def begin(self, memory: Any = None) -> None:
        self.network.start_rollout()
        self._memory = memory

    def memory(self) -> Any:
        return detached(self._memory)

    @torch.no_grad()
    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> Any:
        (policy, *_), self._memory = self._run(self._model, self._batch([obs]), self._memory)
        policy = restrict(policy, legal)
        return for_env(keep_legal(policy.mode if deterministic else sample(policy), legal))

    def _batch(self, observations: list[Any]) -> Any:
        return self._batch_states(observations, _CPU, self._phi)

    def _run(self, model: nn.Module, batch: Any, memory: Any, steps: int = 1) -> tuple[Any, Any]:
        return (
            run_sequence(model, batch, memory, steps) if self._recurrent else (model(batch), None)
        )


def run_sequence(model: nn.Module, batch: Any, memory: Any, steps: int) -> tuple[Any, Any]:
    """A recurrent model's output and new state, for a batch of consecutive steps."""
    output, memory = model(pack(batch, torch.ones(steps, dtype=torch.int64)), memory)
    return unpack(output), memory


def detached(memory: Any) -> Any:
    if isinstance(memory, tuple | list):
        return type(memory)(map(detached, memory))
    if isinstance(memory, dict):
        return {key: detached(item) for key, item in memory.items()}
    return memory.detach() if isinstance(memory, Tensor) else memory


def restrict(policy: Any, legal: Legal) -> Any:
    """The policy, given that its action is legal. `legal` may have a row for each of the batch."""
    if legal is None:
        return policy
    if isinstance(policy, Independent):
        choices = restrict(policy.base_dist, legal)
        return Independent(choices, policy.reinterpreted_batch_ndims, validate_args=False)
    if not isinstance(policy, Categorical):
        raise MisfitError(
            f"The env gives an action mask, which cannot limit a {type(policy).__name__} policy. "
            "Use SoftmaxCategoricalHead or MultiCategoricalHead."
        )
    require_width(legal, policy.logits.shape[1:])
    logits = policy.logits.masked_fill(torch.from_numpy(~legal).to(policy.logits.device), NEVER)
    return Categorical(logits=logits, validate_args=False)


def keep_legal(action: Tensor, legal: Legal) -> Tensor:
    """Rounding or a NaN can pick an action that has no probability."""
    if legal is None:
        return action
    is_legal = np.take_along_axis(legal, action[0].numpy()[..., None], -1)[..., 0]
    return action if is_legal.all() else torch.as_tensor(legal.argmax(-1))[None]


def sample(policy: Distribution) -> Tensor:
    # The first two are quicker than torch's samplers, and draw as the compiled backend does.
    if type(policy) is Independent and type(normal := policy.base_dist) is Normal:
        noise = torch.from_numpy(normal_noise(normal.loc.shape))
        return torch.addcmul(normal.loc.detach(), normal.scale.detach(), noise)
    if type(policy) is Categorical and policy.batch_shape == (1,):
        logits = policy.logits.detach().float().contiguous().numpy()
        return torch.tensor([choose_action(logits, 0, logits.shape[1], random.random())])
    try:
        return policy.sample()
    except RuntimeError:
        if policy.entropy().isfinite().all():
            raise
        return policy.mode.detach()  # A NaN reached the policy, and this update will be dropped.


def normal_noise(shape: int | tuple[int, ...]) -> Floats:
    return np.random.standard_normal(shape).astype(np.float32)


def for_env(action: Tensor) -> Any:
    action = action.nan_to_num() if action.is_floating_point() else action
    return action.item() if action.ndim == 1 else action[0].numpy().copy()
