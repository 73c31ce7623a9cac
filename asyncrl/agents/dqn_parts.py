"""Checks of the parts that a DQN is given."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from asyncrl.agents.imitation import Imitation
from asyncrl.nn import FactorizedNoisyLinear
from asyncrl.replay_buffers import Demonstrations, EpisodicReplayBuffer, ReplayBuffer

_Part = TypeVar("_Part")


def checked(name: str, part: _Part, kind: Any, remedy: str) -> _Part:
    if not isinstance(part, kind):
        raise TypeError(f"{name} is {part!r}; pass {remedy}.")
    return part


def checked_buffer(buffer: Any, recurrent: bool) -> ReplayBuffer:
    if recurrent and isinstance(buffer, EpisodicReplayBuffer):  # As PFRL has it.
        if len(buffer):
            raise ValueError("replay_buffer holds episodes; pass them as demonstrations.")
        return ReplayBuffer(buffer.capacity)
    return checked("replay_buffer", buffer, ReplayBuffer, "a ReplayBuffer")


def checked_demonstrations(
    given: Any, imitation: Imitation | None
) -> tuple[Demonstrations | None, Imitation | None]:
    """`given` may be a path. The result has both or neither."""
    checked("imitation", imitation, Imitation | None, "Imitation(), or None")
    if given is None:
        if imitation is not None:
            raise ValueError("imitation is set, with nothing to imitate; pass demonstrations too.")
        return None, None
    own = copy.copy(given) if isinstance(given, Demonstrations) else Demonstrations.load(given)
    return own, imitation or Imitation()


def require_trained_noise(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    trained = {p for group in optimizer.param_groups for p in group["params"]}
    noise = [x.sigma.weight for x in model.modules() if isinstance(x, FactorizedNoisyLinear)]
    if any(sigma.requires_grad and sigma not in trained for sigma in noise):
        raise ValueError(
            "The optimizer lacks the noisy layers; build it after to_factorized_noisy."
        )
