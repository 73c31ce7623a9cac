import dataclasses
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncrl.checks import whole_number
from asyncrl.kernels.jit import Floats, Ints
from asyncrl.memory.arena import Arena, is_starting_a_process
from asyncrl.replay_buffers.batch import Rows, Transitions, assemble, draw_uniformly, read_rows
from asyncrl.replay_buffers.layout import Layout, fits
from asyncrl.replay_buffers.store import HELD, HELD_STATES, Store
from asyncrl.replay_buffers.transition_file import encode_transitions, reading
from asyncrl.storage.folders import PathLike, replace_file
from asyncrl.storage.saved_agent import NewerFormatError


class Step(NamedTuple):
    """With its observations and its mask as serials."""

    state: list[Ints]
    action: Any
    reward: float
    next_state: list[Ints]
    next_legal: int
    error: float | None = None  # As an actor reckoned it.


@dataclasses.dataclass
class _Episode:
    """An env's latest observation, and its steps that still wait for rewards."""

    latest: list[Ints]
    steps: list[Step] = dataclasses.field(default_factory=list)


class ReplayBuffer:
    """Transitions, of which the oldest make room, sampled uniformly.

    It lies in shared memory, where any number of actors add to it without a lock. Observations
    keep their dtype, and a frame that several stacks share is stored once.

    Args:
        capacity: The most transitions to hold. None: 2**24, or what fits in half the memory.
        num_steps: A transition spans this many steps, or fewer at the end of an episode.
    """

    _store: Store | None  # None until this process has found it in the arena.
    last_step: Step  # The one that `append` last took.
    demonstrated: "ReplayBuffer | None" = None  # These are drawn too, and never leave.
    demonstration_bonus = 0.0  # What their priorities have in place of `eps`.
    far_steps = 0
    _first_errors: dict[int, float]  # By serial, until they become priorities.
    next_error: float | None = None  # For the step that `append` takes next.

    def __init__(self, capacity: int | None = None, num_steps: int = 1) -> None:
        self.capacity = None if capacity is None else whole_number("capacity", capacity, 1, 2**32)
        self.num_steps = whole_number("num_steps", num_steps, 1, 1024)
        self._use(Arena(), None)

    def __len__(self) -> int:
        return 0 if (store := self.find_store()) is None else len(store)

    def append(
        self,
        state: Any,
        action: Any,
        reward: float,
        next_state: Any = None,
        *,
        is_state_terminal: bool = False,
        env_id: Hashable = 0,
        next_legal: Any = None,
    ) -> None:
        """Add a step. If `state` is not the last `next_state` of `env_id`, it starts an episode.

        A terminal step needs no `next_state`. `next_legal` is the action mask of `next_state`.
        """
        if next_state is None and not is_state_terminal:
            raise ValueError("next_state is None; give it, unless is_state_terminal is True.")
        if (store := self._store) is None:
            store = self.lay_out(self.layout_of(state, action))
        action, layout = np.array(action), store.layout
        if action.shape != layout.action_shape or not fits(action, layout.action_dtype):
            raise ValueError(f"Replay holds {layout.describe()}, but got the action {action}.")
        episode = self._episodes.get(env_id)
        if start := store.put_observation(state, episode.latest if episode else None, shift=0):
            self.stop_current_episode(env_id)
            episode = self._episodes[env_id] = _Episode(start)
        assert episode is not None
        before = episode.latest
        if next_state is not None:
            episode.latest = store.put_observation(next_state, before, shift=1) or before
        mask = 0 if next_legal is None else store.put_mask(next_legal)
        self.last_step = Step(before, action, reward, episode.latest, mask, self.next_error)
        episode.steps.append(self.last_step)
        if is_state_terminal:
            self._flush(self._episodes.pop(env_id), 0, terminal=True)
        else:
            self._flush(episode, self.horizon - 1, terminal=False)

    def stop_current_episode(self, env_id: Hashable = 0) -> None:
        """End an episode that was cut off, and add its last, shorter transitions."""
        if env_id in self._episodes:
            self._flush(self._episodes.pop(env_id), 0, terminal=False)

    def sample(self, n: int) -> Transitions:
        """`n` independent draws."""
        buffers = self, self.demonstrated
        stores = [x._store for x in buffers if x is not None and len(x) and x._store]
        if not stores:
            raise ValueError("The buffer is empty; append to it before sampling.")
        counts = [n]
        if len(stores) == 2:
            own, kept = map(self._total_weight, stores)
            counts = [count := np.random.binomial(n, own / (own + kept)), n - count]
        pairs = zip(stores, counts, strict=True)
        parts = [read_rows(store, count, self._draw) for store, count in pairs if count]
        batch = assemble(parts, self._weigh(parts, stores))
        batch.demonstrated = sum(len(x.serials) for x in parts if x.store is not self._store)
        return batch

    def save(self, filename: PathLike) -> None:
        """Write the transitions, and any priorities, to one file."""
        replace_file(filename, self._encode())

    def load(self, filename: PathLike) -> None:
        """Replace the contents with a file's. On any error the buffer is unchanged."""
        self.load_parts([Path(filename).expanduser()])

    # For agents and the trainer.

    @property
    def horizon(self) -> int:
        return max(self.num_steps, self.far_steps)

    def layout_of(self, obs: Any, action: Any) -> Layout:
        layout, store = Layout.of(obs, action, self.num_steps, self.far_steps), self.find_store()
        return layout if store is None else layout.with_dtypes_of(store.layout)

    def put_transition(self, steps: list[Step], terminal: bool) -> None:
        """Add the transition that starts with the first step. `terminal` is of the last."""
        assert self._store is not None
        values = [*steps[0].state, steps[0].action]
        for horizon in self._store.layout.horizons.values():
            length = min(len(steps), horizon)
            rewards = [step.reward for step in steps[:length]] + [0] * (horizon - length)
            last, ends = steps[length - 1], terminal and length == len(steps)
            values += *last.next_state, last.next_legal, rewards, length, ends
        serial = self._store.put(*values)
        if steps[0].error is not None:
            self._first_errors[serial] = steps[0].error

    def set_first_priorities(self) -> None:
        """Of the transitions that came with an error. Only the process that samples may."""
        self._first_errors, self.next_error = {}, None

    def stop_all_episodes(self) -> None:
        for env_id in list(self._episodes):
            self.stop_current_episode(env_id)

    def held_states(self) -> Any:
        """The batch that `hold_states` drew, or None."""
        store = self.find_store()
        if store is None or not (count := int(store.totals[HELD])):
            return None
        return store.layout.join([frames[:count].copy() for frames in store.held])

    def hold_states(self) -> None:
        """Draw a set of states that stays fixed, unless there is one."""
        if (store := self.find_store()) is not None and not store.totals[HELD]:
            source = store if self.demonstrated is None else self.demonstrated.lay_out(store.layout)
            states = read_rows(source, HELD_STATES, draw_uniformly).frames["state"]
            for held, frames in zip(store.held, states, strict=True):
                held[:] = frames
            store.totals[HELD] = HELD_STATES

    def find_store(self) -> Store | None:
        if self._store is None:
            self._store = Store.find(self._arena)
        return self._store

    def lay_out(self, layout: Layout) -> Store:
        """The store, made with this layout if there is none. One process must go first."""
        if (store := self.find_store()) is None:
            self._store = store = Store.create(self._arena, layout, self.capacity)
        return store

    def load_parts(
        self, sources: Sequence[Path | bytes], skip: Callable[[ValueError], None] | None = None
    ) -> None:
        """Read files, oldest first. `skip` hears of damaged ones, which otherwise raise."""

        def attempt(source: Path | bytes, use: Callable[[Any], Any]) -> Any:
            try:
                with reading(source) as reader:
                    return use(reader)
            except ValueError as problem:
                if skip is None or isinstance(problem, NewerFormatError):
                    raise
                skip(problem)
                return None

        heads = {x: attempt(x, lambda reader: (reader.layout, reader.last)) for x in sources}
        found = {source: head for source, head in heads.items() if head and head[0]}
        arena, store = Arena(), None
        for source, (layout, _) in found.items():
            if layout.num_steps != self.num_steps:
                raise ValueError(
                    f"{source!s} holds transitions of {layout.num_steps} steps, but num_steps is "
                    f"{self.num_steps}. Build the buffer as it was, or delete the run's replay/."
                )
            if layout.far_steps != self.far_steps:
                raise ValueError(
                    f"{source!s} is from an agent with other imitation settings. Build the agent "
                    "as it was, with or without demonstrations, or delete the run's replay/."
                )
            store = Store.create(arena, layout, self.capacity) if store is None else store
            last = max(last for _, last in found.values())
            attempt(source, lambda reader: reader.read_into(store, last))  # noqa: B023
        self._use(arena, store)

    def _total_weight(self, store: Store) -> float:
        """In proportion to the chance of a draw from this store."""
        return len(store)

    def _draw(self, store: Store, n: int, lost: Ints | None) -> Ints:
        return draw_uniformly(store, n, lost)

    def _weigh(self, parts: list[Rows], stores: list[Store]) -> Floats:
        return np.ones(sum(len(x.serials) for x in parts), np.float32)

    def _flush(self, episode: _Episode, keep: int, terminal: bool) -> None:
        while len(episode.steps) > keep:
            self.put_transition(episode.steps, terminal)
            del episode.steps[0]

    def _use(self, arena: Arena, store: Store | None) -> None:
        self._arena, self._store = arena, store
        self._episodes: dict[Hashable, _Episode] = {}
        self._first_errors = {}

    def _encode(self) -> bytes:
        store = self.find_store()
        return encode_transitions(store, range(0) if store is None else range(*store.span()), True)

    def __getstate__(self) -> dict[str, Any]:
        """A new process shares the memory. Any other copy has its own."""
        contents = self._arena if is_starting_a_process() else self._encode()
        return {**vars(self), "_arena": contents, "_store": None, "_episodes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._arena, bytes):
            self.load_parts([self._arena])
