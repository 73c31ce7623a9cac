"""Importance weighted actor-learner architecture (Espeholt et al. 2018)."""

import math
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.fit import check_actor_critic
from asyncrl.agents.rollout_agent import RolloutAgent, running_mean
from asyncrl.checks import nearest_count, real_number, whole_number
from asyncrl.losses.actor_critic import LossWeights
from asyncrl.losses.vtrace import VTraceSettings
from asyncrl.masks import Legal
from asyncrl.network.device import find_device
from asyncrl.network.impala import CompiledImpala, EagerImpala, ImpalaBackend, Lesson
from asyncrl.replay_buffers.episode import EpisodeWriter
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import is_finite
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["IMPALA"]

_DECAY = 0.999  # Per step, for the statistics.


@typed
class IMPALA(RolloutAgent[ImpalaBackend]):
    """Actors play rollouts on weights that lag, and one learner corrects for that by V-trace.

    `train_agent_async` runs it as actors and a learner, on one machine or on Ray. In one process
    it is both.

    Args:
        model, optimizer, t_max, gamma, beta, phi, v_loss_coef, max_grad_norm, recurrent,
            act_deterministically, batch_states, backend: As for `A3C`.
        batch_size: Rollouts in an update. Its loss is their mean, and a rollout's is a sum.
        rho_bar, c_bar: The limits of the importance weights, on a step's error and on the trace.
        trace_lambda: 1 gives the paper's targets; less trades variance for bias.
        gpu: The number of a GPU to learn on. None or -1: the CPU. Acting stays on the CPU.
    """

    saved_attributes = ("model", "optimizer")
    hyperparameters = (
        *("t_max", "gamma", "batch_size", "beta", "v_loss_coef", "max_grad_norm"),
        *("rho_bar", "c_bar", "trace_lambda", "act_deterministically"),
    )
    _figure_names = ("loss", "entropy", "gradient_norm", "mean_value")
    _batch: list[Rollout]
    _writer: EpisodeWriter | None
    _taken: list[tuple[Any, Legal]]

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int = 32,
        gamma: float = 0.99,
        *,
        batch_size: int = 1,
        beta: float = 0.01,
        v_loss_coef: float = 0.5,
        rho_bar: float = 1.0,
        c_bar: float = 1.0,
        trace_lambda: float = 1.0,
        max_grad_norm: float | None = None,
        phi: Callable[[Any], Any] = identity,
        recurrent: bool = False,
        act_deterministically: bool | None = False,
        batch_states: Callable[..., Any] = batch_states,
        gpu: int | None = None,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1, 2**16)
        self.beta = real_number("beta", beta, -math.inf)
        self.v_loss_coef = real_number("v_loss_coef", v_loss_coef)
        self.rho_bar, self.c_bar = real_number("rho_bar", rho_bar), real_number("c_bar", c_bar)
        self.trace_lambda = real_number("trace_lambda", trace_lambda, 0, 1)
        self.act_deterministically, self.device = act_deterministically, find_device(gpu)
        self.average_entropy = self.average_value = 0.0
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    # The actor.

    def _act(self, obs: Any, legal: Legal) -> Any:
        if self._writer is None:
            self._writer = EpisodeWriter(obs)
        else:
            self._writer.add_observation(obs)
        self._taken.append((np.array(action := self._learner.act(obs, legal)), legal))
        return action

    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        assert self._writer is not None
        writer, (actions, masks) = self._writer, zip(*self._taken, strict=True)
        self._writer, self._taken = None, []
        writer.add_observation(last_obs)
        behaviour = self._learner.take_log_probs()
        steps = writer.finish_with(actions, rewards, behaviour, done, [*masks, self._last_legal])
        if self._outbox is None:
            self._absorb(self._as_rollout(steps, reset))
        else:
            self._outbox.send(self._as_rollout(steps, reset))
        return is_finite([steps.behaviour])

    # The learner.

    def _absorb(self, rollout: Rollout) -> int:
        if not self._admit(rollout):
            return 0
        self._batch.append(rollout)
        if len(self._batch) < nearest_count(self.batch_size):
            return 0
        batch, self._batch, backend = self._batch, [], self._backend()
        settings = VTraceSettings(self.gamma, self.rho_bar, self.c_bar, self.trace_lambda)
        weights = LossWeights(policy=1.0, entropy=self.beta, value=self.v_loss_coef)
        problem, *figures = backend.learn(batch, Lesson(settings, weights, self.max_grad_norm))
        backend.publish(everything=False)
        self._note_update(problem)
        if not problem:
            (loss, entropy, value, norm), steps = figures, sum(len(x.steps) for x in batch)
            self.average_entropy = running_mean(self.average_entropy, entropy, _DECAY, steps)
            self.average_value = running_mean(self.average_value, value, _DECAY, steps)
            if self._figures.is_wanted:
                self._figures.add(loss=loss, entropy=entropy, gradient_norm=norm, mean_value=value)
        return 1

    def get_statistics(self) -> list[tuple[str, float]]:
        return [("average_value", self.average_value), ("average_entropy", self.average_entropy)]

    def _parts(self) -> dict[str, Any]:
        self._publish()
        return super()._parts()

    def _publish(self) -> None:
        for backend in self._choice.built():
            backend.publish(everything=True)

    def _compiled_backend(self) -> ImpalaBackend:
        return CompiledImpala(self)

    def _torch_backend(self) -> ImpalaBackend:
        return EagerImpala(self)

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_actor_critic(output, action_space)

    def _forget_rollout(self) -> None:
        super()._forget_rollout()
        self._batch, self._writer, self._taken = [], None, []
