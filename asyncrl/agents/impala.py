"""Importance weighted actor-learner architecture (Espeholt et al. 2018)."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from asyncrl.agents.actor_critic_agent import ActorCriticAgent
from asyncrl.checks import nearest_count, real_number, whole_number
from asyncrl.losses.actor_critic import ActorCriticLoss, LossWeights
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.vtrace import VTraceSettings, vtrace
from asyncrl.masks import Legal, stacked
from asyncrl.network.device import find_device
from asyncrl.replay_buffers.episode import Window
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import is_finite
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["IMPALA"]


@typed
class IMPALA(ActorCriticAgent):
    """Actors play rollouts on weights that lag, and one learner corrects for that by V-trace.

    `train_agent_async` runs it as actors and a learner, on one machine or on Ray. In one process
    it is both.

    Args:
        model, optimizer, t_max, gamma, beta, phi, v_loss_coef, max_grad_norm, recurrent,
            act_deterministically, batch_states, scale_rewards, backend: As for `A3C`.
        batch_size: Rollouts in an update. Its loss is their mean, and a rollout's is a sum.
        rho_bar, c_bar: The limits of the importance weights, on a step's error and on the trace.
        trace_lambda: 1 gives the paper's targets; less trades variance for bias.
        gpu: The number of a GPU to learn on. None or -1: the CPU. Acting stays on the CPU.
    """

    hyperparameters = (
        *("t_max", "gamma", "batch_size", "beta", "v_loss_coef", "max_grad_norm"),
        *("rho_bar", "c_bar", "trace_lambda", "act_deterministically"),
        "scale_rewards",
    )
    needs_learner = can_act_remotely = True
    _loss_class = ActorCriticLoss
    _keeps_observations = _stores_rollouts = True
    _batch: list[Rollout]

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
        scale_rewards: bool = False,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1, 2**16)
        self.beta = real_number("beta", beta, -math.inf)
        self.v_loss_coef = real_number("v_loss_coef", v_loss_coef)
        self.rho_bar, self.c_bar = real_number("rho_bar", rho_bar), real_number("c_bar", c_bar)
        self.trace_lambda = real_number("trace_lambda", trace_lambda, 0, 1)
        self.act_deterministically, self.device = act_deterministically, find_device(gpu)
        self.scale_rewards = scale_rewards
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    # The actor.

    def _act(self, obs: Any, legal: Legal) -> Any:
        network = self._networks.main
        network.step(obs, legal, for_update=False)
        return network.sample()

    def _learn(self, rollout: Window, reset: bool) -> bool:
        log_probs = self._networks.main.log_probs(rollout.actions)
        send = self.absorb_rollout if self._outbox is None else self._outbox.send
        send(self._packed(rollout, log_probs, reset))
        return is_finite([log_probs])

    # The learner.

    def absorb_rollout(self, rollout: Rollout) -> int:
        if not self._admit(rollout):
            return 0
        self._batch.append(rollout)
        if len(self._batch) < nearest_count(self.batch_size):
            return 0
        batch, share = self._batch, 1 / len(self._batch)
        weights = LossWeights(
            policy=share, entropy=share * self.beta, value=share * self.v_loss_coef
        )
        groups = [batch] if self._networks.learner.joins_rollouts else [[x] for x in batch]
        try:
            for group in groups:
                if not self._update(self._loss(group, weights), accumulate=group is not groups[-1]):
                    break
        finally:
            self._batch = []
        self._publish(everything=False)
        return 1

    def _loss(self, group: list[Rollout], weights: LossWeights) -> Loss:
        """Run the learner on the rollouts, end to end, and correct their targets by V-trace."""
        network, episodes = self._networks.learner, [rollout.steps for rollout in group]
        rows = [(x, t) for x in episodes for t in range(len(x) + (not x.terminated))]
        legal = stacked([None if x.legal is None else x.legal[t] for x, t in rows])
        network.begin(group[0].memory)
        network.unroll([x.observation(t) for x, t in rows], legal)

        steps = [i for i, (x, t) in enumerate(rows) if t < len(x)]
        # A row that only bootstraps repeats the last action, and counts for nothing.
        actions = np.array([x.actions[min(t, len(x) - 1)] for x, t in rows[: steps[-1] + 1]])
        log_probs, values = network.log_probs(actions), network.values().tolist()
        settings = VTraceSettings(self.gamma, self.rho_bar, self.c_bar, self.trace_lambda)
        unit = self.reward_unit
        errors: list[float] = []
        advantages: list[float] = []
        starts: list[int] = []
        for x in episodes:
            starts.append(start := steps[len(errors)])
            stop = start + len(x)
            log_ratios = (log_probs[start:stop] - x.behaviour).tolist()
            own_values = [*values[start:stop], 0.0 if x.terminated else values[stop]]
            own_errors, own_advantages = vtrace(
                log_ratios, (x.rewards / unit).tolist(), own_values, settings
            )
            errors += own_errors
            advantages += own_advantages
        loss = ActorCriticLoss(actions, advantages, weights, errors, steps)
        windows = (x.window(0, len(x)) for x in episodes)
        return self._with_extra_loss(loss, 1 / len(self._batch), zip(starts, windows, strict=True))

    def _record(self, statistics: LossStatistics, steps: int, averages: Collection[str]) -> None:
        if "loss" in statistics:  # Its weights hold the mean over the batch.
            statistics["loss"] *= len(self._batch)
        super()._record(statistics, steps, averages)

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._batch = []
