"""A policy as a `torch.export` program: from a batch of the env's observations to its actions."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from asyncrl.agents import DQN
from asyncrl.masks import TRAINED_WITH
from asyncrl.network.inputs import as_action_value
from asyncrl.presets.features import Features
from asyncrl.replay_buffers.episode import stack_axis
from asyncrl.trees import map_leaves

_ROWS = 2  # Of the example. Torch would take a batch of one for a fixed size.


def export_policy(agent: Any, observations: Any, actions: Any, with_mask: bool) -> Any:
    if agent.recurrent and isinstance(agent, DQN):
        raise ValueError("A DQN with memory cannot be exported; use save and predict.")
    if with_mask and not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
        raise ValueError(f"Only Discrete and MultiDiscrete actions take a mask, not {actions}.")
    if not with_mask and agent.metadata.get(TRAINED_WITH):
        raise ValueError(
            "The agent trained with action masks, so it never learned to avoid illegal actions. "
            "Export it with action_mask=True."
        )
    policy = _Policy(agent.model, observations, actions, agent.recurrent)
    inputs = {"obs": _example(observations)}
    for layer in agent.model.modules():
        if isinstance(layer, nn.LSTM):
            inputs["state"] = torch.zeros(_ROWS, 2, layer.hidden_size)
    if with_mask:
        inputs["action_mask"] = torch.ones(_ROWS, spaces.flatdim(actions), dtype=torch.bool)
    batch = torch.export.Dim("batch", max=2**31)  # Torch 2.6 needs a limit.
    shapes = map_leaves(lambda _: {0: batch}, inputs)
    obs = inputs.pop("obs")
    return torch.export.export(policy, (obs,), inputs, dynamic_shapes=shapes, strict=False)


def _example(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _example(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_example, space))
    return torch.from_numpy(np.zeros((_ROWS, *space.shape), space.dtype))


class _Policy(nn.Module):
    start: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, model: nn.Module, observations: Any, actions: Any, recurrent: bool) -> None:
        super().__init__()
        self.model: Any = copy.deepcopy(model).eval().requires_grad_(False)
        for tensor in [*self.model.parameters(), *self.model.buffers()]:  # They may be views.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        self._features, self._actions, self._recurrent = Features(observations), actions, recurrent
        for name in ("start", "low", "high"):
            self.register_buffer(name, torch.tensor(getattr(actions, name, 0)))
        self._dtype = torch.from_numpy(np.zeros(1, actions.dtype)).dtype

    def forward(self, obs: Any, state: Any = None, action_mask: Tensor | None = None) -> Any:
        x = self._read(obs)
        if not self._recurrent:
            return self._choose(self.model(x), action_mask)
        for layer in self.model:
            if isinstance(layer, nn.LSTM):
                weights: Any = layer.all_weights[0]
                x, cell = torch.lstm_cell(x, state.unbind(1), *weights)
                state = torch.stack([x, cell], dim=1)
            else:
                x = layer(x)
        return self._choose(x, action_mask), state

    def _read(self, obs: Any) -> Any:
        """As `Features` does."""
        images, others = self._features.images, self._features._others
        parts = [_channels_first(x.pick(obs), x.space.low) for x in images]
        if others:
            parts.append(torch.cat([_flat(x.pick(obs), x.space) for x in others], dim=1))
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _choose(self, output: Any, mask: Tensor | None) -> Tensor:
        space = self._actions
        if isinstance(output, tuple):
            policy: Any = getattr(output[0], "base_dist", output[0])
            scores = policy.logits if isinstance(policy, Categorical | Bernoulli) else policy.mean
        else:
            value = as_action_value(output)
            scores = value.q_values if hasattr(value, "q_values") else value.mu
        if isinstance(space, spaces.Discrete):
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            return scores.argmax(1) + self.start
        if isinstance(space, spaces.MultiDiscrete):
            if mask is not None:  # The choices' masks come end to end.
                rows = mask.split(space.nvec.ravel().tolist(), dim=1)
                padded = [nn.functional.pad(x, (0, scores.shape[2] - x.shape[1])) for x in rows]
                scores = scores.masked_fill(~torch.stack(padded, dim=1), -torch.inf)
            return scores.argmax(2).unflatten(1, space.shape) + self.start
        scores, dtype = scores.unflatten(1, space.shape), self._dtype
        if isinstance(space, spaces.MultiBinary):
            return (scores > 0).to(dtype)
        scores = scores if dtype.is_floating_point else scores.round()
        return scores.clamp(self.low, self.high).to(dtype)


def _channels_first(images: Tensor, example: Any) -> Tensor:
    if example.ndim == 4:
        return torch.cat([_channels_first(x, example[0]) for x in images.unbind(1)], dim=1)
    images = images.float()
    return (
        images[:, None] if example.ndim == 2 else images.movedim(1 + (stack_axis(example) or 0), 1)
    )


def _flat(batch: Tensor, space: Any) -> Tensor:
    rows = batch.unsqueeze(-1).flatten(1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.float()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    pairs = enumerate(zip(np.ravel(space.start).tolist(), counts, strict=True))
    ones = [rows[:, i, None] == torch.arange(start, start + n) for i, (start, n) in pairs]
    return torch.cat(ones, dim=1).float()
