from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from asyncrl.trees import leaves, map_leaves


class Recurrent:
    """Marks a module that maps (packed sequences, state or None) to (packed sequences, state)."""


class RecurrentSequential(Recurrent, nn.Sequential):
    """Layers in a row, of which any may be an LSTM, a GRU or another `Recurrent`.

    The others get all steps as one batch. The state has one entry for each recurrent layer.
    """

    def forward(self, sequences: Any, recurrent_state: Any) -> tuple[Any, tuple[Any, ...]]:  # type: ignore[override]
        layout, x = leaves(sequences)[0], unpack(sequences)
        states: list[Any] = []
        for layer in self:
            if isinstance(layer, nn.RNNBase | Recurrent):
                before = None if recurrent_state is None else recurrent_state[len(states)]
                packed, after = layer(pack(x, *layout[1:]), before)
                x = unpack(packed)
                states.append(after)
            else:
                x = layer(x)
        return pack(x, *layout[1:]), tuple(states)


def pack(tree: Any, *layout: Any) -> Any:
    """Each tensor as a PackedSequence, whose other fields are `layout`."""
    return map_leaves(lambda x: PackedSequence(x, *layout) if isinstance(x, Tensor) else x, tree)


def unpack(tree: Any) -> Any:
    return map_leaves(lambda x: x.data if isinstance(x, PackedSequence) else x, tree)
