"""Read a torch model as a tree of layers that the kernels can run."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.modules import module as torch_module

from asyncrl.kernels.layer import CONV, DENSE, IDENTITY, LSTM, RELU, TANH
from asyncrl.kernels.simd import LANES
from asyncrl.memory.flat import Slot
from asyncrl.nn import Branched, InputNormalization, RecurrentSequential, RunningNormalization
from asyncrl.policies import (
    ACERDiscreteActionHead,
    BoundedGaussianHead,
    GaussianHeadWithDiagonalCovariance,
    SoftmaxCategoricalHead,
)
from asyncrl.q_functions import DiscreteActionValueHead

_ACTIVATIONS: dict[type, int] = {nn.ReLU: RELU, nn.Tanh: TANH}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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


class Plan:
    """The layers of `model`, parents first. Raises NotCompilableError."""

    def __init__(self, model: nn.Module) -> None:
        if reason := find_customisation(model):
            raise NotCompilableError(reason)
        self.layers: list[LayerPlan] = []
        self.normalization: InputNormalization | None = None
        self.flattens_observation = False
        self._branched: set[int] = set()
        self.is_recurrent = type(model) is RecurrentSequential
        self.outputs = self._follow(model, Output())
        ends = {output.layer for output in self.outputs}
        if 0 in ends or len(ends) < len(self.outputs) or ends & {x.parent for x in self.layers}:
            raise NotCompilableError("an output has no last layer of its own")
        self.slots = {p: slot for layer in self.layers for p, slot in layer.slots().items()}
        self.size = self.layers[-1].end
        self._check_parameters(model)

    def layer(self, output: Output) -> LayerPlan:
        return self.layers[output.layer - 1]

    def has_outputs(self, *heads: type | None) -> bool:
        """Whether the outputs come from dense layers, through these heads."""
        found = [(x.head and type(x.head), self.layer(x).kind) for x in self.outputs]
        return found == [(head, DENSE) for head in heads]

    def require_same_layout(self, copy: "Plan") -> None:
        if (list(copy.slots.values()), copy.size) != (list(self.slots.values()), self.size):
            raise NotCompilableError("the model's target or average copy has other layers")

    def _follow(self, module: nn.Module, value: Output) -> list[Output]:
        if type(module) is nn.Sequential or (
            type(module) is RecurrentSequential and self.is_recurrent
        ):
            values = [value]
            for child in module:
                if len(values) != 1:
                    raise NotCompilableError("a module follows Branched")
                if type(module) is RecurrentSequential and type(child) is nn.LSTM:
                    values = [self._add_lstm(child, values[0])]
                else:
                    values = self._follow(child, values[0])
            return values
        if type(module) is Branched:
            return self._branch(list(module.child_modules), value)
        if type(module) is ACERDiscreteActionHead:
            return self._branch([module.pi, module.q], value)
        return [self._apply(module, value)]

    def _branch(self, children: list[nn.Module], value: Output) -> list[Output]:
        self._branched.add(value.layer)
        return [end for child in children for end in self._follow(child, value)]

    def _apply(self, module: nn.Module, value: Output) -> Output:
        kind, own = type(module), value.layer not in self._branched
        if value.head:
            raise NotCompilableError(f"{kind.__name__} follows the head")
        if kind is nn.Identity:
            return value
        is_gaussian = kind is GaussianHeadWithDiagonalCovariance and module.var_func is softplus
        if is_gaussian or kind in (
            SoftmaxCategoricalHead,
            BoundedGaussianHead,
            DiscreteActionValueHead,
        ):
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


def find_customisation(model: nn.Module) -> str | None:
    """Describe a hook or a replaced `forward`, which the types of the modules do not show."""
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a global module hook is registered"
    for module in model.modules():
        if "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS):
            return f"{type(module).__name__} has a hook or a replaced forward"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()):
        return "a parameter has a hook"
    return None


class ModelWatch:
    """Notices cheaply, once per rollout, that a user has hooked, frozen or swapped a part."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._registries = [getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS] + [
            getattr(module, name)
            for module in model.modules()
            for name in (*_HOOKS, "_modules", "_parameters", "_buffers")
        ]
        self._entries = [dict(registry) for registry in self._registries]
        self._flags = self._parameter_flags()

    def changed(self) -> bool:
        try:  # Dicts compare by identity first, so only a swapped tensor reaches its own ==.
            return self._registries != self._entries or self._parameter_flags() != self._flags
        except RuntimeError:
            return True

    def _parameter_flags(self) -> list[tuple[bool, bool, int]]:
        return [(p.requires_grad, not p._backward_hooks, p.data_ptr()) for p in self._parameters]
