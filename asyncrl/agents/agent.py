import abc
import contextlib
import copy
import io
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import torch

import asyncrl
from asyncrl.agents.state import load_parts, share_part
from asyncrl.agents.statistics import Figures
from asyncrl.memory.flat import Moves
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.replay_buffers.rollout import Outbox
from asyncrl.storage import saved_agent
from asyncrl.storage.folders import PathLike, replace_files

_logger = logging.getLogger(__name__)
MOST_DROPPED_IN_A_ROW = 50


class LastStep(NamedTuple):
    """What `act` returned, and what `observe` was then told."""

    action: Any
    reward: float
    done: bool
    reset: bool


class Agent(abc.ABC):
    """What the trainer needs of an agent.

    A subclass implements `act` and `observe`, and names its state. Sharing, saving,
    loading and evaluation snapshots all follow from the names.

    Attributes:
        saved_attributes: Names of the modules and optimizers that make up the state.
        hyperparameters: Names of plain settings. They are recorded in each save, and
            a hook that changes a numeric one changes it for every worker.
        training: False inside `eval_mode`.
        process_idx: The worker that this copy runs in.
        metadata: Any JSON-like facts to record with each save, such as the game.
        act_deterministically: Whether evaluation takes the likeliest action. None: it tries
            both ways, and notes the better in `found_deterministic`, which is saved.
        defaulted: The settings that a recipe chose. A resume takes the run's own instead.
        overridden: Names of settings that the next resume must leave as they are.
    """

    saved_attributes: tuple[str, ...] = ()
    hyperparameters: tuple[str, ...] = ()
    training = True
    process_idx = 0
    act_deterministically: bool | None = False
    found_deterministic: bool | None = None
    defaulted: Mapping[str, Any] = {}
    overridden: frozenset[str] = frozenset()
    _model_copies: tuple[str, ...] = ()  # Saved attributes that start as copies of `model`.
    _optional_parts: tuple[str, ...] = ()  # Those that a save may lack.
    _global_step = _env_index = 0  # Set by the trainer before each act.
    _last_step: tuple[Any, float, bool, bool] | None = None  # Set by the trainer, for hooks.
    _outbox: Outbox | None = None  # Set in an actor that sends its rollouts to a learner.
    _figures = Figures()  # The trainer gives each worker's agent its own.
    _figure_names: tuple[str, ...] = ()  # What the agent adds to them.
    _moves = Moves.TO_SHARED
    updates_made = updates_dropped = _dropped_in_a_row = 0  # In this process.
    last_problem: str | None = None  # What was not finite in the last update that was dropped.
    _network_spec: Mapping[str, Any] | None = None  # Set where asyncrl builds the network.

    @abc.abstractmethod
    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Choose an action for `obs`."""

    @abc.abstractmethod
    def observe(
        self,
        obs: Any,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Take in the last action's result. `done` is a true end, and `reset` a cut-off."""

    def get_statistics(self) -> list[tuple[str, float]]:
        """Named numbers for the columns of scores.txt."""
        return []

    @property
    def metadata(self) -> dict[str, Any]:
        return vars(self).setdefault("_metadata", {})

    @property
    def deterministic(self) -> bool:
        """Whether evaluation takes the likeliest action now."""
        if self.act_deterministically is None:
            return self.found_deterministic is not False
        return self.act_deterministically

    @property
    def last_step(self) -> LastStep | None:
        """In a step hook: the `action`, `reward`, `done` and `reset` of the step just taken."""
        taken = None if self._last_step is None else LastStep(*self._last_step)
        return vars(self).get("last_step", taken)

    @last_step.setter
    def last_step(self, value: Any) -> None:
        vars(self)["last_step"] = value  # A subclass may have its own use for the name.

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Act without learning, with every module in torch's evaluation mode."""
        roots = [part for part in self._parts().values() if isinstance(part, torch.nn.Module)]
        modes = [(module, module.training) for root in roots for module in root.modules()]
        was_training, self.training = self.training, False
        for root in roots:
            root.eval()
        try:
            yield
        finally:
            self.training = was_training
            for module, mode in modes:
                module.training = mode

    def save(self, dirname: PathLike) -> None:
        """Write `<name>.pt` for each saved attribute, and manifest.json, into a folder."""
        manifest = saved_agent.encode_json(self._manifest())
        replace_files(
            Path(dirname).expanduser(), {**self._encode(), saved_agent.MANIFEST: manifest}
        )

    def load(self, dirname: PathLike) -> None:
        """Load a saved agent, or the best of a run. On any error the agent is unchanged."""
        folder = saved_agent.find_saved_agent(dirname)
        manifest = saved_agent.read_manifest(folder)
        # PFRL's saves have no manifest, and leave some copies out.
        absent = [x for x in self._model_copies if not (folder / f"{x}.pt").exists()]
        weights_only = not (folder / "model.pt").exists()
        lacking = [x for x in self._optional_parts if not (folder / f"{x}.pt").exists()]
        parts = {name: part for name, part in self._parts().items() if name not in lacking}
        load_parts(parts, folder, absent if weights_only or not manifest else [])
        self.metadata.update({**manifest.get("metadata", {}), **self.metadata})
        self.found_deterministic = saved_agent.was_deterministic(manifest)
        self._forget_rollout()
        _logger.info("Loaded %s", folder)

    # The rest is for the trainer.

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved_attributes}

    def _encode(self) -> dict[str, bytes]:
        parts = self._parts().items()
        return {f"{name}.pt": saved_agent.encode_state(name, x.state_dict()) for name, x in parts}

    def _decode(self, files: Mapping[str, bytes]) -> None:
        for name, part in self._parts().items():
            if name in self._optional_parts and f"{name}.pt" not in files:
                continue
            part.load_state_dict(torch.load(io.BytesIO(files[f"{name}.pt"]), weights_only=True))

    def _note_update(self, problem: str | None) -> None:
        """Report an update that was dropped for a non-finite `problem`, and stop if all are."""
        if problem is None:
            self.updates_made += 1
            self._dropped_in_a_row = 0
            return
        self.last_problem = problem
        self.updates_dropped += 1
        self._dropped_in_a_row += 1
        if self._dropped_in_a_row >= MOST_DROPPED_IN_A_ROW:
            raise FloatingPointError(
                f"{self._dropped_in_a_row} updates in a row were dropped for a non-finite "
                f"{problem}. The weights are intact; mend its source, then resume."
            )
        if self.updates_dropped.bit_count() == 1:  # The 1st, 2nd, 4th and so on.
            _logger.warning(
                "Dropped an update for a non-finite %s (%d so far).", problem, self.updates_dropped
            )

    def _manifest(self) -> dict[str, Any]:
        return {
            "format": saved_agent.FORMAT,
            "asyncrl": asyncrl.__version__,
            "agent": type(self).__name__,
            "step": None,
            "score": None,
            "settings": {name: getattr(self, name) for name in self.hyperparameters},
            "deterministic": self.found_deterministic,
            "spaces": None,
            "network": self._network_spec,
            "metadata": self.metadata,
        }

    def _snapshot(self) -> Self:
        """A separate agent, whose state no other process can change."""
        frozen = copy.copy(self)
        frozen._forget_rollout()
        vars(frozen).update(copy.deepcopy(self._parts()), _moves=Moves.TO_PRIVATE)
        return frozen

    def _prepare_for_workers(self, share: bool = True, synchronous: bool = False) -> str | None:
        """Share the state and compile what workers need. May return a line for the log."""
        self._forget_rollout()
        for name, part in self._parts().items() if share else ():
            share_part(name, part)
        self._encode()  # What cannot be saved is better found now than at the first checkpoint.
        saved_agent.encode_json(self._manifest())
        return self._warm_up(synchronous)

    def _warm_up(self, synchronous: bool) -> str | None:
        return None

    def _replay(self) -> EpisodicReplayBuffer | None:
        """A worker's own buffer, which the trainer keeps on disk."""
        return None

    def _join(self, shared: "Agent") -> None:
        """Give up this agent's own state for that of the run."""
        vars(self).update(shared._parts())
        self._forget_rollout()

    def _enter_worker(self, index: int, lasting_seed: int) -> None:
        """`lasting_seed` is the worker's own, and stays the same after a restart or a resume."""
        self.process_idx, self.training, self._moves = index, True, Moves.NEVER
        self._env_index = 0

    def _as_remote_actor(self) -> Self:
        """A copy without what only a learner needs, to send to another machine."""
        return copy.copy(self)

    def _send_rollouts(self, outbox: Outbox, action_space: gym.Space[Any]) -> None:
        """Act from now on for a learner, which gets each rollout through its `_absorb`."""
        self._outbox = outbox

    def _publish(self) -> None:
        """Bring the state back from the GPU, if this process learns on one."""
        return

    def _check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        """Raise MisfitError if this agent cannot play an env with such observations and actions."""
        return

    def _forget_rollout(self) -> None:
        """Drop whatever is private to one process, or was computed from older weights."""
        return

    def _is_mid_rollout(self) -> bool:
        """Whether the next observation has to come from the same env as the last."""
        return False
