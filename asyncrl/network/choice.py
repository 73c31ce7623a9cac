"""Choose a backend for an agent, and choose again whenever its user changes a part."""

import functools
from typing import Any

from torch import nn

from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.inputs import CPU
from asyncrl.network.network import Network, Setup
from asyncrl.network.plan import NotCompilableError, Plan
from asyncrl.network.torch_network import TorchNetwork
from asyncrl.network.watch import ModelWatch

_MOST_PLAYED_ROWS = 32


class Networks:
    """An agent's networks in one process, all on one backend.

    What lives on a GPU is built on first use, so that no actor touches it.

    Attributes:
        main: The model, on the CPU.
        learner: The one to update: `main`, or its copy on a GPU.
        follower: The target or average model, on the learner's device. It only runs forward.
    """

    def __init__(
        self, backend: type[Network], setup: Setup, follower: nn.Module | None, moves: Moves
    ) -> None:
        self._backend, self._setup, self._follower, self._moves = backend, setup, follower, moves
        self._players: dict[bool, Network] = {}
        self.main = backend(setup._replace(device=CPU), moves)
        if setup.device == CPU:
            self.learner = self.main
            if follower is not None:
                self.follower = backend(setup._replace(model=follower, optimizer=None), moves)

    @functools.cached_property
    def learner(self) -> Network:
        return DeviceNetwork(self._setup, self._moves)

    @functools.cached_property
    def follower(self) -> Network:
        assert self._follower is not None
        setup = self._setup._replace(model=self._follower, optimizer=None)
        return DeviceNetwork(setup, self._moves)

    def player(self, in_place: bool = False) -> Network:
        """The model again, on the CPU, to `play` on while `main` holds a record."""
        if in_place not in self._players:
            rows = min(self._setup.rows, _MOST_PLAYED_ROWS)
            setup = self._setup._replace(optimizer=None, rows=rows, device=CPU, in_place=in_place)
            self._players[in_place] = self._backend(setup, self._moves)
        return self._players[in_place]

    def begin(self, memory: Any = None) -> None:
        """Start a sequence in `main` and any follower, from what `memory` returned."""
        if self._follower is None:
            self.main.begin(memory)
        else:
            own, followers = memory or (None, None)
            self.main.begin(own)
            self.follower.begin(followers)

    def memory(self) -> Any:
        own = self.main.memory()
        return own if self._follower is None else (own, self.follower.memory())

    def publish(self, everything: bool) -> None:
        """Bring the model, and with `everything` the rest of the state, back from a GPU."""
        for name in ("learner", "follower") if everything else ("learner",):
            if name in vars(self):
                getattr(self, name).publish(everything)


class BackendChoice:
    """Attributes: `networks` are the latest, if any, and `reason` says why they were chosen."""

    networks: Networks | None = None
    _watch: ModelWatch

    def __init__(self, requested: str) -> None:
        if requested not in ("auto", "torch", "compiled"):
            raise ValueError(f"backend is {requested!r}; use 'auto', 'torch' or 'compiled'.")
        self.requested, self.reason = requested, ""
        self._key: tuple[Any, ...] = ()

    def current(
        self, setup: Setup, follower: nn.Module | None, obstacle: str | None, moves: Moves
    ) -> Networks:
        """The networks for these parts as they are now. An `obstacle` rules the kernels out."""
        optimizer = setup.optimizer
        assert optimizer is not None
        key = setup, follower, obstacle, rules.why_not_fused(optimizer), len(optimizer.param_groups)
        if self.networks is None or key != self._key or self._watch.changed():
            trained = {p for group in optimizer.param_groups for p in group["params"]}
            if trained.isdisjoint(setup.model.parameters()):
                raise ValueError(
                    "The optimizer is another model's; build it from model.parameters()."
                )
            self.networks = self._build(setup, follower, obstacle, moves)
            models = [model for model in (setup.model, follower) if model is not None]
            self._key, self._watch = key, ModelWatch(nn.ModuleList(models))
        return self.networks

    def _build(
        self, setup: Setup, follower: nn.Module | None, obstacle: str | None, moves: Moves
    ) -> Networks:
        self.reason = "it was asked for"
        if self.requested != "torch":
            try:
                _require_kernels(setup, follower, obstacle)
                networks = Networks(CompiledNetwork, setup, follower, moves)
            except NotCompilableError as error:
                self.reason = str(error)
                if self.requested == "compiled":
                    raise ValueError(
                        f"backend='compiled' cannot run this agent: {error}. Use 'auto'."
                    ) from None
            else:
                self.reason = "every layer has a kernel"
                return networks
        return Networks(TorchNetwork, setup, follower, moves)


def _require_kernels(setup: Setup, follower: nn.Module | None, obstacle: str | None) -> None:
    """These checks come first, since building a compiled network moves the weights."""
    if obstacle:
        raise NotCompilableError(obstacle)
    if setup.device != CPU:
        raise NotCompilableError("the learner is on a GPU")
    if setup.recurrent and setup.batched:
        raise NotCompilableError("there is no kernel for a batch of histories")
    if follower is not None:
        Plan(setup.model).require_same_layout(Plan(follower))
