"""Choose a backend for an agent, and choose again whenever its user changes a part."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.attributes import AttributeWatch
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.inputs import CPU
from asyncrl.network.layout import Layout
from asyncrl.network.modules import require_known
from asyncrl.network.network import Network, Setup
from asyncrl.network.plan import watch_of
from asyncrl.network.torch_network import TorchNetwork
from asyncrl.network.verify import try_on_a_vector, verified_plan
from asyncrl.network.watch import ModelWatch, NotCompilableError
from asyncrl.nn import RecurrentSequential
from asyncrl.utils.batch import batch_states

_MOST_PLAYED_ROWS = 32
_Backend = Callable[[Setup, Moves], Network]
_logger = logging.getLogger(__name__)


class Networks:
    """An agent's networks in one process, all on one backend.

    Each is built on first use, so that no actor touches a GPU.

    Attributes:
        main: The model, on the CPU.
        learner: The one to update: `main`, or its copy on a GPU.
        follower: The target or average model, on the learner's device. It only runs forward.
    """

    def __init__(
        self, backend: _Backend, setup: Setup, follower: nn.Module | None, moves: Moves
    ) -> None:
        self._backend, self._setup, self._follower, self._moves = backend, setup, follower, moves
        self._players: dict[bool, Network] = {}

    @functools.cached_property
    def main(self) -> Network:
        return self._backend(self._setup._replace(device=CPU), self._moves)

    @functools.cached_property
    def learner(self) -> Network:
        return self.main if self._setup.device == CPU else DeviceNetwork(self._setup, self._moves)

    @functools.cached_property
    def follower(self) -> Network:
        assert self._follower is not None
        setup = self._setup._replace(model=self._follower, optimizer=None)
        return (self._backend if setup.device == CPU else DeviceNetwork)(setup, self._moves)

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
    """A model is traced on the first observation. Until then its modules give a forecast.

    Attributes:
        networks: The latest, if any.
        backend, reason: The choice, and why.
        is_waiting: Whether an observation has yet to confirm it. Meanwhile `networks` are torch's.
    """

    networks: Networks | None = None
    is_waiting = False
    _watch: ModelWatch
    _obs: Any = None  # The one that it was last traced on.

    def __init__(self, requested: str) -> None:
        if requested not in ("auto", "torch", "compiled"):
            raise ValueError(f"backend is {requested!r}; use 'auto', 'torch' or 'compiled'.")
        self.requested, self.backend, self.reason = requested, "torch", "it was asked for"
        self._key: tuple[Any, ...] = ()
        self._attributes: AttributeWatch | None = None
        self._changed: str | None = None

    def current(
        self, setup: Setup, follower: nn.Module | None, obstacle: str | None, moves: Moves, obs: Any
    ) -> Networks:
        """The networks for these parts as they are now.

        Args:
            obstacle: Rules the kernels out.
            obs: One before `phi`, if the caller has any.
        """
        optimizer = setup.optimizer
        assert optimizer is not None
        if self._attributes and (name := self._attributes.change()):
            self._changed = f"the model's forward reads {name}, which has changed"
        obstacle = obstacle or self._changed
        key = setup, follower, obstacle, rules.why_not_fused(optimizer), len(optimizer.param_groups)
        if self.networks is None or key != self._key or self._watch.changed():
            trained = {p for group in optimizer.param_groups for p in group["params"]}
            if trained.isdisjoint(setup.model.parameters()):
                raise ValueError(
                    "The optimizer is another model's; build it from model.parameters()."
                )
            self._key, self._attributes, self.is_waiting = (), None, False
            obs = self._obs if obs is None else obs
            self.networks = Networks(TorchNetwork, setup, follower, moves)
            if self.requested != "torch":
                with self._falling_back():
                    _prepare(setup, follower, obstacle, moves, obs is not None)
                    self.backend, self.reason = "compiled", "every layer has a kernel"
                    self.is_waiting = True
            if not self.is_waiting:
                self.networks.main  # noqa: B018 - Workers then need not build it.
            self._key, self._watch = key, ModelWatch(nn.ModuleList(_models(setup, follower)))
        if self.is_waiting and obs is not None:
            self._obs = obs
            with self._falling_back():
                self.networks = self._compile(setup, follower, moves, setup.phi(obs))
            self.is_waiting = False
            if self.backend == "torch":
                _logger.info("Using the torch backend after all: %s.", self.reason)
        return self.networks

    def _compile(
        self, setup: Setup, follower: nn.Module | None, moves: Moves, features: Any
    ) -> Networks:
        plans = {x: verified_plan(x, features, x is setup.model) for x in _models(setup, follower)}
        networks = Networks(
            lambda own, moves: CompiledNetwork(own, moves, plans[own.model]), setup, follower, moves
        )
        networks.main, follower is None or networks.follower  # noqa: B018 - Either may refuse.
        self._attributes = watch_of(nn.ModuleList(plans))
        return networks

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except NotCompilableError as error:
            if self.requested == "compiled":
                raise ValueError(
                    f"backend='compiled' cannot run this agent: {error}. Use 'auto'."
                ) from None
            self.backend, self.reason = "torch", str(error)


def _models(setup: Setup, follower: nn.Module | None) -> list[nn.Module]:
    return [model for model in (setup.model, follower) if model is not None]


def _prepare(
    setup: Setup, follower: nn.Module | None, obstacle: str | None, moves: Moves, has_obs: bool
) -> None:
    """Check what needs no observation. Then move the weights, which a worker may not do."""
    optimizer, models = setup.optimizer, _models(setup, follower)
    assert optimizer is not None
    obstacles = [
        obstacle,
        setup.device != CPU and "the learner is on a GPU",
        setup.recurrent and setup.batched and "there is no kernel for a batch of histories",
        setup.batch_states is not batch_states and "batch_states is replaced",
        rules.why_not_fused(optimizer),
    ]
    for reason in filter(None, obstacles):
        raise NotCompilableError(reason)
    for model in models:
        require_known(model)
        watch_of(model)
    if (type(setup.model) is RecurrentSequential) != setup.recurrent:
        raise NotCompilableError("the model does not agree with `recurrent`")
    layouts = list(map(Layout, models))
    held, *others = (set(group["params"]) for group in optimizer.param_groups)
    if (
        others
        or not layouts[0].trained
        or not set(layouts[0].trained) <= held <= set(layouts[0].slots)
    ):
        raise NotCompilableError("the optimizer does not hold all parameters in one group")
    if [*layouts[0].slots.values()] != [*layouts[-1].slots.values()]:
        raise NotCompilableError("the model's target or average copy has other layers")
    if not has_obs:
        try_on_a_vector(setup.model)
    for layout in layouts:
        layout.place(moves)
    layouts[0].place_state(optimizer, moves)
