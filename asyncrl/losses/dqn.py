"""The losses of the DQN family, for a batch of B transitions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss


class Lesson(NamedTuple):
    """What a batch teaches. Each is [B], as an array or a tensor."""

    actions: Any
    returns: Any  # The discounted rewards between the state and the next state.
    discounts: Any  # gamma ** steps, or 0 where the next state is terminal.
    weights: Any  # Of each transition's loss in the total.


class Losses(NamedTuple):
    """Each is [B]."""

    losses: Tensor
    q: Tensor  # Of the actions taken.
    td_errors: Tensor
    surprises: Tensor  # What a priority is made from.


def dqn_losses(
    value: Any,
    target: Any,
    chooser: Any,
    lesson: Lesson,
    clip_delta: bool,
    legal: Tensor | None = None,
) -> Losses:
    """Losses toward returns + discounts * Q_target(next state, the chooser's best action).

    Args:
        value: The model's action values, for the states.
        target: The target model's, for the next states.
        chooser: `target` itself (Mnih et al. 2015) or, for double Q-learning, the model's own
            values for the next states (van Hasselt et al. 2016).
        clip_delta: Use the Huber loss, and not half the squared error.
        legal: [B, actions], those that the chooser may pick.
    """
    if legal is None:
        best = chooser.greedy_actions
    else:
        best = chooser.q_values.detach().masked_fill(~legal, -torch.inf).argmax(1)
    goals = lesson.returns + lesson.discounts * target.evaluate_actions(best).detach()
    q = value.evaluate_actions(lesson.actions)
    errors = (q - goals).detach()
    if hasattr(value, "log_probs"):
        rows, atoms = torch.arange(len(q)), value.z_values
        moved = lesson.returns[:, None] + lesson.discounts[:, None] * atoms
        wanted = project(moved, target.log_probs[rows, best].detach().exp(), atoms)
        cross_entropy = -(wanted * value.log_probs[rows, lesson.actions]).sum(1)
        divergence = cross_entropy.detach() + torch.xlogy(wanted, wanted).sum(1)
        return Losses(cross_entropy, q.detach(), errors, divergence)
    losses = huber_loss(q, goals, reduction="none") if clip_delta else 0.5 * (q - goals).square()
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
