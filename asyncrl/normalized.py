"""Envs under Gymnasium's `NormalizeObservation`.

Each copy of that wrapper has statistics of its own, which nothing shares or saves. So an agent is
given the observation from under the wrapper, and standardises it with its own first layer.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation

from asyncrl.errors import MisfitError

KEY = "takes_raw_observations"  # In an agent's metadata.
_REMEMBERED = 256
_USUAL_LIMITS = (3, 4, 5, 10)
_raw_by_output: collections.OrderedDict[bytes, Any] = collections.OrderedDict()


def normalizing_wrappers(env: Any) -> list[Any]:
    """Outermost first."""
    found = []
    while isinstance(env, gym.Wrapper):
        found += [env] * isinstance(env, NormalizeObservation)
        env = env.env
    return found


def gathers_statistics(env: Any) -> bool:
    """A wrapper whose statistics are frozen is a fixed part of the env."""
    return any(wrapper.update_running_mean for wrapper in normalizing_wrappers(env))


def takes_raw(agent: Any) -> bool:
    return bool(getattr(agent, "metadata", {}).get(KEY))


@functools.cache
def remember_raw_observations() -> None:
    """Have the wrapper's class note what each output was made from. Its results stay the same.

    Nothing in an array tells whether it is standardised, and `predict` gets them from envs that
    the user makes, so no single instance would do.
    """
    normalize = NormalizeObservation.observation

    @functools.wraps(normalize)
    def observation(self: Any, observation: Any) -> Any:
        output = normalize(self, observation)
        self._last_pair = np.array(observation, np.float32), output
        key = np.asarray(output).tobytes()
        _raw_by_output.pop(key, None)
        _raw_by_output[key] = self._last_pair[0]
        if len(_raw_by_output) > _REMEMBERED:
            _raw_by_output.popitem(last=False)
        return output

    NormalizeObservation.observation = observation  # type: ignore[method-assign]


def raw_if_normalized(obs: Any) -> Any:
    """What a wrapper in this process lately made `obs` from, or else `obs`."""
    array = np.asarray(obs, np.float32)
    raw = _raw_by_output.get(array.tobytes())
    if raw is None and abs(array).max(initial=0) in _USUAL_LIMITS:  # It may have been clipped.
        outputs = ((np.frombuffer(k, np.float32), x) for k, x in reversed(_raw_by_output.items()))
        raw = next((x for output, x in outputs if _is_clipped(array, output)), None)
    return obs if raw is None else raw.reshape(array.shape)


def undoing(env: Any) -> Callable[[Any], Any]:
    """A function from the env's latest observation to its raw form."""
    remember_raw_observations()
    return functools.partial(functools.reduce, _undone, normalizing_wrappers(env))


def _undone(obs: Any, wrapper: Any) -> Any:
    """What `wrapper` made `obs` from. Wrappers outside it may reshape and clip, and no more."""
    raw, output = wrapper._last_pair
    if obs is not output and not _is_clipped(obs, output) and np.isfinite(output).all():
        raise MisfitError(
            "A wrapper changes the observations after NormalizeObservation, so the statistics "
            "cannot be saved with the weights. Put NormalizeObservation outside that wrapper."
        )
    return raw.reshape(np.shape(obs))


def _is_clipped(obs: Any, output: Any) -> bool:
    """Whether `obs` is `output`, but for its shape and a limit of 1 or more on its magnitudes."""
    if not isinstance(obs, np.ndarray | np.generic) or obs.size != output.size:
        return False
    obs, output = obs.ravel(), output.ravel()
    limit = max(abs(obs).max(), 1)
    return bool((obs == output.clip(-limit, limit)).all())
