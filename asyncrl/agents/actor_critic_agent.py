"""What A3C, PPO, IMPALA and ACER have in common: a user may add a term to their loss."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from asyncrl.agents.rollout_agent import RolloutAgent
from asyncrl.errors import MisfitError
from asyncrl.losses.extra import ExtraLoss, RolloutTensors, Rows, term_of
from asyncrl.losses.loss import Loss
from asyncrl.network.actions import draw_action
from asyncrl.network.inputs import CPU
from asyncrl.replay_buffers.episode import Window


class ActorCriticAgent(RolloutAgent):
    """Its model returns a policy, the algorithm's other outputs, and then any extra ones."""

    _usual_outputs = 2

    def extra_loss(self, rollout: RolloutTensors) -> Tensor | float:
        """Override this to add a term to each rollout's loss.

        The usual terms are sums over the rollout's steps, and this one is scaled as they are.
        """
        return 0.0

    @property
    def _has_extra_loss(self) -> bool:
        return getattr(self.extra_loss, "__func__", None) is not ActorCriticAgent.extra_loss

    def _with_extra_loss(
        self, loss: Loss, weight: float, rollouts: Iterable[tuple[Rows, Window]]
    ) -> Loss:
        """`rollouts` come each with its rows in the learner's record."""
        if not self._has_extra_loss:
            return loss
        tensors = [
            (start, self._tensors(x.observations[:-1], x.actions, x.rewards, self.device))
            for start, x in rollouts
        ]
        return ExtraLoss(loss, self._usual_outputs, self.extra_loss, weight, tensors)

    def _tensors(
        self, observations: Sequence[Any], actions: Any, rewards: list[float], device: torch.device
    ) -> RolloutTensors:
        taken = torch.tensor(actions, device=device)
        return RolloutTensors(
            self.batch_states(observations, device, self.phi),
            taken.to(torch.get_default_dtype() if taken.is_floating_point() else torch.int64),
            torch.tensor(rewards, device=device),
        )

    def check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        super().check_fit(obs, action_space)
        if not self._has_extra_loss:
            return
        with self.eval_mode(), torch.enable_grad():
            output = self._run_model(obs)
            action, extras = draw_action(output[0], False, None), output[self._usual_outputs :]
            rollout = self._tensors([obs], np.array([action]), [0.0], CPU)
            try:
                term_of(self.extra_loss, rollout, extras, 0)
            except MisfitError:
                raise
            except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
                raise MisfitError(
                    f"extra_loss fails on a rollout of one step, with the model's {len(extras)} "
                    f"extra outputs: {' '.join(str(error).split())}. Let the model return what "
                    "it reads, after the usual outputs, and let it take a rollout of any length."
                ) from error
