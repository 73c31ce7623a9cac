"""A policy as one torch module, from a batch of the env's observations to its actions.

`torch.export` can trace all of it, and ONNX has every operation.
"""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal

from asyncrl.agents import DQN
from asyncrl.hybrid import assemble, choice_counts, parts_of
from asyncrl.learner.torch_memory import Memory
from asyncrl.masks import KEY
from asyncrl.network.inputs import as_action_value
from asyncrl.policies.hybrid import Product
from asyncrl.presets.features import Features
from asyncrl.presets.own_models import RawInputs
from asyncrl.presets.papers import scale_pixels
from asyncrl.replay_buffers.episode import stack_axis
from asyncrl.trees import map_leaves
from asyncrl.utils.batch import identity


class TorchPolicy(nn.Module):
    """It has its own copy of the weights.

    Args:
        draws: Draw each action from the policy, or else take the best.
        reads_mask: The observation holds the action mask.
    """

    def __init__(self, agent: Any, actions: Any, draws: bool, reads_mask: bool) -> None:
        super().__init__()
        self.model: Any = copy.deepcopy(agent.model).eval().requires_grad_(False)
        for tensor in [*self.model.parameters(), *self.model.buffers()]:  # They may be views.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        window = agent._window if isinstance(agent, DQN) else 0
        self.memory = Memory(self.model, window) if agent.recurrent else None
        self._phi, self._actions = agent.phi, actions
        self._draws, self._reads_mask = draws, reads_mask

    def forward(self, obs: Any, state: Any = None, action_mask: Tensor | None = None) -> Any:
        x = apply_phi(self._phi, obs)
        output, state = self.memory.step(x, state) if self.memory else (self.model(x), None)
        mask = obs[KEY].flatten(1).bool() if self._reads_mask else action_mask
        head = output[0] if isinstance(output, tuple) else as_action_value(output)
        actions = _choose(head, self._draws, self._actions, mask)
        return (actions, state) if self.memory else actions


def apply_phi(phi: Any, obs: Any) -> Any:
    """What `batch_states` gives the model, from a batch of observations as tensors."""
    if phi is identity:
        return map_leaves(lambda x: x.float() if x.dtype == torch.float64 else x, obs)
    if isinstance(phi, RawInputs):
        return phi.convert(obs, lambda field, dtype: field.to(getattr(torch, dtype)))
    if phi is scale_pixels:
        return obs.float() * (1 / 255)
    if not isinstance(phi, Features):
        raise ValueError(f"The agent's phi, {phi!r}, cannot be exported; do its work in the model.")
    parts = [_channels_first(x.pick(obs), x.space.low) for x in phi.images]
    if phi._others:
        parts.append(torch.cat([_flat(x.pick(obs), x.space) for x in phi._others], dim=1))
    return parts[0] if len(parts) == 1 else tuple(parts)


def _channels_first(images: Tensor, example: Any) -> Tensor:
    if example.ndim == 4:
        return torch.cat([_channels_first(x, example[0]) for x in images.unbind(1)], dim=1)
    images = images if images.dtype == torch.uint8 else images.float()
    return (
        images[:, None] if example.ndim == 2 else images.movedim(1 + (stack_axis(example) or 0), 1)
    )


def _flat(batch: Tensor, space: Any) -> Tensor:
    rows = batch.unsqueeze(-1).flatten(1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.float()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    columns = np.repeat(np.arange(len(counts)), counts)
    values = np.concatenate([np.arange(n) for n in counts]) + np.ravel(space.start)[columns]
    return (rows.long().index_select(1, torch.tensor(columns)) == torch.tensor(values)).float()


def _choose(head: Any, draws: bool, space: Any, mask: Tensor | None) -> Any:
    """A batch of actions or, for a hybrid space, its dicts and tuples with a batch in each part."""
    heads, actions, start = head.parts if isinstance(head, Product) else [head], [], 0
    for own, part in zip(heads, parts_of(space), strict=True):
        stop = start + sum(choice_counts(part))
        legal = None if mask is None or stop == start else mask[:, start:stop]
        actions.append(_into_space(_scores(own, draws), part, legal))
        start = stop
    return assemble(space, actions)


def _scores(head: Any, draws: bool) -> Tensor:
    """Numbers whose largest is the choice, whose sign is the switch, or which are the action."""
    while isinstance(head, Independent):
        head = head.base_dist
    if isinstance(head, Normal):
        return head.loc + head.scale * torch.randn_like(head.loc) if draws else head.loc
    if isinstance(head, Categorical | Bernoulli):
        if not draws:
            return head.logits
        uniform = torch.rand_like(head.logits).clamp(1e-20, 1 - 2**-24)
        if isinstance(head, Bernoulli):
            return head.logits + (uniform / (1 - uniform)).log()
        return head.logits - (-uniform.log()).log()  # Gumbel noise makes the best score a draw.
    if draws:
        raise ValueError(
            f"An exported policy cannot draw from a {type(head).__name__}. Export its likeliest "
            "actions, with --no-sample or deterministic=True."
        )
    if hasattr(head, "q_values"):
        return head.q_values
    return head.greedy_actions if hasattr(head, "greedy_actions") else head.mode


def _into_space(scores: Tensor, space: Any, mask: Tensor | None) -> Tensor:
    """As `action_converter` does."""
    dtype = torch.from_numpy(np.zeros(1, space.dtype)).dtype
    if isinstance(space, spaces.Discrete):
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        return scores.argmax(1) + int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        if mask is not None:  # The choices' masks come end to end.
            rows = mask.float().split(space.nvec.ravel().tolist(), dim=1)
            padded = [nn.functional.pad(x, (0, scores.shape[2] - x.shape[1])) for x in rows]
            scores = scores.masked_fill(torch.stack(padded, dim=1) == 0, -torch.inf)
        start = torch.tensor(space.start, dtype=torch.int64)
        return (scores.argmax(2).reshape(-1, *space.shape) + start).to(dtype)
    scores = scores.reshape(-1, *space.shape)
    if isinstance(space, spaces.MultiBinary):
        return (scores > 0).to(dtype)
    scores = scores if dtype.is_floating_point else scores.round()
    scores = scores if dtype == torch.float32 else scores.double()
    low, high = (torch.tensor(x, dtype=scores.dtype) for x in (space.low, space.high))
    return scores.maximum(low).minimum(high).to(dtype)
