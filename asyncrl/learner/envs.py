"""From whatever names an env to new ones."""

import copy
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from asyncrl.config.options import did_you_mean
from asyncrl.episodes import wrappers_of
from asyncrl.errors import MisfitError
from asyncrl.wrappers import atari_wrappers

_LONGEST_EPISODE = 10_000  # A greedy agent can play for ever.


class EnvMaker:
    """A `make_env`, for an id, an Atari game, "module:factory", a function, or an env to copy.

    Attributes:
        name: The text that named it, if any did.
        folder: Where its module was looked for, besides Python's path.
    """

    def __init__(
        self,
        env: Any,
        arguments: Mapping[str, Any] | None = None,
        max_episode_len: int | None = None,
        folder: str | None = None,
    ) -> None:
        self._env, self.arguments = env, dict(arguments or {})
        self.max_episode_len = max_episode_len
        self.name = env if isinstance(env, str) else None
        self.folder = (folder or os.getcwd()) if self.name and ":" in self.name else None
        self.is_atari = self.name is not None and not self.folder and _is_atari(self.name)
        if not (self.name or callable(env) or isinstance(env, gym.Env)):
            raise TypeError(
                f"env is {env!r}; pass an id, a Gymnasium env, or a function that makes one."
            )
        if self.arguments and isinstance(env, gym.Env):
            raise ValueError("env_args are for making an env; pass its class or its id instead.")

    def __call__(self, index: int = 0, test: bool = False, frames: bool = False) -> Any:
        """With `frames`, its `render` gives pictures."""
        env = self._make(test, frames)
        if not isinstance(env, gym.Env):
            raise MisfitError(f"{self._label} gave {env!r}; it must return a gymnasium.Env.")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise MisfitError(f"{self._label} has no {space}; set one from gymnasium.spaces.")
        if frames:
            self._ask_for_frames(env)
        has_limit = self.is_atari or any(
            isinstance(x, gym.wrappers.TimeLimit) for x in wrappers_of(env)
        )
        limit = self.max_episode_len or (None if has_limit else _LONGEST_EPISODE)
        return env if limit is None else gym.wrappers.TimeLimit(env, limit)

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
        module = sys.modules.get(_module_of(self.name, self.folder)[0]) if self.folder else None
        if module is None or module.__package__:
            return None
        path = Path(getattr(module, "__file__", None) or "")
        if path.suffix != ".py" or "site-packages" in path.parts:
            return None
        return module.__name__, path.read_bytes()

    @property
    def _label(self) -> str:
        return self.name or getattr(self._env, "__name__", type(self._env).__name__)

    def _make(self, test: bool, frames: bool) -> Any:
        if self.is_atari:
            game = self._call(functools.partial(atari_wrappers.make_atari, self._env), {})
            return atari_wrappers.wrap_deepmind(game, episode_life=not test, clip_rewards=not test)
        if isinstance(self._env, gym.Env):
            return _unseeded_copy(self._env)
        drawing = {"render_mode": "rgb_array"} if frames else {}
        factory = self._env if self.name is None else _find_factory(self.name, self.folder)
        if factory is not None:
            return self._call(factory, {"test": test, **drawing})
        # The id's own limit would cut a longer one short.
        limit = {"max_episode_steps": self.max_episode_len} if self.max_episode_len else {}
        try:
            return gym.make(self._env, **{**self.arguments, **limit, **drawing})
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

    def _ask_for_frames(self, env: Any) -> None:
        if env.render_mode != "rgb_array" and "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
        if env.render_mode != "rgb_array":
            raise MisfitError(
                f"{self._label} draws no pictures. Give it a render method that returns an RGB "
                "array, and metadata = {'render_modes': ['rgb_array']}."
            )


def _is_atari(name: str) -> bool:
    """Raises ValueError if it names no env at all."""
    ids = [key for key, spec in gym.registry.items() if "ale_py" not in str(spec.entry_point)]
    if any(name in (key, key.rpartition("-v")[0]) for key in ids):
        return False
    try:
        return bool(atari_wrappers.game_name(name))
    except ValueError:
        games = {spec.name for spec in gym.registry.values() if spec.namespace == "ALE"}
        advice = did_you_mean(name, [*sorted(ids), *games], "Try CartPole-v1 or Pong.")
        module = name.removesuffix(".py").partition(".")[0]
        if os.path.isfile(f"{module}.py"):
            advice = f"For a class or a function in {module}.py, write {module}:NAME."
        else:
            advice += " Name your own as module:factory."
        raise ValueError(f"There is no env {name!r}. {advice}") from None


def _module_of(name: Any, folder: str) -> tuple[str, str]:
    """The module's name, and the folder to look in."""
    source = name.rpartition(":")[0]
    if source.endswith(".py") or os.sep in source:
        path = Path(folder, os.path.expanduser(source))
        return path.name.removesuffix(".py"), str(path.parent)
    return source, folder


def _find_factory(name: str, folder: str | None) -> Callable[..., Any] | None:
    """None for an id, which Gymnasium may also take as "module:id"."""
    if folder is None:
        return None
    (source, folder), attribute = _module_of(name, folder), name.rpartition(":")[2]
    if not all(part.isidentifier() or "-" in part for part in source.split(".")):
        raise ValueError(f"{name!r} names no module; write it as in my_env:make_env.")
    for place in (os.getcwd(), folder):
        if place not in sys.path:
            sys.path.insert(0, place)
    try:
        module = importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"There is no {source}.py in {folder}, and no such module is installed. "
            "Run this in the folder that holds it."
        ) from None
    if callable(factory := getattr(module, attribute, None)):
        return factory
    if attribute in gym.registry:
        return functools.partial(_make_registered, attribute)
    if factory is not None:
        raise ValueError(
            f"{name} is a {type(factory).__name__}; name a class or a function that makes the env."
        )
    known = [key for key, value in vars(module).items() if callable(value)]
    advice = did_you_mean(attribute, known, "Name a class or a function that makes the env.")
    raise ValueError(f"{getattr(module, '__file__', source)} has no {attribute!r}. {advice}")


def _make_registered(env_id: str, render_mode: str | None = None, **arguments: Any) -> Any:
    if render_mode:
        arguments["render_mode"] = render_mode
    return gym.make(env_id, **arguments)


def _unseeded_copy(env: Any) -> Any:
    try:
        twin = copy.deepcopy(env)
    except Exception as error:
        raise MisfitError(
            f"Each worker needs an env of its own, and {env} cannot be copied: {error}. "
            "Pass a function that makes it."
        ) from None
    # Or all copies would play the same games.
    twin.unwrapped._np_random = twin.unwrapped._np_random_seed = None
    return twin
