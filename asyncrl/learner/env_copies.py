"""Copies of an env object that behave as the object does."""

import contextlib
import copy
import io
import pickle
import types
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from asyncrl.errors import MisfitError

_TRIAL_STEPS = 100
Changes = list[tuple[Any, dict[str, Any]]]  # Objects, each with attributes to set on its copy.


class EnvTemplate:
    """Makes copies of an env.

    A plain copy of an `EzPickle` env (Box2D, MuJoCo, ALE) is built anew from its constructor's
    arguments, so what was set on it afterwards is carried over here.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._has_passed_trial = env, False

    def copy(self) -> Any:
        twin, _, is_certain = _copy(self._env)
        if not (is_certain or self._has_passed_trial or isinstance(twin, gym.vector.VectorEnv)):
            _require_same_game(self._env)
            self._has_passed_trial = True
        # Or all copies would play the same games.
        twin.unwrapped._np_random = twin.unwrapped._np_random_seed = None
        return twin

    def __getstate__(self) -> tuple[Any, Changes]:
        twin, changes, _ = _copy(self._env)
        twin.close()
        return self._env, changes

    def __setstate__(self, state: tuple[Any, Changes]) -> None:
        self._env, self._has_passed_trial = state[0], True
        for part, attributes in state[1]:
            part.__dict__.update(attributes)


def _copy(env: Any) -> tuple[Any, Changes, bool]:
    """The copy, what was carried over, and whether that is surely all of the env."""
    memo: dict[int, Any] = {}
    try:
        twin = copy.deepcopy(env, memo)
    except Exception as error:
        raise _refusal(env, str(error)) from None
    originals, changes, is_certain = list(memo.get(id(memo), ())), Changes(), True
    for part in originals:
        if isinstance(part, EzPickle):
            changed, is_whole = _changed_attributes(part, memo[id(part)])
            vars(memo[id(part)]).update(copy.deepcopy(changed, memo))
            changes.append((part, changed))
            is_certain &= is_whole
    for part in originals:
        if isinstance(part, gym.Env):
            own: Any = vars(memo[id(part)])
            functions = {k: x for k, x in own.items() if isinstance(x, types.FunctionType)}
            own.update({name: _rebound(x, memo) for name, x in functions.items()})
    return twin, changes, is_certain


def _changed_attributes(original: Any, rebuilt: Any) -> tuple[dict[str, Any], bool]:
    """Also says whether none is a native object, or may be a view of one's memory."""
    changed, is_whole = {}, True
    for name, value in vars(original).items():
        if (content := _pickled(value, original)) is None:
            is_whole = False
        elif name not in vars(rebuilt) or content != _pickled(vars(rebuilt)[name], rebuilt):
            changed[name] = value
            is_whole &= not isinstance(value, np.ndarray) or value.base is None
    return changed, is_whole


def _pickled(value: Any, owner: Any = None) -> bytes | None:
    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            return "owner" if item is owner else None

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(value)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
        return None
    return stream.getvalue()


def _rebound(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    """A wrapper's lambda that reads the env must read the copy, and `deepcopy` leaves it alone."""

    def twin_of(value: Any) -> Any:
        return memo.get(id(value), value) if isinstance(value, gym.Env) else value

    def cell_for(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            if (twin := twin_of(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(twin)
        return cell

    scope, code = function.__globals__, function.__code__
    moved = {k: twin_of(scope[k]) for k in code.co_names if isinstance(scope.get(k), gym.Env)}
    rebound = types.FunctionType(
        code,
        scope | moved if moved else scope,
        argdefs=tuple(map(twin_of, function.__defaults__ or ())),
        closure=tuple(map(cell_for, function.__closure__ or ())),
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def _require_same_game(env: Any) -> None:
    """A change inside a native object cannot be seen, but it shows in play."""
    with _copy(env)[0] as first, _copy(env)[0] as second:
        game = _trial(first.unwrapped)
        if game != _trial(second.unwrapped):  # Its seed does not settle a game.
            return
    bare = env.unwrapped
    generator = bare._np_random, bare._np_random_seed
    is_same = game == _trial(bare)
    bare._np_random, bare._np_random_seed = generator
    if not is_same:
        raise _refusal(env, "a copy plays another game, since its native objects are built anew")


def _trial(env: Any) -> list[Any]:
    """What one short seeded game gives. The env is left at a game's start."""
    actions, game = copy.deepcopy(env.action_space), list[Any]()
    actions.seed(0)
    try:
        game.append(_pickled(env.reset(seed=0)[0]))
        for _ in range(_TRIAL_STEPS):
            obs, reward, terminated, truncated, _ = env.step(actions.sample())
            game.append(_pickled((obs, reward, terminated, truncated)))
            if terminated or truncated:
                break
        env.reset()
    except Exception as error:  # A random action may be illegal.
        game.append(type(error))
    return game


def _refusal(env: Any, cause: str) -> MisfitError:
    return MisfitError(
        f"Each worker needs an env of its own, and {env} cannot be copied: {cause}. "
        "Pass a function that makes it."
    )
