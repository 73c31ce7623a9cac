"""The temporal-difference loss of every Q-learner, for a batch of B transitions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import huber_loss

from asyncrl.kernels.jit import Floats
from asyncrl.kernels.td import td_gradient
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import PLAIN, Outputs, Tables
from asyncrl.masks import Legal


class Batch(NamedTuple):
    """Transitions, whose targets are returns + discounts * Q_target(next state, best action)."""

    actions: NDArray[Any]
    returns: Floats  # The discounted rewards between the state and the next state.
    discounts: Floats  # gamma ** steps, or 0 where the next state is terminal.
    weights: Floats  # Of each transition's loss in the total.
    # The target model's outputs for the next states, and those that pick the best action: the
    # same (Mnih et al. 2015), or the model's own (van Hasselt et al. 2016).
    ahead: tuple[Outputs, Outputs] | None = None
    next_legal: Legal = None  # [B, actions]

    @classmethod
    @np.errstate(over="ignore")  # An overflow shows in the loss.
    def of_targets(cls, actions: NDArray[Any], targets: list[float]) -> "Batch":
        """Transitions whose targets are known, with equal weights."""
        rows = np.array([targets, [0] * len(targets), [1] * len(targets)], np.float32)
        return cls(actions, rows[0], rows[1], rows[2])


class Margin(NamedTuple):
    size: float
    weights: Floats  # [B], with 0 for a transition that is no demonstration.


class Losses(NamedTuple):
    """Each is [B]."""

    losses: Tensor
    q: Tensor  # Of the actions taken.
    q_errors: Tensor
    td_errors: Tensor  # For priorities: `q_errors` or, between distributions, the KL divergence.


def td_losses(value: Any, batch: Batch, clip_delta: bool) -> Losses:
    """Half the squared errors, the Huber loss if `clip_delta`, or C51's cross-entropy.

    `value` is the model's action values, for the batch's states.
    """
    device = (value.q_values if hasattr(value, "q_values") else value.v).device
    actions, returns, discounts = (torch.from_numpy(x).to(device) for x in batch[:3])
    q, targets = value.evaluate_actions(actions), returns
    if batch.ahead is not None:
        target, chooser = (outputs.tensors() for outputs in batch.ahead)
        best = _best_actions(chooser, batch.next_legal)
        targets = returns + discounts * target.evaluate_actions(best).detach()
    errors = (q - targets).detach()
    if batch.ahead is not None and hasattr(value, "log_probs"):
        rows, atoms = torch.arange(len(q)), value.z_values
        moved = returns[:, None] + discounts[:, None] * atoms
        wanted = project(moved, target.log_probs[rows, best].detach().exp(), atoms)
        cross_entropy = -(wanted * value.log_probs[rows, actions]).sum(1)
        divergence = cross_entropy.detach() + torch.xlogy(wanted, wanted).sum(1)
        return Losses(cross_entropy, q.detach(), errors, divergence)
    losses = huber_loss(q, targets, reduction="none") if clip_delta else (q - targets).square() / 2
    return Losses(losses, q.detach(), errors, errors)


def margin_losses(value: Any, actions: Tensor, margin: float) -> Tensor:
    """max over a of (Q(a) + margin, unless a was shown) - Q(shown) (Hester et al. 2018).

    A quadratic Q has no gap between actions, so there it is the best value less the shown one.
    """
    shown = value.evaluate_actions(actions)
    if not hasattr(value, "q_values"):
        return value.v - shown
    margins = torch.full_like(value.q_values, margin).scatter(1, actions[:, None], 0)
    return (value.q_values + margins).max(1).values - shown


def project(values: Tensor, probs: Tensor, atoms: Tensor) -> Tensor:
    """Share each value's probability between its two nearest atoms (Bellemare et al. 2017).

    Args:
        values, probs: [B, N], a distribution for each transition.
        atoms: [N], evenly spaced.
    """
    last = len(atoms) - 1
    places = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    below = places.nan_to_num().floor().clamp(max=last - 1).long()
    above_share = probs * (places - below)
    projected = torch.zeros_like(probs).scatter_add_(1, below, probs - above_share)
    return projected.scatter_add_(1, below + 1, above_share)


@dataclasses.dataclass
class TdLoss(Loss):
    """The weighted sum of `td_losses` over batches of the same states, and of `margin_losses`.

    Its statistics are that `loss` and, of the first batch, `mean_q`, `mean_td_error` and the
    `td_errors` [B].
    """

    batches: Sequence[Batch]
    clip_delta: bool = False
    margin: Margin | None = None

    def __post_init__(self) -> None:
        self.rows = len(self.batches[0].actions)

    def __call__(self, output: Any) -> tuple[Tensor, LossStatistics]:
        each = [td_losses(output, batch, self.clip_delta) for batch in self.batches]
        _, q, q_errors, td_errors = each[0]
        terms = [(x.losses, batch.weights) for x, batch in zip(each, self.batches, strict=True)]
        if self.margin is not None:
            shown = torch.from_numpy(self.batches[0].actions).to(q.device)
            terms.append((margin_losses(output, shown, self.margin.size), self.margin.weights))
        first, *rest = (
            losses * torch.from_numpy(weights).to(q.device) for losses, weights in terms
        )
        loss = sum(rest, first).sum()
        means = q.mean().item(), q_errors.abs().mean().item()
        return loss, _statistics(td_errors.cpu().numpy(), loss.item(), *means)

    def gradient(self, tables: Tables) -> LossStatistics | None:
        if tables.heads != (PLAIN,):
            return None
        (q,), (total,), (width,) = tables.values, tables.grads, tables.widths
        td_errors, loss, mean_q, mean_error = self._differentiate(self.batches[0], q, width, total)
        for batch in self.batches[1:]:
            loss += self._differentiate(batch, q, width, grads := np.zeros_like(total))[1]
            total += grads
        if self.margin is not None:
            actions = self.batches[0].actions
            loss += _add_margin_gradient(q[: self.rows, :width], actions, self.margin, total)
        return _statistics(td_errors, loss, mean_q, mean_error)

    def is_finite(self, statistics: LossStatistics) -> bool:
        """The Huber loss's gradient would hide an infinite target."""
        return not self.clip_delta or math.isfinite(statistics["loss"])

    def _differentiate(self, batch: Batch, q: Floats, width: int, grads: Floats) -> Any:
        if batch.ahead is None:
            target = chooser = q  # Its discounts are 0.
        else:
            target, chooser = batch.ahead[0].arrays[0], batch.ahead[1].arrays[0]
        if batch.next_legal is not None:
            chooser = np.where(batch.next_legal, chooser, np.float32(-np.inf))
        return td_gradient((q, target, chooser), width, batch[:4], self.clip_delta, grads)

    @staticmethod
    def warm_up() -> None:
        row = np.zeros((1, 1), np.float32)
        td_gradient((row, row, row), 1, (np.zeros(1, np.int64), row[0], row[0], row[0]), True, row)


def _statistics(td_errors: Floats, loss: float, mean_q: float, error: float) -> LossStatistics:
    return {"td_errors": td_errors, "loss": loss, "mean_q": mean_q, "mean_td_error": error}


def _best_actions(value: Any, legal: Legal) -> Tensor:
    if legal is None:
        return value.greedy_actions
    is_illegal = torch.from_numpy(~legal).to(value.q_values.device)
    return value.q_values.detach().masked_fill(is_illegal, -torch.inf).argmax(1)


def _add_margin_gradient(q: Floats, actions: Any, margin: Margin, grads: Floats) -> float:
    """That of `margin_losses`, in closed form. Returns the weighted loss."""
    rows, raised = np.arange(len(q)), q + np.float32(margin.size)
    raised[rows, actions] = shown = q[rows, actions]
    rivals = raised.argmax(1)
    grads[rows, rivals] += margin.weights
    grads[rows, actions] -= margin.weights
    return float(margin.weights @ (raised[rows, rivals] - shown))
