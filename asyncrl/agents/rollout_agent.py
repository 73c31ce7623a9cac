"""What the asynchronous agents have in common: they act for a rollout, and then learn from it."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.agent import Agent
from asyncrl.agents.fit import batch_norms_of, refusing_lone_values, run_once
from asyncrl.checks import real_number, whole_number
from asyncrl.masks import Legal, legal_next, legal_now
from asyncrl.network.backend import Backend, run_sequence
from asyncrl.network.choice import BackendChoice
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.warm_up import warm_up
from asyncrl.nn import InputNormalization, Recurrent, RunningNormalization
from asyncrl.replay_buffers.episode import Episode
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import is_finite

_Backend = TypeVar("_Backend", bound=Backend)


class RolloutAgent(Agent, Generic[_Backend]):
    """A rollout ends after `t_max` steps, or with its episode.

    A subclass gives `_act` and `_learn`, which use the backend in `_learner`.
    """

    _gradient_sum: GradientSum | None = None  # Set in synchronous training.
    _learner: _Backend
    _rewards: list[float]
    _last_legal: Legal = None  # At the observation that the rollout has reached.
    _inputs: list[Any]  # For a running normalisation.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        phi: Callable[[Any], Any],
        max_grad_norm: float | None,
        recurrent: bool,
        batch_states: Callable[..., Any],
        backend: str,
    ) -> None:
        if max_grad_norm is not None:
            real_number("max_grad_norm", max_grad_norm)
        if isinstance(model, Recurrent) and not recurrent:
            raise ValueError(
                "The model is recurrent; give it to A3C, ACER or IMPALA with recurrent=True."
            )
        if recurrent and type(model) is nn.Sequential:
            raise ValueError("recurrent is True; build the model with RecurrentSequential.")
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self.t_max = whole_number("t_max", t_max)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.phi, self.batch_states, self.recurrent = phi, batch_states, bool(recurrent)
        self.t = 0
        self._choice: BackendChoice[_Backend] = BackendChoice(backend)
        self._forget_rollout()
        self._backend()  # Refuses now, if the backend that was asked for cannot run this model.
        find_normalization(model)

    @abc.abstractmethod
    def _act(self, obs: Any, legal: Legal) -> Any:
        """Choose a training action, and record what `_learn` needs of this step."""

    @abc.abstractmethod
    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        """Update from the rollout. Returns False if it was dropped for a non-finite value."""

    @abc.abstractmethod
    def _compiled_backend(self) -> _Backend: ...

    @abc.abstractmethod
    def _torch_backend(self) -> _Backend: ...

    @abc.abstractmethod
    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        """Raise MisfitError unless this output, for a batch of one, can play these actions."""

    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        legal = legal_now(info) if info else None
        if not self.training:
            return self._play(obs, legal)
        if not self._rewards:
            self._begin_rollout(obs)
        if self._normalization is not None and self._outbox is None:
            self._inputs.append(np.array(self.phi(obs)))
        return self._act(obs, legal)

    def observe(
        self,
        obs: Any,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        if not self.training:
            if self.recurrent and (done or reset):
                self._backend().begin()
            return
        self.t += 1
        self._rewards.append(float(reward))
        self._last_legal = legal_next(info) if info else None
        if done or reset or len(self._rewards) >= self._learner.t_max:
            self._end_rollout(obs, done, reset)

    @property
    def backend(self) -> str:
        """The backend in use: "compiled" or "torch"."""
        return self._backend().name

    @property
    def shared_model(self) -> nn.Module:
        """PFRL's name for `model`, which here always holds the shared weights."""
        return self.model

    def _play(self, obs: Any, legal: Legal) -> Any:
        return self._backend().play(obs, self.deterministic, legal)

    def _begin_rollout(self, obs: Any) -> None:
        if not self.t and (norms := batch_norms_of(self.model)):  # For a loop without the trainer.
            with refusing_lone_values(norms), self.eval_mode(), torch.no_grad():
                self._run_model(obs)
        learner = self._take_backend()
        self._first_memory = learner.memories.pop(self._env_index, None)
        self._version = self._outbox.version if self._outbox else 0
        learner.begin(self._first_memory)

    def _take_backend(self) -> _Backend:
        learner = self._backend()
        if learner is not vars(self).get("_learner"):
            self._learner, self._normalization = learner, find_normalization(self.model)
        return learner

    def _as_rollout(self, steps: Episode, reset: bool) -> Rollout:
        return Rollout(steps, self._env_index, reset, self._version, self._first_memory)

    def _admit(self, rollout: Rollout) -> bool:
        """Whether an actor's rollout is finite. If so, it counts toward any normalisation."""
        steps = rollout.steps
        seen = [x.frames[: -1 if steps.terminated else None] for x in steps.tracks]
        if not is_finite([steps.rewards, steps.behaviour, *seen]):
            self._note_update(blame(steps.rewards.tolist(), seen, "model output"))
            return False
        self._take_backend()
        if self._normalization is not None and not self._inputs:  # Or this process has acted.
            self._normalization.update([self.phi(steps.observation(t)) for t in range(len(steps))])
        return True

    def _end_rollout(self, last_obs: Any, done: bool = False, reset: bool = False) -> None:
        rewards, self._rewards = self._rewards, []
        memory = self._learner.memory() if self.recurrent and not (done or reset) else None
        if self._learn(rewards, last_obs, done, reset) and memory is not None:
            self._learner.memories[self._env_index] = memory
        if (normalization := self._normalization) is not None and self._inputs:
            inputs, self._inputs = self._inputs, []
            self._write_shared(lambda: normalization.update(inputs))

    def _add_figures(self, **figures: float) -> None:
        self._figures.add(gradient_norm=self._learner.network.gradient_norm, **figures)

    def _write_shared(self, write: Callable[[], object]) -> None:
        """Change shared state now or, in synchronous training, in this worker's turn."""
        if self._gradient_sum:
            self._gradient_sum.deferred.append(write)
        else:
            write()

    def _apply_gradient_sum(self) -> None:
        assert self._gradient_sum
        self._backend().network.apply(self._gradient_sum, self.max_grad_norm)
        self._gradient_sum.total.zero_()

    def _backend(self) -> _Backend:
        backend = self._choice.current(self)
        backend.network.gradient_sum = self._gradient_sum
        return backend

    def _backend_settings(self) -> tuple[Any, ...]:
        return self.t_max, self.recurrent, self._gradient_sum

    def _models(self) -> list[nn.Module]:
        return [self.model, *(getattr(self, name) for name in self._model_copies)]

    def _replaced_method(self) -> str | None:
        """The name of a method that the user has overridden, and that the kernels would skip."""
        return None

    def _warm_up(self, synchronous: bool) -> str:
        backend = self._backend()
        warm_up(backend, synchronous)
        return f"Using the {backend.name} backend: {self._choice.reason}."

    def _check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        with refusing_lone_values(batch_norms_of(self.model)), self.eval_mode(), torch.no_grad():
            self._check_output(run_once(lambda: self._run_model(obs)), action_space)

    def _run_model(self, obs: Any) -> Any:
        batch = self.batch_states([obs], torch.device("cpu"), self.phi)
        return run_sequence(self.model, batch, None, 1)[0] if self.recurrent else self.model(batch)

    def _forget_rollout(self) -> None:
        self._rewards, self._inputs = [], []
        self._choice = BackendChoice(self._choice.requested)
        vars(self).pop("_learner", None)

    def _is_mid_rollout(self) -> bool:
        return bool(self._rewards)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts between rollouts, and builds its own backend."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _gradient_sum=None, _outbox=None)
        twin._forget_rollout()
        return vars(twin)


def copy_of(model: nn.Module) -> nn.Module:
    """A target or average network. It has its own weights, and the model's normalisation."""
    shared = {id(x): x for x in model.modules() if isinstance(x, InputNormalization)}
    return copy.deepcopy(model, shared)


def blame(rewards: list[float], observations: list[Any], otherwise: str) -> str:
    """The first source of a non-finite update."""
    if not is_finite(rewards):
        return "reward"
    return otherwise if is_finite(observations) else "observation"


def running_mean(mean: float, value: float, decay: float, steps: int) -> float:
    return mean + (1 - decay**steps) * (value - mean)


def find_normalization(model: nn.Module) -> RunningNormalization | None:
    first = model
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    if any(isinstance(x, RunningNormalization) and x is not first for x in model.modules()):
        raise ValueError("RunningNormalization is inside the model; make it the first layer.")
    return first if isinstance(first, RunningNormalization) else None
