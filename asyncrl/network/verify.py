"""Trace a model, and hold the kernels to torch on it before they are trusted."""

import contextlib
import warnings
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.kernels.layer import zeros
from asyncrl.memory.limit import release_freed_memory
from asyncrl.network.graph import EMBEDDING
from asyncrl.network.inputs import CPU
from asyncrl.network.plan import Plan, UnsuitableInputError
from asyncrl.network.record import Record
from asyncrl.network.watch import NotCompilableError
from asyncrl.trees import leaves, map_leaves
from asyncrl.utils.batch import batch_states, identity

_IN_USE = weakref.WeakValueDictionary[Any, Plan]()
_ROWS = 3
_NEARLY_ZERO = 1e-3
# Far above rounding, even if that tips a ReLU over, and far below any mistake in a graph.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 5e-2


def verified_plan(model: nn.Module, features: Any, gradients: bool = True) -> Plan:
    """The plan for observations like `features`. Raises NotCompilableError.

    A plan that is still in use is not made again.
    """
    example = batch_states([features], CPU, identity)
    key = id(model), gradients, repr(map_leaves(lambda x: (x.shape, x.dtype), example))
    if (plan := _IN_USE.get(key)) is None or plan.model_watch.changed() or plan.watch.change():
        plan = _IN_USE[key] = _verified(model, example, gradients)
        release_freed_memory()  # Or each worker would keep the check's copies of the weights.
    return plan


def _verified(model: nn.Module, example: Any, gradients: bool) -> Plan:
    """It is traced on a few rows, and must also fit a trace on one, so it holds for any count."""
    noise, tensors = np.random.default_rng(0), [*model.parameters(), *model.buffers()]
    with torch.inference_mode(False):  # Other workers may be changing the originals.
        still = {x: _copy_of(x, noise) for x in tensors}
    first = map_leaves(lambda x: x.nan_to_num(0, 0, 0) if x.is_floating_point() else x, example)
    try:
        single = Plan(model, first, still)
    except UnsuitableInputError:  # The kernels read any number as a float.
        single = Plan(model, first := map_leaves(Tensor.float, first), still)
    has_indices = any(op.kind == EMBEDDING for op in single.ops)
    batch = map_leaves(lambda x: _varied(x, None if has_indices else noise), first)
    plan = Plan(model, batch, still)
    flat = zeros(plan.size)
    for parameter in plan.slots:
        plan.layout.view(torch.from_numpy(flat), parameter).copy_(still[parameter].detach())
    record = Record(plan, _ROWS, flat)
    record.noises = []  # The traces' noise then stays.
    for traced, rows in [(single, first), (plan, batch)]:
        record.begin()
        for t in range(len(leaves(rows)[0])):
            record.forward(map_leaves(lambda x, t=t: x[t].numpy(), rows))  # type: ignore[misc]
        _compare_outputs(record, traced)
    if gradients:
        _compare_gradients(record, noise, still)
    still.clear()
    return plan


def try_on_a_vector(model: nn.Module) -> None:
    """With no observation yet, raise NotCompilableError if a likely one shows a reason."""
    first = next(model.parameters())
    if first.ndim == 2 and not any(
        isinstance(x, nn.Conv2d | nn.Embedding) for x in model.modules()
    ):
        with contextlib.suppress(UnsuitableInputError), warnings.catch_warnings(action="ignore"):
            Plan(model, torch.zeros(1, first.shape[1]), {})


def _copy_of(tensor: Tensor, noise: np.random.Generator) -> Tensor:
    """Weights that start at zero would hide all that comes before them, so they get noise."""
    copy = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter) and copy.abs().max() < _NEARLY_ZERO:
        copy += torch.from_numpy(np.asarray(noise.uniform(0, 0.1, copy.shape), np.float32))
    return copy.requires_grad_(tensor.requires_grad)


def _varied(row: Tensor, noise: np.random.Generator | None) -> Tensor:
    """The row, and others like it. Without `noise` they are the same."""
    rows = np.repeat(row.numpy(), _ROWS, 0)
    if noise and rows.dtype.kind == "f":
        rows[1:] += noise.normal(0, 0.5, rows[1:].shape)
        rows = np.abs(rows) if rows[0].min() >= 0 else rows  # It may be a mask, or a count.
    elif noise and rows.dtype == np.uint8:
        rows[1:] ^= noise.integers(0, 256, rows[1:].shape, np.uint8)
    return torch.from_numpy(rows)


def _compare_outputs(record: Record, traced: Plan) -> None:
    if [type(x.head) for x in traced.outputs] != [type(x.head) for x in record.plan.outputs]:
        raise NotCompilableError("the model's outputs depend on the size of the batch")
    for table, width, output in zip(
        record.tables.values, record.tables.widths, traced.outputs, strict=True
    ):
        got, want = table[: record.steps, :width].ravel(), output.tensor.detach().numpy().ravel()
        if got.size != want.size or _differs(got, want, _OUTPUT_TOLERANCE, 1e-5):
            raise NotCompilableError("its trace does not give torch's outputs")


@torch.enable_grad()
def _compare_gradients(
    record: Record, noise: np.random.Generator, still: dict[Tensor, Tensor]
) -> None:
    plan, total = record.plan, torch.zeros(())
    for table, output in zip(record.tables.grads, plan.outputs, strict=True):
        grads = noise.standard_normal((_ROWS, output.op.size), np.float32)
        table[:, : output.op.size] = grads
        total = total + output.tensor.flatten() @ torch.from_numpy(grads).flatten()
    if not total.requires_grad:
        raise NotCompilableError("no output has a gradient")
    wanted = torch.autograd.grad(
        total, [still[p] for p in plan.layout.trained], materialize_grads=True
    )
    norm, flat = record.backward(_ROWS), zeros(plan.size)
    record.add_gradient(_ROWS, flat)
    for parameter, want in zip(plan.layout.trained, wanted, strict=True):
        got = plan.layout.view(torch.from_numpy(flat), parameter).numpy()
        if _differs(got, want.numpy(), _GRADIENT_TOLERANCE, 1e-5 * norm):
            raise NotCompilableError("its trace does not give torch's gradients")


@np.errstate(all="ignore")
def _differs(got: Any, want: Any, share: float, floor: float) -> bool:
    """Where torch itself is not finite, there is nothing to compare."""
    size = np.linalg.norm(want)
    return bool(np.isfinite(size) and not np.linalg.norm(got - want) <= share * size + floor)
