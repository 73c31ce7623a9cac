"""The head for a Dict or a Tuple of actions, which is made of the usual head for each part."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from asyncrl.hybrid import is_hybrid, parts_of
from asyncrl.policies.gaussian import BoundedGaussianHead
from asyncrl.policies.softmax import BernoulliHead, MultiCategoricalHead, SoftmaxCategoricalHead


class HybridHead(nn.Module):
    """[B, in_features] to an independent policy for each part of a Dict or a Tuple, nested too.

    Its actions are vectors of floats, with the parts end to end in the space's order. The trainer
    and `predict` make them members of the space.

    Attributes:
        in_features: The width of the layer to put before it.
    """

    def __init__(self, action_space: spaces.Space[Any]) -> None:
        super().__init__()
        if not is_hybrid(action_space):
            raise ValueError(
                f"action_space is {action_space}; give a Dict or a Tuple of Discrete, "
                "MultiDiscrete, MultiBinary and Box spaces, or use the head for that one space."
            )
        parts = parts_of(action_space)
        self.heads = nn.ModuleList(map(usual_head, parts))
        self.widths = list(map(head_width, parts))
        self.in_features = sum(self.widths)

    def forward(self, x: Tensor) -> Distribution:
        if x.shape[1] != self.in_features:
            raise ValueError(f"HybridHead got {x.shape[1]} inputs; give it {self.in_features}")
        pairs = zip(self.heads, x.split(self.widths, dim=1), strict=True)
        return Product([head(inputs) for head, inputs in pairs])


class Product(Distribution):
    """Independent `parts`, each over a number or a vector, as one distribution over a vector."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Sequence[Distribution]) -> None:
        self.parts, self._sizes = parts, [part.event_shape.numel() for part in parts]
        super().__init__(parts[0].batch_shape, torch.Size([sum(self._sizes)]), validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self._joined(part.mode for part in self.parts)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._joined(part.sample(sample_shape) for part in self.parts)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, value.split(self._sizes, dim=-1), strict=True)
        terms = [part.log_prob(x if part.event_shape else x[..., 0]) for part, x in pairs]
        return torch.stack(terms).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def _joined(self, values: Iterable[Tensor]) -> Tensor:
        pairs = zip(self.parts, values, strict=True)
        columns = [x if part.event_shape else x[..., None] for part, x in pairs]
        return torch.cat(columns, dim=-1).to(torch.get_default_dtype())


def usual_head(space: Any) -> nn.Module:
    if isinstance(space, spaces.Discrete):
        return SoftmaxCategoricalHead()
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategoricalHead(space.nvec.flat)
    if isinstance(space, spaces.MultiBinary):
        return BernoulliHead()
    if isinstance(space, spaces.Box):
        return BoundedGaussianHead(space.low, space.high)
    return HybridHead(space)


def head_width(part: Any) -> int:
    """The inputs of its `usual_head`. A Box has means, and then as many for the variances."""
    return spaces.flatdim(part) * (2 if isinstance(part, spaces.Box) else 1)
