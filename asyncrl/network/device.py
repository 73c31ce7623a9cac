"""A learner's copy of its networks on a GPU. Actors and saves use the originals, on the CPU."""

import contextlib
import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.checks import whole_number
from asyncrl.network import rules
from asyncrl.network.eager import normalization_buffers
from asyncrl.storage.saved_agent import all_finite


def find_device(gpu: int | None) -> torch.device:
    """Does not start CUDA, which would spoil a later fork."""
    if gpu is None or (gpu := whole_number("gpu", gpu, -1)) < 0:
        return torch.device("cpu")
    if gpu >= (count := torch.cuda.device_count()):
        found = f"the GPUs here are 0 to {count - 1}" if count else "torch finds no GPU here"
        raise ValueError(f"gpu is {gpu}, but {found}. Use -1 to learn on the CPU.")
    return torch.device("cuda", gpu)


class DeviceNetwork:
    """It has the methods that DQN and IMPALA use of `EagerNetwork`."""

    gradient_norm = math.nan

    def __init__(
        self,
        model: nn.Module,
        target_model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
    ) -> None:
        self._originals = model, target_model, optimizer
        self.model, self.target_model, self._optimizer = copy.deepcopy(self._originals)
        self.model.to(device)
        self.target_model.to(device)
        for state in self._optimizer.state.values():
            tensors = {name: x for name, x in state.items() if torch.is_tensor(x) and x.ndim}
            state.update({name: x.to(device) for name, x in tensors.items()})
        self._from_actors = normalization_buffers(model)

    def start_rollout(self) -> None:
        model, _, optimizer = self._originals
        for own, original in zip(self._optimizer.param_groups, optimizer.param_groups, strict=True):
            own.update({name: x for name, x in original.items() if name != "params"})
        for buffer, newest in zip(self.model.buffers(), model.buffers(), strict=True):
            if newest in self._from_actors:
                buffer.copy_(newest)

    def local_weights(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def update(
        self, loss: Tensor, max_grad_norm: float | None, batches: list[Any], l2: float = 0
    ) -> str | None:
        self.model.zero_grad()
        loss.backward()
        limit = math.inf if max_grad_norm is None else max_grad_norm
        self.gradient_norm = nn.utils.clip_grad_norm_(self.model.parameters(), limit).item()
        if not math.isfinite(self.gradient_norm):
            return rules.blame(all_finite(batches))
        if not rules.rates_are_finite(self._optimizer):
            return "learning rate"
        for weight in self.model.parameters():
            if l2 and weight.grad is not None:
                weight.grad.add_(weight.detach(), alpha=l2)
        self._optimizer.step()
        return None

    @torch.no_grad()
    def publish(self, everything: bool) -> None:
        """Copy the model back and, with `everything`, the target and the optimizer too."""
        model, target_model, optimizer = self._originals
        self._copy_back(self.model, model)
        if not everything:
            return
        self._copy_back(self.target_model, target_model)
        for own, original in zip(self.model.parameters(), model.parameters(), strict=True):
            for name, value in self._optimizer.state.get(own, {}).items():
                state = optimizer.state[original]
                if torch.is_tensor(state.get(name)):
                    state[name].copy_(value)
                else:
                    state[name] = value.cpu().clone() if torch.is_tensor(value) else value

    def _copy_back(self, own: nn.Module, original: nn.Module) -> None:
        tensors = ([*x.parameters(), *x.buffers()] for x in (own, original))
        for source, destination in zip(*tensors, strict=True):
            if destination not in self._from_actors:
                destination.copy_(source)
