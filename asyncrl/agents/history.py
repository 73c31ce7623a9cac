"""What a DQN with memory acts on: the last few observations of each env's episode."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import nn

from asyncrl.checks import whole_number
from asyncrl.nn import Recurrent
from asyncrl.q_functions import MQN
from asyncrl.replay_buffers.episode import in_order
from asyncrl.replay_buffers.layout import History
from asyncrl.trees import map_leaves

_WINDOW, _LONGEST_WINDOW = 12, 1024


def choose_window(model: nn.Module, recurrent: bool, wanted: int | None) -> int:
    """How many observations the model sees at once. 0 for a model without memory."""
    if not recurrent:
        if any(isinstance(x, Recurrent) for x in model.modules()) or wanted is not None:
            cause = "The model is recurrent" if wanted is None else "episodic_update_len is set"
            raise ValueError(f"{cause}; pass recurrent=True, with a RecurrentSequential model.")
        return 0
    if wanted is None:
        wanted = max((x.window for x in model.modules() if isinstance(x, MQN)), default=_WINDOW)
    return whole_number("episodic_update_len", wanted, 1, _LONGEST_WINDOW)


def following(past: History | None, obs: Any, window: int) -> History:
    """The history that ends with `obs`. It shares no array with either."""
    if past is None:
        return History(map_leaves(lambda x: np.array([x] * window), obs), 1)
    newest = iter(in_order(map_leaves(lambda _: 0, past.observations), obs))
    moved = map_leaves(lambda x: np.concatenate([x[1:], [next(newest)]]), past.observations)
    return History(moved, min(past.length + 1, window))


class Histories:
    """One for each episode that is under way."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._latest: dict[Hashable, History] = {}

    def add(self, key: Hashable, obs: Any) -> History:
        self._latest[key] = following(self._latest.get(key), obs, self._window)
        return self._latest[key]

    def end(self, key: Hashable) -> None:
        self._latest.pop(key, None)
