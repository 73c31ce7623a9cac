"""Choose a backend for an agent, and choose again whenever its user changes a part."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from torch import nn
from torch.optim import Optimizer

from asyncrl.network import rules
from asyncrl.network.plan import ModelWatch, NotCompilableError
from asyncrl.utils import batch_states

_Backend = TypeVar("_Backend")
_Built = TypeVar("_Built", covariant=True)


class Chooser(Protocol[_Built]):
    model: nn.Module
    optimizer: Optimizer
    phi: Callable[[Any], Any]
    batch_states: Callable[..., Any]
    training: bool

    def _backend_settings(self) -> tuple[Any, ...]: ...

    def _models(self) -> list[nn.Module]: ...

    def _replaced_method(self) -> str | None: ...

    def _compiled_backend(self) -> _Built: ...

    def _torch_backend(self) -> _Built: ...


class BackendChoice(Generic[_Backend]):
    """Attributes: `reason` says why the latest backend was chosen."""

    _watch: ModelWatch

    def __init__(self, requested: str) -> None:
        if requested not in ("auto", "torch", "compiled"):
            raise ValueError(f"backend is {requested!r}; use 'auto', 'torch' or 'compiled'.")
        self.requested, self.reason = requested, ""
        self._key: tuple[Any, ...] = ()
        # Evaluation has a backend of its own, so that it leaves a paused rollout alone.
        self._backends: dict[bool, _Backend] = {}

    def current(self, agent: Chooser[_Backend]) -> _Backend:
        """The backend for the agent as it is now, in its present mode."""
        optimizer, models = agent.optimizer, agent._models()
        key = (
            *(models, optimizer, agent.phi, agent.batch_states),
            *(agent._replaced_method(), agent._backend_settings()),
            *(rules.why_not_fused(optimizer), len(optimizer.param_groups)),
        )
        if key != self._key or self._watch.changed():
            self._backends = {}
        if agent.training not in self._backends:
            self._backends[agent.training] = self._build(agent)
            self._key, self._watch = key, ModelWatch(nn.ModuleList(models))
        return self._backends[agent.training]

    def built(self) -> list[_Backend]:
        return list(self._backends.values())

    def _build(self, agent: Chooser[_Backend]) -> _Backend:
        trained = {p for group in agent.optimizer.param_groups for p in group["params"]}
        if trained.isdisjoint(agent.model.parameters()):
            raise ValueError("The optimizer is another model's; build it from model.parameters().")
        self.reason = "it was asked for"
        if self.requested != "torch":
            try:
                if replaced := agent._replaced_method():
                    raise NotCompilableError(f"{replaced} is replaced")
                if agent.batch_states is not batch_states:
                    raise NotCompilableError("batch_states is replaced")
                backend = agent._compiled_backend()
            except NotCompilableError as obstacle:
                self.reason = str(obstacle)
                if self.requested == "compiled":
                    raise ValueError(
                        f"backend='compiled' cannot run this agent: {obstacle}. Use 'auto'."
                    ) from None
            else:
                self.reason = "every layer has a kernel"
                return backend
        return agent._torch_backend()
