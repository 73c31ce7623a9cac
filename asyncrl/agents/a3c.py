"""Asynchronous advantage actor-critic (Mnih et al. 2016, Algorithm S3)."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym
import torch
from torch import Tensor, nn

from asyncrl.agents.fit import check_actor_critic
from asyncrl.agents.rollout_agent import RolloutAgent, running_mean
from asyncrl.checks import real_number
from asyncrl.losses.actor_critic import LossWeights, actor_critic_loss, generalized_advantages
from asyncrl.masks import Legal
from asyncrl.network.actor_critic import ActorCritic, EagerActorCritic, compile_actor_critic
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["A3C"]


@typed
class A3C(RolloutAgent[ActorCritic]):
    """Act for up to `t_max` steps on a local copy of the model, then update the shared one.

    Args:
        model: Maps a batch of observations to (action distribution, values [B, 1]).
        optimizer: Of the model's parameters; see `asyncrl.optimizers`.
        t_max: The most steps between updates.
        gamma: The discount per step.
        beta: The weight of the entropy bonus.
        process_idx: Set by the trainer.
        phi: Turns an observation into the model's input.
        pi_loss_coef, v_loss_coef: The weights of the policy and value losses.
        keep_loss_scale_same: Scale a rollout of n < t_max steps by t_max / n.
        normalize_grad_by_t_max: Divide a rollout's loss by its length.
        use_average_reward: Has no effect, as in PFRL.
        act_deterministically: In evaluation, take the likeliest action, or draw one. None: the
            way that evaluations find to score higher.
        max_grad_norm: Clip the gradient to this L2 norm.
        recurrent: The model takes and returns a state, as `RecurrentSequential` does.
        average_entropy_decay, average_value_decay: Per step, for the statistics.
        batch_states: Called as (observations, device, phi) to make the model's input.
        gae_lambda: 1 gives the paper's n-step returns; less trades variance for bias.
        backend: "compiled", "torch", or "auto" to compile whatever the kernels can run.
    """

    saved_attributes = ("model", "optimizer")
    hyperparameters = (
        *("t_max", "gamma", "gae_lambda", "beta", "pi_loss_coef", "v_loss_coef", "max_grad_norm"),
        *("keep_loss_scale_same", "normalize_grad_by_t_max", "act_deterministically"),
    )
    _figure_names = ("loss", "entropy", "gradient_norm", "mean_value")

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        beta: float = 0.01,
        process_idx: int = 0,
        phi: Callable[[Any], Any] = identity,
        pi_loss_coef: float = 1.0,
        v_loss_coef: float = 0.5,
        keep_loss_scale_same: bool = False,
        normalize_grad_by_t_max: bool = False,
        use_average_reward: bool = False,
        act_deterministically: bool | None = False,
        max_grad_norm: float | None = None,
        recurrent: bool = False,
        average_entropy_decay: float = 0.999,
        average_value_decay: float = 0.999,
        batch_states: Callable[..., Any] = batch_states,
        *,
        gae_lambda: float = 1.0,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        if use_average_reward:
            warnings.warn("use_average_reward has no effect.", stacklevel=2)
        self.gae_lambda = real_number("gae_lambda", gae_lambda, 0, 1)
        self.beta = real_number("beta", beta, -math.inf)
        self.pi_loss_coef = real_number("pi_loss_coef", pi_loss_coef)
        self.v_loss_coef = real_number("v_loss_coef", v_loss_coef)
        self.keep_loss_scale_same = keep_loss_scale_same
        self.normalize_grad_by_t_max = normalize_grad_by_t_max
        self.act_deterministically = act_deterministically
        self.process_idx = process_idx
        self.average_entropy_decay = real_number("average_entropy_decay", average_entropy_decay)
        self.average_value_decay = real_number("average_value_decay", average_value_decay)
        self.average_entropy = self.average_value = 0.0
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    def _act(self, obs: Any, legal: Legal) -> Any:
        return self._learner.act(obs, legal)

    def _learn(self, rewards: list[float], last_obs: Any, done: bool, reset: bool) -> bool:
        values = self._learner.values(last_obs, terminated=done)
        advantages = generalized_advantages(rewards, values, self.gamma, self.gae_lambda)

        steps = len(rewards)
        scale = self.t_max / steps if self.keep_loss_scale_same else 1.0
        if self.normalize_grad_by_t_max:
            scale /= steps
        policy_scale = scale * self.pi_loss_coef
        weights = LossWeights(policy_scale, policy_scale * self.beta, scale * self.v_loss_coef)
        measure = self._figures.is_wanted
        entropy, problem = self._learner.learn(advantages, weights, self.max_grad_norm, measure)
        self._note_update(problem if math.isfinite(sum(rewards)) else "reward")
        if problem:
            return False

        value, decay = sum(values[:-1]) / steps, self.average_entropy_decay
        self.average_value = running_mean(
            self.average_value, value, self.average_value_decay, steps
        )
        self.average_entropy = running_mean(self.average_entropy, entropy, decay, steps)
        if measure:
            self._add_figures(loss=self._learner.last_loss, entropy=entropy, mean_value=value)
        return True

    def loss(
        self,
        log_probs: Tensor,
        entropies: Tensor,
        values: Tensor,
        advantages: Tensor,
        weights: LossWeights,
    ) -> Tensor:
        """One rollout's loss, from tensors of shape [T]. An override runs on the torch backend.

        `weights` has the fields `policy`, `entropy` and `value`.
        """
        return actor_critic_loss(log_probs, entropies, values, advantages, weights)

    def get_statistics(self) -> list[tuple[str, float]]:
        return [("average_value", self.average_value), ("average_entropy", self.average_entropy)]

    def _compiled_backend(self) -> ActorCritic:
        return compile_actor_critic(self)

    def _torch_backend(self) -> ActorCritic:
        return EagerActorCritic(self, lambda *terms: self.loss(*terms))

    def _replaced_method(self) -> str | None:
        return None if getattr(self.loss, "__func__", None) is A3C.loss else "loss"

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        check_actor_critic(output, action_space)
