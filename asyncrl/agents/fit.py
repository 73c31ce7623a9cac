"""Check that a model can play an environment."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from asyncrl.errors import MisfitError
from asyncrl.explorers import AdditiveOU, Explorer
from asyncrl.hybrid import is_hybrid, parts_of
from asyncrl.policies.hybrid import Product
from asyncrl.q_functions import (
    ContinuousActionValue,
    DiscreteActionValue,
    DistributionalDiscreteActionValue,
    QuadraticActionValue,
)
from asyncrl.trees import leaves

_SERVED: dict[str, tuple[type, ...]] = {
    "A3C": (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box),
    "ACER": (spaces.Discrete, spaces.Box),
    "Q-learning": (spaces.Discrete,),
    "DQN": (spaces.Discrete, spaces.Box),
}


def require_served(algorithm: str, action_space: gym.Space[Any]) -> None:
    others = [name for name, kinds in _SERVED.items() if isinstance(action_space, kinds)]
    others += ["A3C"] * is_hybrid(action_space)
    if algorithm in others:
        return
    remedy = f"Use {' or '.join(others)}" if others else "Flatten it with a gymnasium.ActionWrapper"
    raise MisfitError(f"{algorithm} cannot serve the action space {action_space}. {remedy}.")


def run_once(run_model: Callable[[], Any], name: str = "model") -> Any:
    try:
        return run_model()
    except MisfitError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise MisfitError(
            f"The {name} does not take this env's observations: {cause}. "
            "Size its first layers from env.observation_space, and let phi return float32."
        ) from error


def batch_norms_of(model: nn.Module) -> list[nn.Module]:
    """Those that normalise by the batch that they are given."""
    norms = [x for x in model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    return [x for x in norms if x.training or not x.track_running_stats]


@contextlib.contextmanager
def refusing_lone_values(batch_norms: list[nn.Module]) -> Iterator[None]:
    """Raise MisfitError if one of them gets one value for each channel, which has no variance."""

    def check(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and inputs[0].ndim > 1 and inputs[0].numel() == inputs[0].shape[1]:
            raise MisfitError(
                f"{type(module).__name__} gets one value for each channel, since this agent "
                "learns from steps that it takes one at a time. Use nn.LayerNorm in its place, "
                "call .eval() on it to keep its statistics fixed, or train with DQN."
            )

    with contextlib.ExitStack() as hooks:
        for module in batch_norms:
            hooks.enter_context(module.register_forward_pre_hook(check))
        yield


def check_actor_critic(output: Any, action_space: gym.Space[Any]) -> None:
    policy, value = _usual_outputs(output, 2)
    if not isinstance(policy, Distribution) or not _is_one_value(value):
        raise MisfitError(
            "The model must return an action distribution and one value. "
            "End it with Branched(policy layers and a head, nn.Linear(width, 1))."
        )
    _check_policy(policy, action_space)


def check_acer(output: Any, action_space: gym.Space[Any]) -> None:
    require_served("ACER", action_space)
    policy, q, value = _usual_outputs(output, 3)
    discrete = isinstance(policy, Categorical) and isinstance(q, DiscreteActionValue)
    gaussian = isinstance(policy, Independent) and isinstance(policy.base_dist, Normal)
    if not (discrete or (gaussian and isinstance(q, ContinuousActionValue))):
        raise MisfitError(
            "The model must return a softmax or Gaussian policy, action values and a value. "
            "End it with ACERDiscreteActionHead or ACERContinuousActionHead."
        )
    _check_policy(policy, action_space)
    if discrete:
        _check_count("values", q.q_values.shape[-1], action_space)
    elif not _is_one_value(value) or not _is_one_value(
        run_once(lambda: q.evaluate_actions(policy.mean))
    ):
        raise MisfitError("The head's v and adv must each end in nn.Linear(width, 1).")


def check_q_function(output: Any, action_space: gym.Space[Any]) -> None:
    require_served("Q-learning", action_space)
    q_values = getattr(output, "q_values", output)
    if not torch.is_tensor(q_values) or q_values.ndim != 2:
        raise MisfitError("The model must return Q values. End it with nn.Linear(width, actions).")
    _check_count("values", q_values.shape[1], action_space)


def check_dqn(value: Any, action_space: gym.Space[Any], needs_distribution: bool) -> None:
    require_served("DQN", action_space)
    if needs_distribution and not isinstance(value, DistributionalDiscreteActionValue):
        raise MisfitError("The model must return distributions. End it with a DistributionalHead.")
    if not isinstance(value, QuadraticActionValue):
        if isinstance(action_space, spaces.Box):
            raise MisfitError(f"For actions of {action_space}, end the model with a QuadraticHead.")
        check_q_function(value, action_space)
    elif not isinstance(action_space, spaces.Box) or value.mu.numel() != action_space.low.size:
        raise _misfit(f"gives actions of {value.mu.numel()} real numbers", action_space)


def check_explorer(explorer: Explorer, action_space: gym.Space[Any]) -> None:
    is_box, serves = isinstance(action_space, spaces.Box), explorer.action_kind
    if serves == ("Discrete" if is_box else "Box"):
        raise MisfitError(
            f"{type(explorer).__name__} explores {serves} actions, but the env has "
            f"{action_space}. Use {'AdditiveOU' if is_box else 'an epsilon-greedy explorer'}."
        )
    size = spaces.flatdim(action_space)
    if isinstance(explorer, AdditiveOU) and len(explorer.sigma) not in (1, size):
        raise MisfitError(f"sigma is {explorer.sigma}; give one number, or one for each of {size}.")


def _usual_outputs(output: Any, count: int) -> Any:
    """The first so many, or Nones. Any others are for `extra_loss`."""
    if not isinstance(output, tuple) or len(output) < count:
        return [None] * count
    for extra in leaves(output[count:]):
        if not torch.is_tensor(extra) or extra.shape[:1] != (1,):
            found = list(extra.shape) if torch.is_tensor(extra) else type(extra).__name__
            raise MisfitError(
                f"For a batch of one, an extra output of the model is {found}. Return tensors "
                "of shape [batch, ...], or dicts or tuples of them."
            )
    return output[:count]


def _is_one_value(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() == 1


def _check_policy(policy: Distribution, action_space: gym.Space[Any]) -> None:
    if policy.batch_shape != (1,):
        raise MisfitError(
            f"The policy has batch shape {list(policy.batch_shape)} for one observation, not [1]. "
            "Wrap it in torch.distributions.Independent, or flatten its input."
        )
    if isinstance(policy, Product) or is_hybrid(action_space):
        _check_parts(policy, action_space)
        return
    if isinstance(policy, Categorical):
        _check_count("chooses among", policy.logits.shape[-1], action_space)
        return
    shape, wanted, base = (
        tuple(policy.event_shape),
        action_space.shape,
        getattr(policy, "base_dist", None),
    )
    if wanted is None or shape not in (wanted, (np.prod(wanted),)):
        raise _misfit(f"gives actions of shape {shape}", action_space)
    if isinstance(action_space, spaces.MultiDiscrete) and isinstance(base, Categorical):
        counts = (base.logits > -1e8).sum(-1).flatten().tolist()
        if any(np.greater(counts, action_space.nvec.flatten())):
            raise _misfit(f"chooses among {counts} actions", action_space)
    elif isinstance(base, Normal) and not isinstance(action_space, spaces.Box):
        raise _misfit("gives real numbers", action_space)


def _check_parts(policy: Distribution, action_space: gym.Space[Any]) -> None:
    if not isinstance(policy, Product):
        raise MisfitError(
            f"For actions of {action_space}, end the policy with HybridHead(env.action_space)."
        )
    parts = parts_of(action_space)
    if not is_hybrid(action_space) or len(policy.parts) != len(parts):
        raise _misfit(f"gives actions of {len(policy.parts)} parts", action_space)
    for own, part in zip(policy.parts, parts, strict=True):
        _check_policy(own, part)


def _check_count(verb: str, count: int, action_space: gym.Space[Any]) -> None:
    if not isinstance(action_space, spaces.Discrete) or action_space.n != count:
        raise _misfit(f"{verb} {count} actions", action_space)


def _misfit(offered: str, action_space: gym.Space[Any]) -> MisfitError:
    return MisfitError(
        f"The model {offered}, but the env's action space is {action_space}. "
        "Build its last layer and its head from env.action_space."
    )
