"""A user's model or encoder, made from the env's spaces, and the inputs that it gets."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from asyncrl.agents.fit import run_once
from asyncrl.agents.network_agent import first_layer
from asyncrl.errors import MisfitError
from asyncrl.network.inputs import CPU, evaluating
from asyncrl.nn import InputNormalization, Recurrent, RecurrentSequential, RunningNormalization
from asyncrl.observations import numeric_part, observation_reader
from asyncrl.utils.batch import batch_states


class RawInputs:
    """A `phi` that keeps an observation's structure and values.

    Whole numbers become int64, for an embedding, and all else float32. Bytes count as pixels:
    they become float32, unless the model begins with an `InputNormalization`, which reads them.
    """

    reads_only_numbers = True

    def __init__(self, space: Any, model: nn.Module) -> None:
        self.space = numeric_part(space)
        self._keeps_bytes = isinstance(first_layer(model), InputNormalization)

    def __call__(self, obs: Any) -> Any:
        return self.convert(obs, lambda field, dtype: np.asarray(field, dtype))

    def convert(self, obs: Any, cast: Callable[[Any, str], Any], space: Any = None) -> Any:
        """Call `cast` on each field, with the name of the dtype that the model takes."""
        space = self.space if space is None else space
        if isinstance(space, spaces.Dict):
            return {key: self.convert(obs[key], cast, x) for key, x in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.convert(obs[i], cast, x) for i, x in enumerate(space))
        if isinstance(space, spaces.Box) and space.dtype == np.uint8:
            return cast(obs, "uint8" if self._keeps_bytes else "float32")
        is_whole = space.dtype.kind in "iu" and not isinstance(space, spaces.MultiBinary)
        return cast(obs, "int64" if is_whole else "float32")

    _of_batch = __call__


def make_module(name: str, make: Any, env: Any, normalize: bool) -> nn.Module:
    """`make` is a module, or a function of the observation space and maybe the action space."""
    observations = numeric_part(env.observation_space)
    module = make if isinstance(make, nn.Module) else _call(name, make, observations, env)
    if not isinstance(module, nn.Module):
        raise MisfitError(f"The {name} function gave {module!r}; it must return an nn.Module.")
    if name == "encoder" and isinstance(module, Recurrent):
        raise MisfitError("The encoder has a memory. Leave that out, and set recurrent instead.")
    for dtype in {x.dtype for x in module.parameters()} - {torch.float32}:
        raise MisfitError(f"The {name} has weights of {dtype}; keep them float32.")
    if not normalize:
        return module
    if not isinstance(observations, spaces.Box) or len(observations.shape) != 1:
        raise ValueError(
            f"With your own {name}, normalize is for a vector, not {observations}; leave it off."
        )
    first = RunningNormalization(observations.shape)
    layers: Any = module if type(module) in (nn.Sequential, RecurrentSequential) else [module]
    return (RecurrentSequential if isinstance(module, Recurrent) else nn.Sequential)(first, *layers)


def run_on_a_sample(name: str, module: nn.Module, space: Any, phi: Callable[[Any], Any]) -> Any:
    """For a batch of one. A lazy layer gets its size from this."""
    obs = observation_reader(space)(_any_member(space))
    with torch.no_grad(), evaluating(module):
        return run_once(lambda: module(batch_states([obs], CPU, phi)), name)


def encoder_width(features: Any) -> int:
    if not torch.is_tensor(features) or features.ndim != 2 or len(features) != 1:
        found = list(features.shape) if torch.is_tensor(features) else type(features).__name__
        raise MisfitError(
            f"For a batch of one, the encoder gives {found}. It must give features of shape "
            "[batch, width]; end it with nn.Flatten()."
        )
    return features.shape[1]


def _call(name: str, make: Any, observations: Any, env: Any) -> Any:
    """An optional second parameter, such as a width, gets the actions only if it is named so."""
    signature = inspect.signature(make) if callable(make) else inspect.Signature()
    others = list(signature.parameters.values())[1:2]
    is_for_more = any(x.default is not x.empty and "action" not in x.name for x in others)
    for arguments in [(observations, env.action_space), (observations,)][is_for_more:]:
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return make(*arguments)
    raise MisfitError(f"{name} is {make!r}; give a function of (observation_space, action_space).")


def _any_member(space: Any) -> Any:
    """Without a draw, so that the space's own generator is left alone."""
    if isinstance(space, Mapping):
        return {key: _any_member(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_any_member, space))
    zeros = np.zeros(space.shape, space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    return zeros + getattr(space, "start", 0)
