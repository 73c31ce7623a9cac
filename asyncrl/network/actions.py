"""From a model's output on torch to an action for the env."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

from asyncrl.errors import MisfitError
from asyncrl.kernels.actor_critic import choose_action
from asyncrl.kernels.jit import Floats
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
    if isinstance(policy, Product):
        pairs = zip(policy.parts, _masks_of_parts(policy, legal), strict=True)
        return np.hstack([draw_action(x, deterministic, own) for x, own in pairs], dtype=np.float32)
    action = policy.mode.detach() if deterministic else _sample(policy)
    if legal is not None:  # Rounding or a NaN can pick an action that has no probability.
        is_legal = np.take_along_axis(legal, action[0].numpy()[..., None], -1)[..., 0]
        action = action if is_legal.all() else torch.as_tensor(legal.argmax(-1))[None]
    action = action.nan_to_num() if action.is_floating_point() else action
    return action.item() if action.ndim == 1 else action[0].numpy().copy()


def greedy_action(action_value: Any, legal: Legal = None) -> Any:
    """From action values for a batch of one."""
    if legal is not None:
        return best_legal(action_value.q_values[0].detach().numpy(), legal)
    (action,) = action_value.greedy_actions.numpy()
    return np.nan_to_num(action) if action.ndim else int(action)


def normal_noise(shape: int | tuple[int, ...]) -> Floats:
    return np.random.standard_normal(shape).astype(np.float32)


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


def _sample(policy: Distribution) -> Tensor:
    # The first two are quicker than torch's samplers, and draw as the compiled backend does.
    if type(policy) is Independent and type(normal := policy.base_dist) is Normal:
        noise = torch.from_numpy(normal_noise(normal.loc.shape))
        return torch.addcmul(normal.loc.detach(), normal.scale.detach(), noise)
    if type(policy) is Categorical and policy.batch_shape == (1,):
        logits = policy.logits.detach().float().contiguous().numpy()
        return torch.tensor([choose_action(logits, 0, logits.shape[1], random.random())])
    try:
        return policy.sample()
    except RuntimeError:
        if policy.entropy().isfinite().all():
            raise
        return policy.mode.detach()  # A NaN reached the policy, and this update will be dropped.
