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
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.actor_learner import ActorLearner
from asyncrl.agents.state import load_parts, share_part
from asyncrl.agents.statistics import Statistics
from asyncrl.episodes import Steps
from asyncrl.masks import Legal
from asyncrl.memory.flat import Moves
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.replay_buffers import EpisodicReplayBuffer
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


class Agent(ActorLearner, abc.ABC):
    """What the trainer needs of an agent.

    A subclass implements `act` and `observe`, and names its state. Sharing, saving,
    loading and evaluation snapshots all follow from the names. The trainer's other methods
    have defaults, and it never asks what class an agent is.

    Attributes:
        saved_attributes: Names of the modules and optimizers that make up the state.
        hyperparameters: Names of plain settings. They are recorded in each save, and
            a hook that changes a numeric one changes it for every worker.
        training: False inside `eval_mode`.
        process_idx: The worker that this copy runs in.
        last_step: In a step hook: the step's `action`, `reward`, `done` and `reset`.
        metadata: Any JSON-like facts to record with each save, such as the game.
        act_deterministically: Whether evaluation takes the likeliest action. None: it tries
            both ways, and notes the better in `found_deterministic`, which is saved.
        defaulted: The settings that a recipe chose. A resume takes the run's own instead.
        given: The settings that `make_agent` got, with `...` for each that is an object.
        overridden: Names of settings that the next resume must leave as they are.
    """

    saved_attributes: tuple[str, ...] = ()
    hyperparameters: tuple[str, ...] = ()
    training = True
    process_idx = 0
    act_deterministically: bool | None = False
    found_deterministic: bool | None = None
    defaulted: Mapping[str, Any] = {}
    given: Mapping[str, Any] | None = None
    overridden: frozenset[str] = frozenset()
    last_step: LastStep | None = None
    model_copies: tuple[str, ...] = ()  # Saved attributes that start as copies of `model`.
    optional_parts: tuple[str, ...] = ()  # Those that a save may lack.
    run_step = env_index = 0  # Set by the trainer before each act.
    batch_envs = False  # Whether it wants `batch_act` for a worker's single envs too.
    env_count = worker_count = 1  # Set by the trainer: the envs in one batch, and the workers.
    _of_one_env: tuple[str, ...] = ()  # The attributes that hold the steps which are under way.
    sampled_statistics = Statistics()  # The trainer gives each worker's agent its own.
    progress_columns: tuple[str, ...] = ()  # The names that the agent adds to them.
    _moves = Moves.TO_SHARED
    updates_made = updates_dropped = _dropped_in_a_row = 0  # In this process.
    last_problem: str | None = None  # What was not finite in the last update that was dropped.
    network_spec: Mapping[str, Any] | None = None  # Set where asyncrl builds the network.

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

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Act without learning, with every module in torch's evaluation mode."""
        roots = [part for part in self.saved_parts().values() if isinstance(part, torch.nn.Module)]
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
        manifest = saved_agent.encode_json(self.make_manifest())
        replace_files(
            Path(dirname).expanduser(), {**self.encode_state(), saved_agent.MANIFEST: manifest}
        )

    def load(self, dirname: PathLike) -> None:
        """Load a saved agent, or the best of a run. On any error the agent is unchanged."""
        folder = saved_agent.find_saved_agent(dirname)
        manifest = saved_agent.read_manifest(folder)
        # PFRL's saves have no manifest, and leave some copies out.
        absent = [x for x in self.model_copies if not (folder / f"{x}.pt").exists()]
        weights_only = not (folder / "model.pt").exists()
        lacking = [x for x in self.optional_parts if not (folder / f"{x}.pt").exists()]
        parts = {name: part for name, part in self.saved_parts().items() if name not in lacking}
        load_parts(parts, folder, absent if weights_only or not manifest else [])
        self.metadata.update({**manifest.get("metadata", {}), **self.metadata})
        self.found_deterministic = saved_agent.was_deterministic(manifest)
        self.forget_rollout()
        _logger.info("Loaded %s", folder)

    # The rest is for the trainer.

    def saved_parts(self) -> dict[str, Any]:
        """The modules and optimizers that make up the state, by name."""
        return {name: getattr(self, name) for name in self.saved_attributes}

    def encode_state(self) -> dict[str, bytes]:
        parts = self.saved_parts().items()
        return {f"{name}.pt": saved_agent.encode_state(name, x.state_dict()) for name, x in parts}

    def decode_state(self, files: Mapping[str, bytes]) -> None:
        for name, part in self.saved_parts().items():
            if name in self.optional_parts and f"{name}.pt" not in files:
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

    def make_manifest(self) -> dict[str, Any]:
        recipe = self.describe_parts() if self.given is None else self.given
        return {
            "format": saved_agent.FORMAT,
            "asyncrl": asyncrl.__version__,
            "agent": type(self).__name__,
            "step": None,
            "score": None,
            "settings": {name: getattr(self, name) for name in self.hyperparameters},
            "deterministic": self.found_deterministic,
            "spaces": None,
            "network": self.network_spec,
            "recipe": {k: x for k, x in recipe.items() if x is not ...},
            "objects": [name for name, value in recipe.items() if value is ...],
            "metadata": self.metadata,
        }

    def describe_parts(self) -> dict[str, Any]:
        """The settings with which `make_agent` would give a hand-built agent's other parts."""
        return {"agent_class": ...}

    def make_snapshot(self) -> Self:
        """A separate agent, whose state no other process can change."""
        frozen = copy.copy(self)
        frozen.forget_rollout()
        vars(frozen).update(copy.deepcopy(self.saved_parts()), _moves=Moves.TO_PRIVATE)
        return frozen

    def prepare_for_workers(self, share: bool = True, synchronous: bool = False) -> str | None:
        """Share the state and compile what workers need. May return a line for the log."""
        self.forget_rollout()
        for name, part in self.saved_parts().items() if share else ():
            share_part(name, part)
        self.encode_state()  # Better to find now what cannot be saved than at a checkpoint.
        saved_agent.encode_json(self.make_manifest())
        return self.warm_up(synchronous)

    def warm_up(self, synchronous: bool) -> str | None:
        """Compile what this process and its forks need. May return a line for the log."""
        return None

    def own_replay(self) -> EpisodicReplayBuffer | None:
        """A worker's own buffer, which the trainer keeps on disk."""
        return None

    def join_run(self, shared: "Agent") -> None:
        """Give up this agent's own state for that of the run."""
        vars(self).update(shared.saved_parts())
        self.forget_rollout()

    def enter_worker(self, index: int, lasting_seed: int) -> None:
        """`lasting_seed` is the worker's own, and stays the same after a restart or a resume."""
        self.process_idx, self.training, self.env_index = index, True, 0
        self._moves = Moves.TO_PRIVATE if self._is_remote else Moves.NEVER

    def leave_worker(self) -> None:
        """This process will add no more experience."""
        for name in ("_moves", "env_count", "worker_count"):
            vars(self).pop(name, None)

    def note_run_step(self) -> None:
        """`run_step` is new. For an agent of several, which may not act in every step."""
        return

    def check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        """Raise MisfitError if this agent cannot play an env with such observations and actions."""
        return

    def forget_rollout(self) -> None:
        """Drop whatever is private to one process, or was computed from older weights."""
        return

    def is_mid_rollout(self) -> bool:
        """Whether the next observation has to come from the same env as the last."""
        return False

    # Several envs at once.

    def why_not_batched(self) -> str | None:
        """None if it has `batch_act` and `batch_observe`."""
        return "it acts for one env at a time"

    def batched_envs(self, single_envs: int) -> int:
        """How many of a worker's it acts for in one call."""
        return single_envs if self.batch_envs and not self.why_not_batched() else 1

    def batch_act(self, observations: Any, legal: Legal = None) -> NDArray[Any]:
        """Choose training actions. The arguments have a row for each env, and are its to keep."""
        raise NotImplementedError

    def batch_observe(self, steps: Steps) -> None:
        """Take in the results of the last `batch_act`."""
        raise NotImplementedError

    def can_switch_envs(self, has_learner: bool) -> bool:
        return bool(self._of_one_env) and not has_own_steps(self)

    def switch_env(self, index: int) -> None:
        """Set this env's steps aside, even between act and observe, and take up another's."""
        fields, names = vars(self), self._of_one_env
        aside = fields.setdefault("_set_aside", {})
        if index not in aside and index != self.env_index:
            new = vars(copy.copy(self))
            aside[index] = {name: new[name] for name in names if name in new}
        aside[self.env_index] = {name: fields.pop(name) for name in names if name in fields}
        fields.update(aside.pop(index), env_index=index)

    # Synchronous training: workers collect gradients for a round, and one update follows.

    def round_length(self) -> int:
        """The steps of a round, in each of `env_count` envs. 0 if it cannot be synchronous."""
        return 0

    def make_gradient_total(self) -> torch.Tensor:
        """A shared buffer for the workers' gradients."""
        raise NotImplementedError

    def collect_gradients(self, total: torch.Tensor, workers: int) -> GradientSum:
        """From now on, add each gradient to the returned sum, instead of stepping."""
        raise NotImplementedError

    def end_rollout(self, last_obs: Any) -> None:
        """Learn now from a rollout that the round's end has cut short."""
        raise NotImplementedError

    def apply_gradient_sum(self) -> None:
        """Step by the workers' total, and clear it."""
        raise NotImplementedError


def has_own_steps(agent: Agent) -> bool:
    """Whether a user has replaced `act` or `observe`, which may then keep anything."""
    modules = (getattr(x, "__module__", "") for x in (agent.act, agent.observe))
    return not all(module.startswith("asyncrl.") for module in modules)
