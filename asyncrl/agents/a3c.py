"""Asynchronous advantage actor-critic (Mnih et al. 2016, Algorithm S3)."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import gymnasium as gym
import torch
from torch import Tensor, nn

from asyncrl._backends.actor_critic import ActorCritic
from asyncrl._backends.choice import ActorCriticChoice
from asyncrl._checks import real_number, whole_number
from asyncrl._losses.actor_critic import LossWeights, actor_critic_loss, generalized_advantages
from asyncrl.agents._agent import Agent
from asyncrl.agents._fit import check_actor_critic
from asyncrl.utils import batch_states

__all__ = ["A3C"]


def _identity(obs: Any) -> Any:
    return obs


class A3C(Agent):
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
        act_deterministically: In evaluation, take the likeliest action.
        max_grad_norm: Clip the gradient to this L2 norm.
        recurrent: Must be False.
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

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        beta: float = 0.01,
        process_idx: int = 0,
        phi: Callable[[Any], Any] = _identity,
        pi_loss_coef: float = 1.0,
        v_loss_coef: float = 0.5,
        keep_loss_scale_same: bool = False,
        normalize_grad_by_t_max: bool = False,
        use_average_reward: bool = False,
        act_deterministically: bool = False,
        max_grad_norm: float | None = None,
        recurrent: bool = False,
        average_entropy_decay: float = 0.999,
        average_value_decay: float = 0.999,
        batch_states: Callable[..., Any] = batch_states,
        *,
        gae_lambda: float = 1.0,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        if recurrent:
            raise ValueError("recurrent=True is not supported; stack frames for memory instead.")
        if use_average_reward:
            warnings.warn("use_average_reward has no effect.", stacklevel=2)
        if max_grad_norm is not None:
            real_number("max_grad_norm", max_grad_norm)
        self.model, self.optimizer = model, optimizer
        self.t_max = whole_number("t_max", t_max)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.gae_lambda = real_number("gae_lambda", gae_lambda, 0, 1)
        self.beta = real_number("beta", beta, -math.inf)
        self.pi_loss_coef = real_number("pi_loss_coef", pi_loss_coef)
        self.v_loss_coef = real_number("v_loss_coef", v_loss_coef)
        self.keep_loss_scale_same = keep_loss_scale_same
        self.normalize_grad_by_t_max = normalize_grad_by_t_max
        self.max_grad_norm = max_grad_norm
        self.act_deterministically = act_deterministically
        self.process_idx, self.phi, self.batch_states = process_idx, phi, batch_states
        self.average_entropy_decay = real_number("average_entropy_decay", average_entropy_decay)
        self.average_value_decay = real_number("average_value_decay", average_value_decay)
        self.average_entropy = self.average_value = 0.0
        self.t = 0
        self._rewards: list[float] = []
        self._choice = ActorCriticChoice(backend)
        self._backend()  # Refuses now, if the backend that was asked for cannot run this model.

    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        if not self.training:
            return self._backend().play(obs, self.act_deterministically)
        if not self._rewards:
            self._learner = self._backend()
        return self._learner.act(obs)

    def observe(
        self,
        obs: Any,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        if not self.training:
            return
        self.t += 1
        self._rewards.append(float(reward))
        if done or reset or len(self._rewards) >= self._learner.t_max:
            self._update(obs, terminated=done)

    def _update(self, last_obs: Any, terminated: bool) -> None:
        rewards, self._rewards = self._rewards, []
        values = self._learner.values(last_obs, terminated)
        advantages = generalized_advantages(rewards, values, self.gamma, self.gae_lambda)

        steps = len(rewards)
        scale = self.t_max / steps if self.keep_loss_scale_same else 1.0
        if self.normalize_grad_by_t_max:
            scale /= steps
        policy_scale = scale * self.pi_loss_coef
        weights = LossWeights(policy_scale, policy_scale * self.beta, scale * self.v_loss_coef)
        entropy, problem = self._learner.learn(advantages, weights, self.max_grad_norm)
        self._note_update(problem if math.isfinite(sum(rewards)) else "reward")
        if problem:
            return

        value = sum(values[:-1]) / steps
        self.average_value += (1 - self.average_value_decay**steps) * (value - self.average_value)
        weight = 1 - self.average_entropy_decay**steps
        self.average_entropy += weight * (entropy - self.average_entropy)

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

    @property
    def backend(self) -> str:
        """The backend in use: "compiled" or "torch"."""
        return self._backend().name

    @property
    def shared_model(self) -> nn.Module:
        """PFRL's name for `model`, which here always holds the shared weights."""
        return self.model

    def _backend(self) -> ActorCritic:
        own_loss = getattr(self.loss, "__func__", None) is not A3C.loss
        return self._choice.current(self, own_loss)

    def _prepare_for_workers(self) -> str:
        super()._prepare_for_workers()
        return self._choice.warm_up(self._backend())

    def _check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        def run_model() -> Any:
            return self.model(self.batch_states([obs], torch.device("cpu"), self.phi))

        with self.eval_mode():
            check_actor_critic(run_model, action_space)

    def _forget_rollout(self) -> None:
        self._rewards = []
        self._choice = ActorCriticChoice(self._choice.requested)

    def _is_mid_rollout(self) -> bool:
        return bool(self._rewards)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts between rollouts, and builds its own backend."""
        state = {name: value for name, value in vars(self).items() if name != "_learner"}
        return {**state, "_rewards": [], "_choice": ActorCriticChoice(self._choice.requested)}
