"""Memory Q-networks (Oh et al. 2016, section 4): attention over the last few steps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from asyncrl.checks import whole_number
from asyncrl.masks import NEVER
from asyncrl.nn import Recurrent


class MQN(Recurrent, nn.Module):
    """A layer for `RecurrentSequential`, between an encoder and the layer that gives Q.

    It maps encodings e [n_features] to g [size]. With E the `window - 1` encodings before e:

        h = W_c e                     the context
        p = softmax(h . W_key E)      the attention
        o = (W_value E) p             what is read; 0 at an episode's first step
        g = f(W_h h + o)              where f is ReLU on the first half of the units
    """

    def __init__(self, n_features: int, size: int = 64, window: int = 12) -> None:
        super().__init__()
        n_features, size = whole_number("n_features", n_features), whole_number("size", size)
        self.window = whole_number("window", window, 2, 1024)
        self.key, self.value = (nn.Linear(n_features, size, bias=False) for _ in range(2))
        self.context, self.mix = self._make_context(n_features, size), nn.Linear(size, size)

    def forward(self, sequences: PackedSequence, state: Any) -> tuple[PackedSequence, Any]:
        """The state is each sequence's last encodings, how many are real, and the context's."""
        data, sizes, longest_first, _ = sequences
        slots, count, device = self.window - 1, int(sizes[0]), data.device
        past, known, context_state = state or (
            data.new_zeros(count, slots, data.shape[1]),
            torch.zeros(count, dtype=torch.int64, device=device),
            None,
        )
        contexts, context_state = self._run_context(sequences, context_state)

        times, ranks = (torch.arange(count) < sizes[:, None]).to(device).nonzero(as_tuple=True)
        rows = ranks if longest_first is None else longest_first[ranks]

        def by_sequence(steps: Tensor) -> Tensor:
            table = steps.new_zeros(count, len(sizes), steps.shape[1])
            return table.index_put((rows, times), steps)

        encodings = torch.cat([past, by_sequence(data)], dim=1)  # Step t is at slots + t.
        places = torch.arange(encodings.shape[1], device=device)
        ages = places[slots:, None] - places
        is_held = (ages >= 1) & (ages <= slots) & (places >= slots - known[:, None, None])
        read = attend(by_sequence(contexts), self.key(encodings), self.value(encodings), is_held)
        first, second = (self.mix(contexts) + read[rows, times]).tensor_split(2, dim=1)
        output = PackedSequence(torch.cat([first.relu(), second], dim=1), *sequences[1:])

        lengths = rows.bincount()
        newest = encodings.take_along_dim((lengths[:, None] + places[:slots])[..., None], dim=1)
        return output, (newest, (known + lengths).clamp(max=slots), context_state)

    def _make_context(self, n_features: int, size: int) -> nn.Module:
        return nn.Linear(n_features, size, bias=False)

    def _run_context(self, sequences: PackedSequence, state: Any) -> tuple[Tensor, Any]:
        return self.context(sequences.data), None


class RMQN(MQN):
    """`MQN` whose context is an LSTM's output, so that what it looks for depends on the past."""

    def _make_context(self, n_features: int, size: int) -> nn.Module:
        return nn.LSTM(n_features, size)

    def _run_context(self, sequences: PackedSequence, state: Any) -> tuple[Tensor, Any]:
        contexts, state = self.context(sequences, state)
        return contexts.data, state


def attend(contexts: Tensor, keys: Tensor, values: Tensor, is_held: Tensor) -> Tensor:
    """[B, T, size], from contexts [B, T, size], keys and values [B, M, size], and [B, T, M]."""
    scores = (contexts @ keys.transpose(1, 2)).masked_fill(~is_held, NEVER)
    return (scores.softmax(2) * is_held) @ values
