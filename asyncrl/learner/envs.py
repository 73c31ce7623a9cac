"""From whatever names an env to new ones."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from asyncrl.checks import whole_number
from asyncrl.config.options import did_you_mean
from asyncrl.errors import MisfitError
from asyncrl.learner import env_ids
from asyncrl.learner.env_copies import EnvTemplate
from asyncrl.named import import_module_of, module_of
from asyncrl.own_rewards import wrappers_of
from asyncrl.typed import convert
from asyncrl.vector_envs import as_single
from asyncrl.wrappers import atari_wrappers
from asyncrl.wrappers.base import require_frames

_LONGEST_EPISODE = 10_000  # A greedy agent can play for ever.
OF_A_VECTOR = ("num_envs", "vectorization_mode", "vector_kwargs")


class EnvMaker:
    """A `make_env`, for an id, an Atari game, "module:factory", a function, or an env to copy.

    Attributes:
        name: The text that named it, if any did.
        folder: Where its module was looked for, besides Python's path.
        is_vector: Whether training gets a vector env. Sure only once it has made an env.
        wrap: Called as (env, test), for a preset's wrappers.
    """

    def __init__(
        self,
        env: Any,
        arguments: Mapping[str, Any] | None = None,
        max_episode_len: int | None = None,
        folder: str | None = None,
    ) -> None:
        is_made = isinstance(as_single(env), gym.Env)
        self._env: Any = EnvTemplate(env) if is_made else env
        self.arguments = dict(arguments or {})
        self.max_episode_len = max_episode_len
        self.name = env if isinstance(env, str) else None
        self.folder = (folder or os.getcwd()) if self.name and ":" in self.name else None
        self.is_atari = self.name is not None and not self.folder and env_ids.is_atari(self.name)
        self.is_vector = "num_envs" in self.arguments
        self.wrap: Callable[[Any, bool], Any] | None = None
        self._label = self.name or getattr(env, "__name__", type(env).__name__)
        if not (self.name or callable(env) or is_made):
            raise TypeError(
                f"env is {env!r}; pass an id, a Gymnasium env, or a function that makes one."
            )
        if self.arguments and is_made:
            raise ValueError("env_args are for making an env; pass its class or its id instead.")

    def __call__(self, index: int = 0, test: bool = False, frames: bool = False) -> Any:
        """With `frames`, its `render` gives pictures. Only training gets a vector env."""
        env = self._make(test, frames)
        self.is_vector = self.is_vector or isinstance(env, VectorEnv)
        if isinstance(env, VectorEnv) and not test:
            if self.max_episode_len or self.wrap:
                setting = "max_episode_len" if self.max_episode_len else "this preset"
                raise MisfitError(f"{setting} is for single envs, not {env}; leave it out.")
            return env
        if type(env) is AsyncVectorEnv:  # Its processes hide the rewards under their wrappers.
            env.close()
            env = env.env_fns[0]()
        env = as_single(env)
        if not isinstance(env, gym.Env):
            raise MisfitError(f"{self._label} gave {env!r}; it must return a gymnasium.Env.")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise MisfitError(f"{self._label} has no {space}; set one from gymnasium.spaces.")
        if frames:
            require_frames(env, self._label)
        own_limits = [x for x in wrappers_of(env) if isinstance(x, gym.wrappers.TimeLimit)]
        for wrapper in own_limits if self.max_episode_len else ():
            wrapper._max_episode_steps = sys.maxsize  # Or it would cut a longer limit short.
        limit = self.max_episode_len or (None if own_limits or self.is_atari else _LONGEST_EPISODE)
        env = env if limit is None else gym.wrappers.TimeLimit(env, limit)
        return self.wrap(env, test) if self.wrap else env

    def convert_arguments(self) -> dict[str, Any]:
        """Read text as the switch or the number that the env declares, so that "no" is false."""
        factory = self._env if self.name is None else _find_factory(self.name, self.folder)
        if self.is_atari:
            factory = atari_wrappers.make_atari
        elif factory is None and (spec := gym.registry.get(self._label.rpartition(":")[2])):
            made_by = spec.entry_point
            factory = load_env_creator(made_by) if isinstance(made_by, str) else made_by
        declared = inspect.signature(factory).parameters if callable(factory) else {}
        for name, value in self.arguments.items():
            if isinstance(value, str) and name in declared:
                self.arguments[name] = _as_declared(declared[name], value)
        return self.arguments

    def __getstate__(self) -> dict[str, Any]:
        """An env in one file of the user's goes along, for machines that lack it."""
        return {**vars(self), "_source": self._own_source()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source = state.pop("_source")
        vars(self).update(state)
        if source is None:
            return
        name, code = source
        if name not in sys.modules and not Path(self.folder or "", f"{name}.py").exists():
            module = sys.modules[name] = types.ModuleType(name)
            exec(compile(code, f"{name}.py", "exec"), vars(module))

    def _own_source(self) -> tuple[str, bytes] | None:
        """The module's name and code, unless it is installed or part of a package."""
        module = sys.modules.get(module_of(self._label, self.folder)[0]) if self.folder else None
        if module is None or module.__package__:
            return None
        path = Path(getattr(module, "__file__", None) or "")
        if path.suffix != ".py" or "site-packages" in path.parts:
            return None
        return module.__name__, path.read_bytes()

    def _make(self, test: bool, frames: bool) -> Any:
        if self.is_atari and "num_envs" in self.arguments:
            raise MisfitError(
                f"{self.name} takes no num_envs. Set envs_per_worker, or name a function that "
                "returns ale_py's AtariVectorEnv."
            )
        if self.is_atari:
            game = self._call(functools.partial(atari_wrappers.make_atari, self._env), {})
            return atari_wrappers.wrap_deepmind(game, episode_life=not test, clip_rewards=not test)
        if isinstance(self._env, EnvTemplate):
            return self._env.copy()
        drawing: dict[str, Any] = {"render_mode": "rgb_array"} if frames else {}
        factory = self._env if self.name is None else _find_factory(self.name, self.folder)
        if factory is not None:
            return self._call(factory, {"test": test, **drawing})
        name, arguments = self._label.rpartition(":")[2], self.arguments | drawing
        if "num_envs" in arguments:
            arguments["num_envs"] = whole_number("num_envs", arguments["num_envs"])
        elif given := [key for key in OF_A_VECTOR if key in arguments]:
            raise MisfitError(f"{given[0]} is for a vector env; give num_envs too.")
        try:
            if "num_envs" in arguments and not test:
                return gym.make_vec(name, **arguments)
            return gym.make(name, **{k: x for k, x in arguments.items() if k not in OF_A_VECTOR})
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            cause = str(error).partition(" was raised from")[0]
            raise MisfitError(f"Cannot make {self.name}: {cause}. Leave that out.") from None

    def _call(self, factory: Callable[..., Any], offers: dict[str, Any]) -> Any:
        """The factory gets those of the `offers` that it names."""
        signature = inspect.signature(factory)
        arguments = self.arguments | {k: x for k, x in offers.items() if k in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise MisfitError(
                f"Cannot call {self._label}{signature}: {error}. Give its arguments by name, in "
                "env_args or with --env-arg NAME=VALUE."
            ) from None
        return factory(**arguments)


def _as_declared(parameter: inspect.Parameter, words: str) -> Any:
    if parameter.annotation in (bool, "bool"):
        return convert(parameter.name, words, bool)
    kind = bool if isinstance(parameter.default, bool) else parameter.annotation
    with contextlib.suppress(ValueError):  # An env may take words that it does not declare.
        return convert(parameter.name, words, kind)
    return words


def _find_factory(name: str, folder: str | None) -> Callable[..., Any] | None:
    """None for an id, which is then registered."""
    if folder is None:
        return None
    module, (source, _, attribute) = import_module_of(name, folder), name.rpartition(":")
    factory = getattr(module, attribute, None)
    if env_ids.is_registering(factory):
        raise ValueError(f"{name} registers envs; name one of its ids, as in {source}:Id-v0.")
    if callable(factory):
        return factory
    if env_ids.register_from(module, attribute):
        return None
    if factory is not None:
        raise ValueError(
            f"{name} is a {type(factory).__name__}; name a class or a function that makes the env."
        )
    known = [key for key, value in vars(module).items() if callable(value)]
    known += env_ids.ids_without_atari()
    advice = did_you_mean(attribute, known, "Name a class, a function or an id that it registers.")
    raise ValueError(f"{getattr(module, '__file__', source)} has no {attribute!r}. {advice}")
