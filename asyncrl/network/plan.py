"""Read a torch model as a tree of layers that the kernels can run."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asyncrl import q_functions
from asyncrl.kernels.layer import CONV, DENSE, IDENTITY, LSTM, RELU, TANH
from asyncrl.kernels.simd import LANES
from asyncrl.memory.flat import Slot
from asyncrl.network.heads import is_policy_head
from asyncrl.network.watch import find_customisation
from asyncrl.nn import Branched, InputNormalization, RecurrentSequential, RunningNormalization
from asyncrl.policies import ACERDiscreteActionHead
from asyncrl.q_functions import DiscreteActionValueHead
from asyncrl.q_functions.fully_connected import FullyConnected, as_module

_ACTIVATIONS: dict[type, int] = {nn.ReLU: RELU, nn.Tanh: TANH}
_LAYERED = (
    FullyConnected,
    q_functions.FCStateQFunctionWithDiscreteAction,
    q_functions.DistributionalFCStateQFunctionWithDiscreteAction,
    q_functions.FCQuadraticStateQFunction,
)
_TORCH_HEADS = (q_functions.DuelingHead, q_functions.DistributionalHead, q_functions.QuadraticHead)


class NotCompilableError(ValueError):
    """The kernels cannot do exactly what torch would. The message says why."""


@dataclasses.dataclass
class LayerPlan:
    """A weight and its bias, stored as a matrix: a row per input, then the bias."""

    module: nn.Module
    kind: int
    weight: Tensor
    bias: Tensor | None
    parent: int  # 0 is the observation; the first layer is 1
    depth: int  # input channels, with the parent's padding
    offset: int
    activation: int = IDENTITY

    @property
    def channels(self) -> int:
        return len(self.weight) // (4 if self.kind == LSTM else 1)

    @property
    def columns(self) -> int:
        return -(-len(self.weight) // LANES) * LANES

    @property
    def rows(self) -> int:
        return self.depth * self.weight.shape[2:].numel() + 1

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.columns

    def slots(self) -> dict[Tensor, Slot]:
        strides: tuple[int, ...] = (1, self.columns)
        if self.kind == CONV:
            pixel = self.depth * self.columns
            strides += (self.weight.shape[3] * pixel, pixel)
        slots = {self.weight: Slot(self.offset, strides)}
        if self.bias is not None:
            slots[self.bias] = Slot(self.end - self.columns, (1,))
        return slots


class Output(NamedTuple):
    """A value on its way through the model."""

    layer: int = 0
    flat: bool = False
    head: Any = None  # the module that ends the model here, if any


class Join(NamedTuple):
    """A value that torch makes from others, after the kernels have run."""

    function: Callable[..., Any]
    parts: tuple["Output | Join", ...]


class Plan:
    """The layers of `model`, parents first. Raises NotCompilableError.

    Attributes:
        outputs: Where the kernels end.
        has_torch_heads: Whether a head that no kernel knows, such as C51's, follows them.
    """

    def __init__(self, model: nn.Module) -> None:
        if reason := find_customisation(model):
            raise NotCompilableError(reason)
        self.layers: list[LayerPlan] = []
        self.normalization: InputNormalization | None = None
        self.flattens_observation = self.has_torch_heads = False
        self._branched: set[int] = set()
        self.is_recurrent = type(model) is RecurrentSequential
        self._result = self._follow(model, Output())
        self.outputs = list(_outputs_in(self._result))
        ends = {output.layer for output in self.outputs}
        if 0 in ends or len(ends) < len(self.outputs) or ends & {x.parent for x in self.layers}:
            raise NotCompilableError("an output has no last layer of its own")
        if any(self.layer(output).kind != DENSE for output in self.outputs):
            raise NotCompilableError("an output's last layer is not Linear")
        self.slots = {p: slot for layer in self.layers for p, slot in layer.slots().items()}
        self.size = self.layers[-1].end
        self._check_parameters(model)

    def layer(self, output: Output) -> LayerPlan:
        return self.layers[output.layer - 1]

    def apply_heads(self, tensors: list[Tensor]) -> Any:
        """What the model's `forward` returns, given the tensors of `outputs`."""
        return _apply_heads(self._result, iter(tensors))

    def require_same_layout(self, copy: "Plan") -> None:
        if (list(copy.slots.values()), copy.size) != (list(self.slots.values()), self.size):
            raise NotCompilableError("the model's target or average copy has other layers")

    def _follow(self, module: nn.Module, value: Output | Join) -> Output | Join:
        kind = type(module)
        holds_lstms = kind is RecurrentSequential and self.is_recurrent
        if kind is nn.Sequential or kind in _LAYERED or holds_lstms:
            for child in _steps_of(module):
                if holds_lstms and type(child) is nn.LSTM and isinstance(value, Output):
                    value = self._add_lstm(child, value)
                else:
                    value = self._follow(child, value)
            return value
        if kind in _TORCH_HEADS or (kind is DiscreteActionValueHead and isinstance(value, Join)):
            self.has_torch_heads = True
            return Join(module.forward, (value,))
        if isinstance(value, Join):
            raise NotCompilableError(f"{kind.__name__} follows Branched or a head")
        if type(module) is Branched:
            return self._branch(_as_tuple, list(module.child_modules), value)
        if type(module) is ACERDiscreteActionHead:
            return self._branch(_with_value, [module.pi, module.q], value)
        return self._apply(module, value)

    def _branch(self, join: Callable[..., Any], children: list[nn.Module], value: Output) -> Join:
        self._branched.add(value.layer)
        return Join(join, tuple(self._follow(child, value) for child in children))

    def _apply(self, module: nn.Module, value: Output) -> Output:
        kind, own = type(module), value.layer not in self._branched
        if value.head:
            raise NotCompilableError(f"{kind.__name__} follows the head")
        if kind is nn.Identity:
            return value
        if is_policy_head(module) or kind is DiscreteActionValueHead:
            return value._replace(head=module)
        if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            return value._replace(flat=True)
        if type(module) is nn.Linear or type(module) is nn.Conv2d:
            return self._add_layer(module, module.weight, module.bias, value)
        is_raw = value == Output() and own and self.normalization is None
        if (type(module) is InputNormalization or type(module) is RunningNormalization) and is_raw:
            self.normalization = module
            return value
        is_bare = value.layer and own and self.layer(value).activation == IDENTITY
        if kind in _ACTIVATIONS and is_bare and self.layer(value).kind != LSTM:
            self.layer(value).activation = _ACTIVATIONS[kind]
            return value
        raise NotCompilableError(f"there is no kernel for {kind.__name__} at its place")

    def _add_lstm(self, lstm: nn.LSTM, value: Output) -> Output:
        """Two layers: a dense one for the input's weights, and one for the recurrent weights."""
        if lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size or value.head:
            raise NotCompilableError(f"there is no kernel for {lstm}")
        named = dict(lstm.named_parameters())
        value = self._add_layer(lstm, named["weight_ih_l0"], named.get("bias_ih_l0"), value)
        value = self._add_layer(lstm, named["weight_hh_l0"], named.get("bias_hh_l0"), value)
        self.layer(value).kind = LSTM
        return value

    def _add_layer(
        self, module: nn.Module, weight: Tensor, bias: Tensor | None, value: Output
    ) -> Output:
        depth, kind = weight.shape[1], CONV if isinstance(module, nn.Conv2d) else DENSE
        if isinstance(module, nn.Conv2d):
            plain = module.groups == 1 and module.dilation == (1, 1) and not value.flat
            if not plain or module.padding_mode != "zeros" or isinstance(module.padding, str):
                raise NotCompilableError(f"there is no kernel for {module}")
            depth = self.layer(value).columns if value.layer else depth
        elif value.layer == 0:
            self.flattens_observation = value.flat
        elif not value.flat:
            raise NotCompilableError(f"{type(module).__name__} follows Conv2d without Flatten")
        offset = self.layers[-1].end if self.layers else 0
        self.layers.append(LayerPlan(module, kind, weight, bias, value.layer, depth, offset))
        return Output(len(self.layers), flat=kind == DENSE)

    def _check_parameters(self, model: nn.Module) -> None:
        addresses = [p.data_ptr() for layer in self.layers for p in layer.slots()]
        if len(set(addresses)) < len(addresses):
            raise NotCompilableError("some parameters are tied")
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                raise NotCompilableError(f"parameter {name} is frozen")
            if parameter.dtype != torch.float32 or parameter not in self.slots:
                raise NotCompilableError(f"parameter {name} is not a float32 weight or bias")


def _steps_of(module: Any) -> Iterator[nn.Module]:
    for step in module if isinstance(module, nn.Sequential) else module.steps():
        child = Branched(*step) if isinstance(step, tuple) else as_module(step)
        if not isinstance(child, nn.Module):
            raise NotCompilableError(f"there is no kernel for {getattr(step, '__name__', step)}")
        yield child


def _outputs_in(value: Output | Join) -> Iterator[Output]:
    if isinstance(value, Output):
        yield value
    else:
        for part in value.parts:
            yield from _outputs_in(part)


def _apply_heads(value: Output | Join, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Join):
        return value.function(*(_apply_heads(part, tensors) for part in value.parts))
    return next(tensors) if value.head is None else value.head.forward(next(tensors))


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _with_value(policy: Any, q: Any) -> tuple[Any, Any, Tensor]:
    """As `ACERDiscreteActionHead` ends."""
    return policy, q, (policy.probs * q.q_values).sum(1)
