"""What every built-in agent has: a model and an optimizer, run on the backend that suits them."""

import abc
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim

from asyncrl.agents.agent import Agent
from asyncrl.agents.reward_scale import RewardScale, RunningReturns
from asyncrl.checks import real_number
from asyncrl.losses.loss import Loss
from asyncrl.network.choice import BackendChoice, Networks
from asyncrl.network.inputs import CPU
from asyncrl.network.network import Setup
from asyncrl.network.warm_up import warm_up
from asyncrl.nn import InputNormalization, RunningNormalization
from asyncrl.optimizers.shared import BY_NAME
from asyncrl.utils.batch import batch_states, identity


class NetworkAgent(Agent):
    """The first of `model_copies`, if any, runs as the networks' `follower`."""

    saved_attributes: tuple[str, ...] = ("model", "optimizer")
    optional_parts: tuple[str, ...] = ("reward_scale",)
    device = CPU  # Of the learner.
    scale_rewards = False
    _loss_class: type[Loss] | None = None  # Its kernels are compiled before the workers start.
    _of_one_process: tuple[str, ...] = ("_outbox",)  # Attributes that a copy does without.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        phi: Callable[[Any], Any],
        batch_states: Callable[..., Any],
        recurrent: bool,
        max_grad_norm: float | None,
        backend: str,
    ) -> None:
        if hasattr(self, "extra_loss") and not hasattr(self, "_with_extra_loss"):
            raise ValueError("Only A3C, PPO, ACER and IMPALA add an extra_loss; subclass one.")
        if max_grad_norm is not None:
            real_number("max_grad_norm", max_grad_norm)
        if recurrent and type(model) is nn.Sequential:
            raise ValueError("recurrent is True; build the model with RecurrentSequential.")
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self.phi, self.batch_states, self.recurrent = phi, batch_states, bool(recurrent)
        self._choice, self.reward_scale = BackendChoice(backend), RewardScale()
        self.forget_rollout()
        self._current_networks()  # Refuses now, if the backend that was asked for will not do.

    @abc.abstractmethod
    def _setup(self) -> Setup: ...

    def _why_only_torch(self) -> str | None:
        """Names what the user has overridden, and the kernels would skip."""
        return None

    @property
    def backend(self) -> str:
        """The backend in use: "compiled" or "torch"."""
        self._current_networks()
        return self._choice.backend

    def _current_networks(self, obs: Any = None) -> Networks:
        """The model is traced on the first `obs`. Pass one before running it."""
        follower = getattr(self, self.model_copies[0]) if self.model_copies else None
        obstacle = self._why_only_torch()
        return self._choice.current(self._setup(), follower, obstacle, self._moves, obs)

    def saved_parts(self) -> dict[str, Any]:
        self.publish_state()
        scale = {"reward_scale": self.reward_scale} if self.scale_rewards else {}
        return super().saved_parts() | scale

    @property
    def reward_unit(self) -> float:
        """What rewards are divided by. The model's values, times this, are in the env's units."""
        return self.reward_scale.unit() if self.scale_rewards else 1.0

    def describe_parts(self) -> dict[str, Any]:
        names = {kind: name for name, kind in BY_NAME.items()}
        names |= {optim.Adam: "adam", optim.AdamW: "adam", optim.RMSprop: "rmsprop"}
        is_plain = len(self.optimizer.param_groups) == 1 and type(self.optimizer) in names
        name = names[type(self.optimizer)] if is_plain else ...
        objects = ["model", *["phi"] * (self.phi is not identity)]
        objects += ["batch_states"] * (self.batch_states is not batch_states)
        objects += vars(self).keys() & {"loss", "extra_loss"}
        return {"optimizer": name, **dict.fromkeys(objects, ...)}

    def publish_state(self) -> None:
        self._publish(everything=True)

    def _publish(self, everything: bool) -> None:
        if self._choice.networks is not None:
            self._choice.networks.publish(everything)

    def warm_up(self, synchronous: bool) -> str:
        if (is_compiled := self.backend == "compiled") and self._loss_class:
            self._loss_class.warm_up()
        warm_up(self.model, is_compiled, bool(self.model_copies))
        return f"Using the {self.backend} backend: {self._choice.reason}."

    def forget_rollout(self) -> None:
        self._choice = BackendChoice(self._choice.requested)
        self._returns = RunningReturns()
        vars(self).pop("_set_aside", None)
        self._normalization = find_normalization(self.model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts between rollouts, and builds its own networks."""
        self.publish_state()
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | dict.fromkeys(self._of_one_process))
        twin.forget_rollout()
        return vars(twin)


def copy_of(model: nn.Module) -> nn.Module:
    """A target or average network. It has its own weights, and the model's normalisation."""
    shared = {id(x): x for x in model.modules() if isinstance(x, InputNormalization)}
    return copy.deepcopy(model, shared)


def first_layer(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.Sequential) and len(model):
        model = model[0]
    return model


def find_normalization(model: nn.Module) -> RunningNormalization | None:
    first = first_layer(model)
    if any(isinstance(x, RunningNormalization) and x is not first for x in model.modules()):
        raise ValueError("RunningNormalization is inside the model; make it the first layer.")
    return first if isinstance(first, RunningNormalization) else None
