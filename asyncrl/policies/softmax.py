"""Heads for discrete actions.

None validates its input: that is slow, and agents check for non-finite values once per update.
"""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent
from torch.nn.utils.rnn import pad_sequence

from asyncrl.masks import NEVER


class SoftmaxCategoricalHead(nn.Module):
    """Logits [B, actions] to a `Categorical` distribution."""

    def forward(self, logits: Tensor) -> Categorical:
        return Categorical(logits=logits, validate_args=False)


class MultiCategoricalHead(nn.Module):
    """Logits [B, sum of counts] to one independent choice for each count, for MultiDiscrete."""

    def __init__(self, counts: Iterable[int]) -> None:
        super().__init__()
        self.counts = [int(count) for count in counts]

    def forward(self, logits: Tensor) -> Distribution:
        padded = pad_sequence(list(logits.T.split(self.counts)), padding_value=NEVER)
        choices = Categorical(logits=padded.permute(2, 1, 0), validate_args=False)
        return Independent(choices, 1, validate_args=False)


class BernoulliHead(nn.Module):
    """Logits [B, switches] to independent zeros and ones, for MultiBinary."""

    def forward(self, logits: Tensor) -> Distribution:
        return Independent(Bernoulli(logits=logits, validate_args=False), 1, validate_args=False)
