"""Read a torch model as a graph that the kernels can run, by tracing it on an observation."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributions, nn

from asyncrl import policies, q_functions
from asyncrl.network import graph as kinds
from asyncrl.network.attributes import AttributeWatch
from asyncrl.network.graph import Op
from asyncrl.network.heads import is_policy_head
from asyncrl.network.layout import Layout
from asyncrl.network.modules import require_known
from asyncrl.network.operations import RULES, dense
from asyncrl.network.tracer import Tracer
from asyncrl.network.watch import ModelWatch, NotCompilableError
from asyncrl.nn import Branched, FactorizedNoisyLinear, RecurrentSequential
from asyncrl.nn.input_normalization import NORMALIZATIONS
from asyncrl.q_functions import DiscreteActionValue, DiscreteActionValueHead
from asyncrl.trees import leaves, map_leaves

_TORCH_HEADS = q_functions.DistributionalHead, q_functions.QuadraticHead
_REGISTRIES = "_parameters", "_buffers", "_modules"
_USUAL = {
    *(nn.Linear, nn.Conv2d, nn.LSTM, nn.GRU, nn.ReLU, nn.Flatten, policies.ACERDiscreteActionHead),
    *(Branched, RecurrentSequential, *NORMALIZATIONS),
}
_OWN_VARIANCE = policies.GaussianHeadWithStateIndependentCovariance


class UnsuitableInputError(NotCompilableError):
    """The model's `forward` raised an exception."""


class Field(NamedTuple):
    """One array of an observation."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    is_bytes: bool


class Output(NamedTuple):
    """A table that the kernels end with, and the head that follows it, if any."""

    op: Op
    tensor: Tensor  # As torch computed it for the traced batch.
    head: Any = None


class Join:
    """What torch makes from outputs, after the kernels have run."""

    def __init__(self, function: Callable[..., Any], *parts: "Output | Join") -> None:
        self.function, self.parts = function, parts

    def __getattr__(self, name: str) -> Any:
        raise NotCompilableError("the model's forward goes on after a head")


class Plan:
    """The graph of `model` for batches like `batch`. Raises NotCompilableError.

    A recurrent model reads the batch as one sequence. `still` may have copies of its parameters
    and buffers, to use in their place until it is emptied.

    Attributes:
        ops: Those that the outputs depend on, parents first.
        outputs: Where the kernels end.
        has_torch_heads: Whether a head that no kernel knows, such as C51's, follows them.
        memories: The recurrent modules.
        sources, buffers: The tensors that constants are computed from; those that are buffers.
        watch: Of the Python values that the graph holds as constants.
    """

    def __init__(self, model: nn.Module, batch: Any, still: dict[Tensor, Tensor]) -> None:
        require_known(model)
        self.layout, self.watch = Layout(model), watch_of(model)
        self.model, self.model_watch = model, ModelWatch(model)
        self.slots, self.size = self.layout.slots, self.layout.size
        self.memories: list[nn.RNNBase] = []
        self.has_torch_heads = False
        self._tracer = tracer = Tracer(self.layout, RULES, len(leaves(batch)[0]), still)
        self._copies: dict[nn.Module, tuple[nn.Module, list[dict[str, Any]]]] = {}
        try:
            with torch.inference_mode(False), torch.enable_grad():
                self._result = self._trace(self._copy(model), map_leaves(torch.clone, batch))
            if tracer.error:
                raise tracer.error
        except NotCompilableError:
            raise
        except Exception as error:
            shapes = map_leaves(lambda x: tuple(x.shape[1:]), batch)
            cause = str(error).partition("\n")[0]
            raise UnsuitableInputError(
                f"the model cannot take an input of shape {shapes} while it is traced ({cause})"
            ) from None
        finally:
            if changed := self.watch.change():
                self.watch.undo()
        if changed := changed or self._attribute_that_was_set():
            raise NotCompilableError(f"the model's forward changes {changed}")
        self.outputs = list(_outputs_in(self._result))
        if _has_own_backward([output.tensor for output in self.outputs]):
            raise NotCompilableError("there is no kernel for a torch.autograd.Function")
        needed = {output.op for output in self.outputs}
        for op in reversed(tracer.graph.ops):
            needed.update(op.inputs if op in needed else ())
        self.ops = [op for op in tracer.graph.ops if op in needed]
        used = {x for op in self.ops for x in op.reads}
        self.sources, self.buffers = list(used), [x for x in model.buffers() if x in used]
        del self._tracer, self._copies

    def apply_heads(self, tensors: list[Tensor]) -> Any:
        """What the model's `forward` returns, given the tables [rows, width] of `outputs`."""
        return _apply_heads(self._result, iter(tensors))

    def _trace(self, model: nn.Module, x: Any) -> Output | Join:
        tracer = self._tracer
        for path, tensor in _with_paths(x):
            field = Field(path, tuple(tensor.shape[1:]), tensor.dtype == torch.uint8)
            tracer.bind(tensor, tracer.graph.add(kinds.INPUT, [tensor[0].numel()], source=field))
        for layer in model if type(model) is RecurrentSequential else [model]:
            if isinstance(layer, nn.LSTM | nn.GRU):
                x = self._remember(layer, x)
            else:
                with tracer:
                    x = layer(x)
        with tracer:
            result = self._end(x)
        if type(x) in (tuple, list):  # Losses find the policy and the values by their place.
            self.has_torch_heads |= any(len([*_outputs_in(x)]) != 1 for x in result.parts[:2])  # type: ignore[union-attr]
        return result

    def _remember(self, module: nn.LSTM | nn.GRU, x: Tensor) -> Tensor:
        """Each layer is a dense one for its input, another for its state, and a cell."""
        if module.bidirectional or module.proj_size or module.dropout or x.ndim != 2:
            raise NotCompilableError(f"there is no kernel for {module}")
        tracer, size, op = self._tracer, module.hidden_size, self._tracer.vector(x)
        for depth in range(module.num_layers):
            place = len(self.memories), depth
            state, sums = tracer.graph.add(kinds.STATE, [size], source=place), []
            for side, parent in [("ih", op), ("hh", state)]:
                weight, bias = (
                    getattr(module, f"{x}_{side}_l{depth}", None) for x in ("weight", "bias")
                )
                sums.append(dense(tracer, parent, weight, bias))  # type: ignore[arg-type]
            op = tracer.graph.add(module.mode.lower(), [size], *sums, source=place)
            sums[0].needs_grad = sums[1].needs_grad = op.needs_grad
        self.memories.append(module)
        still = {name: tracer.still.get(p, p) for name, p in module.named_parameters()}
        tracer.bind(result := torch.func.functional_call(module, still, x)[0], op)
        return result

    def _copy(self, module: Any) -> Any:
        """It shares the parameters, but stops at heads, and keeps any attribute that is set."""
        if module is None or module in self._copies:
            return None if module is None else self._copies[module][0]
        twin = object.__new__(type(module))
        fields = vars(twin)
        fields.update({k: dict(x) if k in _REGISTRIES else x for k, x in vars(module).items()})
        fields["_modules"] = {name: self._copy(x) for name, x in module._modules.items()}
        if _is_head(module):
            fields["forward"] = functools.partial(self._head, module)
        elif type(module) is FactorizedNoisyLinear:
            fields["_draw"] = functools.partial(self._noise, module)
        elif type(module) is policies.ACERDiscreteActionHead:
            fields["forward"] = lambda x: Join(
                _with_value, *map(self._end, (twin.pi(x), twin.q(x)))
            )
        self._copies[module] = twin, [dict(x) for x in _tables_of(twin)]
        return twin

    def _attribute_that_was_set(self) -> str | None:
        for twin, tables in self._copies.values():
            for new, old in zip(_tables_of(twin), tables, strict=True):
                for name, value in new.items():
                    if value is not old.get(name, self) and not isinstance(twin, nn.RNNBase):
                        return name
        return None

    def _noise(self, layer: FactorizedNoisyLinear) -> Tensor:
        """A constant that the record draws anew. While tracing it is a ramp, to spare the seed."""
        ramp = np.linspace(-1, 2, sum(layer.mu.weight.size()), dtype=np.float32)
        graph, noise = self._tracer.graph, torch.from_numpy(ramp)
        op = graph.add(kinds.CONSTANT, ramp.shape, value=ramp.copy, source=layer._draw)
        with torch._C.DisableTorchFunction():
            self._tracer.bind(noise, op, is_batch=False)
        return noise

    def _head(self, head: Any, x: Any) -> Join:
        if type(head) in _TORCH_HEADS:
            self.has_torch_heads = True
            return Join(head.forward, self._end(x))
        if type(head) is _OWN_VARIANCE:
            x = torch.cat([x, head.var_param.expand_as(x)], 1)
            head = policies.GaussianHeadWithDiagonalCovariance(head.var_func)
        return Join(_same, self._output(x, head))

    def _end(self, x: Any) -> Output | Join:
        """What `forward` returned, as outputs and the way to put them together."""
        if isinstance(x, Join | Tensor):
            return x if isinstance(x, Join) else self._output(x, None)
        if type(x) is DiscreteActionValue:
            return self._output(x.q_values, DiscreteActionValueHead())
        if isinstance(x, distributions.Distribution):
            return self._distribution(x)
        if type(x) is dict:
            keys = list(x)
            return Join(lambda *z: dict(zip(keys, z, strict=True)), *map(self._end, x.values()))
        if isinstance(x, tuple | list):
            make: Any = getattr(x, "_make", type(x))
            return Join(lambda *z: make(z), *map(self._end, x))
        raise NotCompilableError(f"the model's forward returns a {type(x).__name__}")

    def _distribution(self, policy: Any) -> Output:
        """As the head that would make it."""
        tracer, inner = self._tracer, getattr(policy, "base_dist", None)
        if type(policy) is distributions.Categorical and policy in tracer.distributions:
            logits, probs = (tracer.distributions[policy][name] for name in ("logits", "probs"))
            source, is_log = tracer.softmaxes.get(
                logits if probs is None else probs, (logits, True)
            )
            if source is not None and is_log == (probs is None):
                return self._output(source, policies.SoftmaxCategoricalHead())
        is_vector = type(policy) is distributions.Independent and len(policy.event_shape) == 1
        if is_vector and type(inner) is distributions.Normal and inner in tracer.distributions:
            mean, scale = (tracer.distributions[inner][name] for name in ("loc", "scale"))
            table = torch.cat([mean, torch.as_tensor(scale).log().expand(mean.shape)], 1)
            head = policies.GaussianHeadWithDiagonalCovariance(lambda x: torch.exp(2 * x))
            return self._output(table, head)
        raise NotCompilableError(f"there is no kernel for this {type(policy).__name__}")

    def _output(self, x: Any, head: Any) -> Output:
        """It is a copy, which losses may write to."""
        tracer = self._tracer
        with torch._C.DisableTorchFunction():
            is_table = isinstance(x, Tensor) and (head is None or x.ndim == 2 or tracer.rows == 1)
            if not (is_table and x.dtype == torch.float32 and tracer.is_traced(x)):
                raise NotCompilableError("an output is not a table of float32 that the model made")
            (ids,) = tracer.columns(tracer.ids(x))
            if len(ids) * tracer.rows != x.numel():
                raise NotCompilableError("an output has no row for each observation")
            return Output(tracer.graph.mix(ids[:, None]), x.clone(), head)


def watch_of(model: nn.Module) -> AttributeWatch:
    """A head is not traced, so it may change. The usual layers read only their tensors."""
    heads = {x for module in model.modules() if _is_head(module) for x in module.modules()}
    others = [x for x in model.modules() if x in heads or type(x) in _USUAL]
    return AttributeWatch([x for x in model.modules() if x not in others], others)


def _has_own_backward(tensors: list[Tensor]) -> bool:
    found = {x.grad_fn for x in tensors if x.grad_fn}
    pending = list(found)
    while pending:
        parents = {node for node, _ in pending.pop().next_functions if node} - found
        found |= parents
        pending += parents
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in found)


def _is_head(module: nn.Module) -> bool:
    others = *_TORCH_HEADS, _OWN_VARIANCE, DiscreteActionValueHead
    return is_policy_head(module) or type(module) in others


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), *(vars(module)[name] for name in _REGISTRIES)]


def _with_paths(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(tree, Tensor):
        yield path, tree
    else:
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _with_paths(item, (*path, key))


def _outputs_in(value: Output | Join) -> Iterator[Output]:
    if isinstance(value, Output):
        yield value
    else:
        for part in value.parts:
            yield from _outputs_in(part)


def _apply_heads(value: Output | Join, tables: Iterator[Tensor]) -> Any:
    if isinstance(value, Join):
        return value.function(*(_apply_heads(part, tables) for part in value.parts))
    table = next(tables)
    if value.head is not None:
        return value.head.forward(table)
    return table if value.tensor.ndim == 2 else table.reshape(-1, *value.tensor.shape[1:])


def _same(x: Any) -> Any:
    return x


def _with_value(policy: Any, q: Any) -> tuple[Any, Any, Tensor]:
    """As `ACERDiscreteActionHead` ends."""
    return policy, q, (policy.probs * q.q_values).sum(1)
