"""Check that an actor-critic model can play an environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from torch.distributions import Categorical, Distribution

from asyncrl._errors import MisfitError


def check_actor_critic(run_model: Callable[[], Any], action_space: gym.Space[Any]) -> None:
    """`run_model` gives the model's output for a batch of one real observation."""
    try:
        with torch.no_grad():
            output = run_model()
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        cause = " ".join(str(error).split())
        raise MisfitError(
            f"The model does not take this env's observations: {cause}. "
            "Size its first layers from env.observation_space, and let phi return float32."
        ) from error
    policy, value = output if isinstance(output, tuple) and len(output) == 2 else (None, None)
    if not isinstance(policy, Distribution) or not torch.is_tensor(value) or value.numel() != 1:
        raise MisfitError(
            "The model must return an action distribution and one value. "
            "End it with Branched(policy layers and a head, nn.Linear(width, 1))."
        )
    if policy.batch_shape != (1,):
        raise MisfitError(
            f"The policy has batch shape {list(policy.batch_shape)} for one observation, not [1]. "
            "Wrap it in torch.distributions.Independent, or flatten its input."
        )
    if isinstance(policy, Categorical):
        count = policy.logits.shape[-1]
        fits = isinstance(action_space, gym.spaces.Discrete) and action_space.n == count
        offered = f"chooses among {count} actions"
    else:
        fits = action_space.shape == tuple(policy.event_shape)
        offered = f"gives actions of shape {tuple(policy.event_shape)}"
    if not fits:
        raise MisfitError(
            f"The model {offered}, but the env's action space is {action_space}. "
            "Size the policy's last layer from env.action_space."
        )
