"""Asynchronous advantage actor-critic (Mnih et al. 2016, Algorithm S3)."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from asyncrl.agents.batch_agent import BatchAgent
from asyncrl.agents.batch_rollout import BatchRollout
from asyncrl.checks import real_number
from asyncrl.losses.actor_critic import (
    ActorCriticLoss,
    LossWeights,
    actor_critic_loss,
    generalized_advantages,
)
from asyncrl.replay_buffers.episode import Window
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["A3C"]


@typed
class A3C(BatchAgent):
    """Act for up to `t_max` steps on a local copy of the model, then update the shared one.

    Args:
        model: Maps a batch of observations to (action distribution, values [B, 1]), and then
            any extra outputs for `extra_loss`.
        optimizer: Of the model's parameters; see `asyncrl.optimizers`.
        t_max: The most steps between updates.
        gamma: The discount per step.
        beta: The weight of the entropy bonus.
        phi: Turns an observation into the model's input.
        pi_loss_coef, v_loss_coef: The weights of the policy and value losses.
        keep_loss_scale_same: Scale a rollout of n < t_max steps by t_max / n.
        normalize_grad_by_t_max: Divide a rollout's loss by its length.
        act_deterministically: In evaluation, take the likeliest action, or draw one. None: the
            way that evaluations find to score higher.
        max_grad_norm: Clip the gradient to this L2 norm.
        recurrent: The model takes and returns a state, as `RecurrentSequential` does.
        average_entropy_decay, average_value_decay: Per step, for the statistics.
        batch_states: Called as (observations, device, phi) to make the model's input.
        gae_lambda: 1 gives the paper's n-step returns; less trades variance for bias.
        batch_envs: Act for all of a worker's envs in one call, and update once from `t_max` steps
            of each. A vector env is played so in any case.
        scale_rewards: Divide rewards by the running spread of the returns, `reward_unit`.
        backend: "compiled", "torch", or "auto" to compile whatever the kernels can run.
    """

    hyperparameters = (
        *("t_max", "gamma", "gae_lambda", "beta", "pi_loss_coef", "v_loss_coef", "max_grad_norm"),
        *("keep_loss_scale_same", "normalize_grad_by_t_max", "act_deterministically"),
        *("batch_envs", "scale_rewards"),
    )
    _loss_class = ActorCriticLoss

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        beta: float = 0.01,
        *,
        phi: Callable[[Any], Any] = identity,
        pi_loss_coef: float = 1.0,
        v_loss_coef: float = 0.5,
        keep_loss_scale_same: bool = False,
        normalize_grad_by_t_max: bool = False,
        act_deterministically: bool | None = False,
        max_grad_norm: float | None = None,
        recurrent: bool = False,
        average_entropy_decay: float = 0.999,
        average_value_decay: float = 0.999,
        batch_states: Callable[..., Any] = batch_states,
        gae_lambda: float = 1.0,
        batch_envs: bool = False,
        scale_rewards: bool = False,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        self.gae_lambda = real_number("gae_lambda", gae_lambda, 0, 1)
        self.beta = real_number("beta", beta, -math.inf)
        self.pi_loss_coef = real_number("pi_loss_coef", pi_loss_coef)
        self.v_loss_coef = real_number("v_loss_coef", v_loss_coef)
        self.keep_loss_scale_same = keep_loss_scale_same
        self.normalize_grad_by_t_max = normalize_grad_by_t_max
        self.act_deterministically = act_deterministically
        self.average_entropy_decay = real_number("average_entropy_decay", average_entropy_decay)
        self.average_value_decay = real_number("average_value_decay", average_value_decay)
        self.scale_rewards = scale_rewards
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )
        self.batch_envs = batch_envs
        if batch_envs and (reason := self.why_not_batched()):
            raise ValueError(f"batch_envs is True, but {reason}; leave it out.")

    def _learn(self, rollout: Window, reset: bool) -> bool:
        network, steps = self._networks.main, len(rollout.rewards)
        if not rollout.terminated:
            network.step(rollout.observations[-1])
        values = [*network.values().tolist(), 0.0][: steps + 1]
        advantages = generalized_advantages(rollout.rewards, values, self.gamma, self.gae_lambda)
        scale, weights = self._weights(steps)
        loss = ActorCriticLoss(rollout.actions, advantages, weights, formula=self._own_loss)
        return self._update(self._with_extra_loss(loss, scale, [(0, rollout)]), rollout)

    def _learn_batch(self, rollout: BatchRollout) -> bool:
        """The same loss, as a mean over the envs."""
        advantages = rollout.advantages(self.gamma, self.gae_lambda)
        if self.sampled_statistics.is_wanted and (spread := (advantages + rollout.values).var()):
            self.sampled_statistics.note("explained_variance", 1 - advantages.var() / spread)
        scale, weights = self._weights(rollout.length, self.env_count)
        formula = self._own_loss and rollout.by_episode(self._own_loss)
        loss = ActorCriticLoss(rollout.actions, advantages, weights, formula=formula)
        return self._update(self._with_extra_loss(loss, scale, rollout.windows()), rollout)

    def _weights(self, steps: int, envs: int = 1) -> tuple[float, LossWeights]:
        """Of the whole loss, and of its terms."""
        scale = (self.t_max / steps if self.keep_loss_scale_same else 1.0) / envs
        if self.normalize_grad_by_t_max:
            scale /= steps
        policy = scale * self.pi_loss_coef
        return scale, LossWeights(policy, policy * self.beta, scale * self.v_loss_coef)

    def loss(
        self,
        log_probs: Tensor,
        entropies: Tensor,
        values: Tensor,
        advantages: Tensor,
        weights: LossWeights,
    ) -> Tensor:
        """One rollout's loss, from tensors of shape [T]. A subclass may override it.

        `weights` has the fields `policy`, `entropy` and `value`.
        """
        return actor_critic_loss(log_probs, entropies, values, advantages, weights)

    @property
    def _own_loss(self) -> Callable[..., Tensor] | None:
        """`loss` if it is overridden. The usual one has a closed form."""
        return None if getattr(self.loss, "__func__", None) is A3C.loss else self.loss

    def _begin_rollout(self, obs: Any) -> None:
        self._keeps_observations = self._has_extra_loss  # Copying them costs time at each step.
        super()._begin_rollout(obs)
