"""From a model's output on torch to an action for the env."""

import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal

from asyncrl.errors import MisfitError
from asyncrl.kernels.policy import choose
from asyncrl.masks import NEVER, Legal, best_legal, require_width
from asyncrl.policies.hybrid import Product


def restrict(policy: Any, legal: Legal) -> Any:
    """The policy, given that its action is legal. `legal` may have a row for each of the batch."""
    if legal is None:
        return policy
    if isinstance(policy, Product):
        return Product(list(map(restrict, policy.parts, _masks_of_parts(policy, legal))))
    if isinstance(policy, Independent):
        choices = restrict(policy.base_dist, legal)
        return Independent(choices, policy.reinterpreted_batch_ndims, validate_args=False)
    if not isinstance(policy, Categorical):
        raise MisfitError(
            f"The env gives an action mask, which cannot limit a {type(policy).__name__} policy. "
            "Use SoftmaxCategoricalHead or MultiCategoricalHead."
        )
    require_width(legal, policy.logits.shape[1:])
    logits = policy.logits.masked_fill(torch.from_numpy(~legal).to(policy.logits.device), NEVER)
    return Categorical(logits=logits, validate_args=False)


def draw_action(policy: Distribution, deterministic: bool, legal: Legal) -> Any:
    """From a policy for a batch of one."""
    if type(policy) is Categorical and policy.batch_shape == (1,) and not deterministic:
        logits = policy.logits.detach().float().contiguous().numpy()
        action = choose(logits, 0, 0, logits.shape[1], random.random())
        return action if legal is None or legal[action] else int(legal.argmax())
    actions = draw_actions(policy, deterministic, None if legal is None else legal[None])
    return actions.item() if actions.ndim == 1 else actions[0]


def draw_actions(policy: Any, deterministic: bool, legal: Legal) -> NDArray[Any]:
    """One for each row. From the same seed, they are those that the compiled backend draws."""
    if not isinstance(policy, Product):
        return _draw(policy, deterministic, legal, None)
    sizes = [part.event_shape.numel() for part in policy.parts]
    shape = policy.batch_shape[0], sum(sizes)
    noise = np.zeros(shape) if deterministic else np.random.standard_normal(shape)
    noises = np.split(noise, np.cumsum(sizes[:-1]), axis=1)
    each = zip(policy.parts, _masks_of_parts(policy, legal), noises, strict=True)
    columns = [_draw(part, deterministic, mask, own) for part, mask, own in each]
    return np.column_stack(columns).astype(np.float32)


def greedy_action(action_value: Any, legal: Legal = None) -> Any:
    """From action values for a batch of one."""
    if legal is not None:
        return best_legal(action_value.q_values[0].detach().numpy(), legal)
    (action,) = action_value.greedy_actions.numpy()
    return np.nan_to_num(action) if action.ndim else int(action)


def _masks_of_parts(policy: Product, legal: Legal) -> list[Legal]:
    """`legal` has a row for each choice. A part that is no choice gets None."""
    masks: list[Legal] = []
    row = 0
    for part in policy.parts:
        choices = getattr(part, "base_dist", part)
        if legal is None or not isinstance(choices, Categorical):
            masks.append(None)
            continue
        count = part.event_shape.numel()
        rows = slice(row, row + count) if part.event_shape else row
        masks.append(legal[..., rows, : choices.logits.shape[-1]])
        row += count
    return masks


def _draw(policy: Any, deterministic: bool, legal: Legal, noise: Any) -> NDArray[Any]:
    actions = policy.mode.detach().numpy() if deterministic else _sample(policy, noise)
    if legal is not None:  # Rounding or a NaN can pick an action that has no probability.
        is_legal = np.take_along_axis(legal, actions[..., None], -1)[..., 0]
        return np.where(is_legal, actions, legal.argmax(-1))
    is_sound = actions.dtype.kind != "f" or np.isfinite(actions).all()
    return actions.copy() if is_sound else np.nan_to_num(actions)


@np.errstate(all="ignore")  # What is not finite shows in the gradient's norm.
def _sample(policy: Any, noise: Any) -> NDArray[Any]:
    """Our heads' distributions turn standard normal `noise` into actions, as the kernels do."""
    base = policy.base_dist if type(policy) is Independent else policy
    if type(base) not in (Normal, Categorical, Bernoulli):
        try:
            return policy.sample().numpy()
        except RuntimeError:
            if policy.entropy().isfinite().all():
                raise
            return policy.mode.detach().numpy()  # This update will be dropped.
    shape = base.batch_shape
    noise = np.random.standard_normal(shape) if noise is None else noise.reshape(shape)
    if type(base) is Normal:
        mean = base.loc.detach().numpy()
        return (mean + base.scale.detach().numpy() * noise).astype(mean.dtype)
    draws, probs = torch.special.ndtr(torch.from_numpy(noise)).numpy(), base.probs.detach().numpy()
    if type(base) is Bernoulli:
        return (draws < probs).astype(probs.dtype)
    sums = probs.cumsum(-1)
    return (sums[..., :-1] <= draws[..., None] * sums[..., -1:]).sum(-1)
