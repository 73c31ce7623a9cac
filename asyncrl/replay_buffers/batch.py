"""Batches of transitions, and how they are read out of a store that actors are writing to."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import Bytes, Floats, Ints
from asyncrl.masks import Legal
from asyncrl.replay_buffers.layout import FAR
from asyncrl.replay_buffers.store import Store

_MOST_DRAWS = 10_000
# Gives n serials. The last argument is those of the last draw that turned out to be gone.
Draw = Callable[[Store, int, Ints | None], Ints]


class Transitions(NamedTuple):
    """A batch of B transitions, as `ReplayBuffer.sample` returns it.

    Attributes:
        states, next_states: Observations, batched field by field.
        actions: [B, ...], taken in `states`.
        rewards: [B, num_steps], with zeros past each transition's length.
        lengths: [B], the steps between the state and the next state.
        terminal: [B], whether the episode terminated within those steps.
        weights: [B], for importance sampling. In a uniform buffer they are ones.
    """

    states: Any
    actions: NDArray[Any]
    rewards: Floats
    lengths: NDArray[np.int32]
    next_states: Any
    terminal: NDArray[np.bool_]
    weights: Floats


class Sample(Transitions):
    """With what only some buffers hold. These are attributes, so that it unpacks as seven."""

    next_legal: Legal = None  # [B, actions]
    far: "Sample | None" = None  # The same states, with a longer look ahead.
    demonstrated = 0  # So many, at the batch's end, are from demonstrations.


class Rows(NamedTuple):
    """Transitions as they lie in a store."""

    store: Store
    serials: Ints
    records: NDArray[Any]
    frames: dict[str, list[Bytes]]  # By the layout's `state_names`, and then by field.
    legal: dict[str, Legal]  # By the prefixes of the layout's `horizons`.


def draw_uniformly(store: Store, n: int, lost: Ints | None) -> Ints:
    first, stop = store.span()
    return (np.random.random(n) * (stop - first)).astype(np.int64) + first


def read_rows(store: Store, n: int, draw: Draw) -> Rows:
    """Draw again for any transition that an actor is writing, or has overwritten."""
    serials, layout = draw(store, n, None), store.layout
    for tries in range(_MOST_DRAWS):
        records, is_whole = store.records(serials)
        frames = {name: store.stacks(records, name, is_whole) for name in layout.state_names}
        legal = {x: store.legal(records[f"{x}next_legal"], is_whole) for x in layout.horizons}
        if np.count_nonzero(is_whole) == n:
            return Rows(store, serials, records, frames, legal)
        lost = serials[~is_whole]
        serials[~is_whole] = draw(store, len(lost), lost)
        if tries > 100:
            time.sleep(0.001)
    raise RuntimeError("Replay is overwritten faster than it is read; raise its capacity.")


def assemble(parts: list[Rows], weights: Floats) -> Sample:
    """One batch, from stores of the same layout."""
    store, _, records, frames, legal = parts[0] if len(parts) == 1 else _joined(parts)
    layout, samples = store.layout, {}
    states, actions = layout.join(frames["state"]), records["action"].copy()
    for prefix in layout.horizons:
        samples[prefix] = Sample(
            states=states,
            actions=actions,
            rewards=records[f"{prefix}rewards"].copy(),
            lengths=records[f"{prefix}length"].copy(),
            next_states=layout.join(frames[f"{prefix}next_state"]),
            terminal=records[f"{prefix}terminal"].copy(),
            weights=weights,
        )
        samples[prefix].next_legal = legal[prefix]
    samples[""].far = samples.get(FAR)
    return samples[""]


def _joined(parts: list[Rows]) -> Rows:
    first, legal = parts[0], {}
    for prefix in first.legal:
        masks = [x.legal[prefix] for x in parts]
        width = max((mask.shape[1] for mask in masks if mask is not None), default=0)
        pairs = zip(parts, masks, strict=True)
        full = [np.ones((len(x.serials), width), bool) if m is None else m for x, m in pairs]
        legal[prefix] = np.concatenate(full) if width else None
    frames = {
        name: [
            np.concatenate(field) for field in zip(*(x.frames[name] for x in parts), strict=True)
        ]
        for name in first.frames
    }
    records = np.concatenate([x.records.view(np.uint8) for x in parts]).view(first.records.dtype)
    return first._replace(records=records, frames=frames, legal=legal)
