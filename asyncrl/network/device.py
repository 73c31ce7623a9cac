"""The device backend: a learner's copy on a GPU. Actors and saves use the original, on the CPU."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.checks import whole_number
from asyncrl.losses.outputs import Outputs
from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.inputs import Inputs
from asyncrl.network.local_weights import normalization_buffers
from asyncrl.network.network import Setup
from asyncrl.network.torch_network import TorchNetwork
from asyncrl.trees import map_leaves


def find_device(gpu: int | None) -> torch.device:
    """Does not start CUDA, which would spoil a later fork."""
    if gpu is None or (gpu := whole_number("gpu", gpu, -1)) < 0:
        return torch.device("cpu")
    if gpu >= (count := torch.cuda.device_count()):
        found = f"the GPUs here are 0 to {count - 1}" if count else "torch finds no GPU here"
        raise ValueError(f"gpu is {gpu}, but {found}. Use -1 to learn on the CPU.")
    return torch.device("cuda", gpu)


class DeviceNetwork(TorchNetwork):
    """It learns on its own model and optimizer, which `publish` copies back."""

    def __init__(self, setup: Setup, moves: Moves) -> None:
        model, optimizer = copy.deepcopy((setup.model, setup.optimizer))
        super().__init__(setup._replace(model=model.to(setup.device), optimizer=optimizer), moves)
        self._original, self._from_actors = setup, normalization_buffers(setup.model)

    def begin(self, memory: Any = None) -> None:
        super().begin(map_leaves(lambda x: x if x is None else x.to(self._setup.device), memory))

    def predict(self, inputs: Inputs) -> Outputs:
        self._refresh()
        return super().predict(inputs)

    @torch.no_grad()
    def publish(self, everything: bool) -> None:
        model, optimizer = self._original.model, self._original.optimizer
        tensors = ([*x.parameters(), *x.buffers()] for x in (self._model, model))
        for source, destination in zip(*tensors, strict=True):
            if destination not in self._from_actors:
                destination.copy_(source)
        if not everything or optimizer is None:
            return
        for own, original in zip(self._model.parameters(), model.parameters(), strict=True):
            for name, value in self._optimizer.state.get(own, {}).items():
                state = optimizer.state[original]
                if torch.is_tensor(state.get(name)):
                    state[name].copy_(value)
                else:
                    state[name] = value.cpu().clone() if torch.is_tensor(value) else value

    def _make_trainable(self) -> None:
        for state in self._optimizer.state.values():
            tensors = {name: x for name, x in state.items() if torch.is_tensor(x) and x.ndim}
            state.update({name: x.to(self._setup.device) for name, x in tensors.items()})
        self._model.zero_grad()

    def _refresh(self) -> None:
        """Take over what hooks and actors have changed in the original."""
        model, optimizer = self._original.model, self._original.optimizer
        if optimizer is not None:
            for own, group in zip(
                self._optimizer.param_groups, optimizer.param_groups, strict=True
            ):
                own.update({name: x for name, x in group.items() if name != "params"})
        if self._from_actors:
            for buffer, newest in zip(self._model.buffers(), model.buffers(), strict=True):
                if newest in self._from_actors:
                    buffer.copy_(newest)

    def _take_gradient(self, earlier: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], float]:
        grads = dict(earlier)
        for weight in self._model.parameters():
            if (grad := weight.grad) is not None:
                grads[weight], weight.grad = grads[weight] + grad if weight in grads else grad, None
        return grads, nn.utils.get_total_norm(list(grads.values())).item()

    @torch.no_grad()
    def _descend(self, rows: int, norm: float, max_grad_norm: float | None, l2: float) -> None:
        grads, self._grads = self._grads, {}
        torch._foreach_mul_(list(grads.values()), rules.clip_scale(norm, max_grad_norm))
        for weight, grad in grads.items():
            weight.grad = grad.add_(weight, alpha=l2) if l2 else grad
        self._optimizer.step()
        self._model.zero_grad()
