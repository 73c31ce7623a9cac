"""One step of a recurrent model, with its state as one tensor that is zeros at first."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.nn import Recurrent, RecurrentSequential
from asyncrl.q_functions import MQN, RMQN
from asyncrl.q_functions.memory import attend


class Memory:
    """For a `RecurrentSequential` with one LSTM, GRU, MQN or RMQN.

    Args:
        window: A DQN reads only so many observations, from a fresh state. 0: there is no limit.

    Attributes:
        shape: Of one row's state.
    """

    def __init__(self, model: Any, window: int) -> None:
        layers = list(model) if isinstance(model, RecurrentSequential) else []
        found: list[Any] = [x for x in layers if isinstance(x, nn.RNNBase | Recurrent)]
        if len(found) != 1 or not _has_step(found[0]):
            raise ValueError(
                "A model with memory can be exported only as a RecurrentSequential with one "
                "plain LSTM, GRU, MQN or RMQN among its layers. Use save and predict for this one."
            )
        self._layers, self._layer, self._window = layers, found[0], window
        if not isinstance(layer := self._layer, MQN):
            self.shape = self._shape_of(layer)
            return
        # The last encodings, each with a 1 if it is real, and then any context's state.
        self._past = (min(layer.window, window or layer.window), layer.key.in_features + 1)
        context = math.prod(self._shape_of(layer.context)) if type(layer) is RMQN else 0
        self.shape = (math.prod(self._past) + context,)

    def step(self, x: Any, state: Tensor) -> tuple[Any, Tensor]:
        """The model's output and the next state."""
        for layer in self._layers:
            if layer is self._layer:
                x, state = (self._attend if isinstance(layer, MQN) else self._run)(layer, x, state)
            else:
                x = layer(x)
        return x, state

    def _shape_of(self, rnn: Any) -> tuple[int, ...]:
        one = (rnn.num_layers * (2 if isinstance(rnn, nn.LSTM) else 1), rnn.hidden_size)
        return (self._window, *one) if self._window else one

    def _run(self, rnn: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if not self._window:
            return _step_cells(rnn, x, state)
        # State k has read the last k + 1 steps. A fresh one joins, and all read this step at once.
        older = torch.cat([torch.zeros_like(state[:, :1]), state], dim=1)[:, :-1]
        copies = x[:, None].expand(-1, self._window, -1)
        stepped = _step_cells(rnn, copies.flatten(0, 1), older.flatten(0, 1))
        outputs, state = (y.unflatten(0, (-1, self._window)) for y in stepped)
        return outputs[:, -1], state

    def _attend(self, layer: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """As `MQN.forward` does."""
        size, newest = math.prod(self._past), nn.functional.pad(x, (0, 1), value=1)[:, None]
        past = torch.cat([state[:, :size].unflatten(1, self._past), newest], dim=1)[:, 1:]
        parts = [past.flatten(1)]
        if type(layer) is RMQN:
            before = state[:, size:].unflatten(1, self._shape_of(layer.context))
            context, after = self._run(layer.context, x, before)
            parts.append(after.flatten(1))
        else:
            context = layer.context(x)
        encodings, is_earlier = past[..., :-1], torch.arange(self._past[0]) < self._past[0] - 1
        is_held = ((past[..., -1] > 0) & is_earlier)[:, None]
        read = attend(context[:, None], layer.key(encodings), layer.value(encodings), is_held)
        mixed = layer.mix(context) + read[:, 0]
        half = (mixed.shape[1] + 1) // 2
        return torch.cat([mixed[:, :half].relu(), mixed[:, half:]], dim=1), torch.cat(parts, dim=1)


def _has_step(layer: Any) -> bool:
    if type(layer) in (nn.LSTM, nn.GRU):
        return not (layer.bidirectional or layer.proj_size)
    return type(layer) in (MQN, RMQN)


def _step_cells(rnn: Any, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`state` is [B, parts, size]: each layer's hidden state and, in an LSTM, its cell state."""
    before, after = iter(state.unbind(1)), []
    for weights in rnn.all_weights:
        if isinstance(rnn, nn.LSTM):
            x, cell = torch.lstm_cell(x, (next(before), next(before)), *weights)
            after += [x, cell]
        else:
            x = torch.gru_cell(x, next(before), *weights)
            after.append(x)
    return x, torch.stack(after, dim=1)
