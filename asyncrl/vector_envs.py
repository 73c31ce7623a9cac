"""Gymnasium's vector envs: what one says about each of its envs, and its first env on its own."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import vector as vector_wrappers

from asyncrl import hybrid, masks
from asyncrl.errors import MisfitError
from asyncrl.own_rewards import tally_within
from asyncrl.trees import copied, leaves, rows_of

Info = dict[str, Any]
_CHANGE_REWARDS = gym.vector.VectorRewardWrapper, vector_wrappers.NormalizeReward
_SPACES = "single_observation_space", "single_action_space", "observation_space", "action_space"
_GIVE_MASKS = "action_masks", "legal_actions"


def as_single(env: Any) -> Any:
    """The env itself or, of a vector env, its first. Closing that closes them all."""
    if not isinstance(env, gym.Env | VectorEnv) and hasattr(env, "step_async"):
        raise MisfitError(
            f"{type(env).__name__} is another library's vector env; pass a single env, or one of "
            "Gymnasium's vector envs, as gymnasium.make_vec gives."
        )
    if type(env) is SyncVectorEnv:
        return _FirstOfSync(env)
    return _First(env) if isinstance(env, VectorEnv) else env


def is_of_a_vector(env: Any) -> bool:
    """Whether `as_single` made it from a vector env."""
    return isinstance(env, _First | _FirstOfSync)


def as_batch(space: Any, members: list[Any]) -> Any:
    empty: Any = create_empty_array(space, len(members))
    return concatenate(space, members, empty)


def info_of(infos: Mapping[str, Any], env: int) -> Info:
    """One env's share of a vector env's infos."""
    return {
        key: info_of(value, env) if isinstance(value, Mapping) else value[env]
        for key, value in infos.items()
        if str(key)[:1] != "_" and _is_for(infos, key, env)
    }


def _is_for(infos: Mapping[str, Any], key: str, env: int) -> bool:
    if f"_{key}" in infos:
        return bool(infos[f"_{key}"][env])
    value = infos[key]  # It may be about the whole simulator.
    has_rows = isinstance(value, list) or bool(getattr(value, "shape", ()))
    return env < len(value) if has_rows else isinstance(value, Mapping)


class Vector:
    """Steps a vector env, and finds what its wrappers and its autoreset would hide.

    Attributes:
        paid: The last step's rewards, before any wrapper that it can see changed them.
        masks: Each env's action mask now, unchecked. None if the envs give none.
    """

    masks: Any = None
    _mask_owner: Any = None  # None: each env is asked.

    def __init__(self, env: Any) -> None:
        self.env, self._tap = env, None
        for name in (x for x in _SPACES if not isinstance(getattr(env, x, None), gym.Space)):
            raise MisfitError(
                f"{type(env).__name__} has no {name}. Give a vector env both single spaces, and "
                "make the other two with gymnasium.vector.utils.batch_space."
            )
        self._envs = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        self._tallies = {i: x for i, x in enumerate(map(tally_within, self._envs)) if x}
        declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.is_declared = declared is not None
        self.mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)
        layers = [env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        for layer in [x for x in layers if isinstance(x, _CHANGE_REWARDS)][-1:]:
            self._tap = layer.env = layer.env if isinstance(layer.env, _Tap) else _Tap(layer.env)
        if any(hasattr(x, "obs_rms") for x in layers) or self._each_has("obs_rms"):
            raise MisfitError(
                "The vector env has a NormalizeObservation, whose statistics would not be saved "
                "with the weights. Leave it out, and build the agent with normalize=True."
            )
        self._layers, self._mask_name = layers, ""

    def reset(self, seed: int | None = None, only: Any = None) -> tuple[Any, Info]:
        """`only` says for each env whether to reset it."""
        obs, infos = self.env.reset(
            seed=seed, options=None if only is None else {"reset_mask": only}
        )
        if not isinstance(infos, dict):
            raise MisfitError(
                f"The vector env's info is a {type(infos).__name__}; give a dict of arrays, and "
                "leave out any DictInfoToList."
            )
        if only is None:  # An env may first set such an attribute in its reset.
            owners = [(name, x) for name in _GIVE_MASKS for x in self._layers if hasattr(x, name)]
            owners += [(name, None) for name in _GIVE_MASKS if self._each_has(name)]
            self._mask_name, self._mask_owner = owners[0] if owners else ("", None)
        earlier, self.masks = self.masks, self._read_masks(obs, infos)
        if only is not None and earlier is not None and self.masks is not None:
            self.masks = [self.masks[env] if x else earlier[env] for env, x in enumerate(only)]
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        for tally in self._tallies.values():
            tally.score = 0.0
        obs, *arrays, infos = self.env.step(actions)
        rewards, done, cut = map(np.array, arrays, (np.float64, bool, bool))
        if not rewards.shape == done.shape == cut.shape == (self.env.num_envs,):
            raise MisfitError(
                f"The vector env's rewards and ends have the shapes {rewards.shape}, {done.shape} "
                f"and {cut.shape}; give one number for each of its {self.env.num_envs} envs."
            )
        self.paid = self._tap.rewards if self._tap else rewards.copy()
        for env, tally in self._tallies.items():
            self.paid[env] = tally.score if tally.is_valid else self.paid[env]
        is_over = None if self.mode is AutoresetMode.SAME_STEP else done
        self.masks = self._read_masks(obs, infos, is_over)
        return obs, rewards, done, cut, infos

    def last_of(self, infos: Info, env: int) -> tuple[Any, Info]:
        """The observation and the info that ended an episode, in the same-step mode."""
        if "final_obs" not in infos:
            raise MisfitError(
                "The vector env resets in the same step, but its info has no 'final_obs'. Put each "
                "episode's last observation there, or correct its metadata['autoreset_mode']."
            )
        final = infos["final_obs"]
        is_listed = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        obs = (final if is_listed else list(iterate(self.env.observation_space, final)))[env]
        return obs, info_of(infos, env).get("final_info") or {}

    def _each_has(self, name: str) -> bool:
        call = getattr(self.env.unwrapped, "call", None)
        return call is not None and all(call("has_wrapper_attr", name))

    def _read_masks(self, obs: Any, infos: Info, is_over: Any = None) -> list[Any] | None:
        given = {key: infos[key] for key in (masks.KEY, f"_{masks.KEY}") if key in infos}
        if not given and (mask := masks.in_observation(obs)) is not None:
            given = {masks.KEY: mask}
        if not given and self._mask_name:
            given = {masks.KEY: self._ask_for_masks(is_over)}
        if given.get(masks.KEY) is None:
            return None
        count = self.env.num_envs
        if any(not hasattr(x, "__len__") or len(x) != count for x in leaves(given)):
            raise MisfitError(f"Give the vector env's action mask a row for each of {count} envs.")
        given = copied(given)  # A reset may write over it.
        if isinstance(given[masks.KEY], tuple):  # As a Tuple space is batched.
            return [rows_of(given[masks.KEY], env) for env in range(count)]
        return [info_of(given, env).get(masks.KEY) for env in range(count)]

    def _ask_for_masks(self, is_over: Any) -> Any:
        """A finished game may have no answer, so it is not asked where that can be helped."""
        name, space = self._mask_name, self.env.single_action_space
        if self._mask_owner is not None:
            found = _answer(getattr(self._mask_owner, name))
        elif self._envs:
            found = [
                None if is_over is not None and is_over[i] else _answer(x.get_wrapper_attr(name))
                for i, x in enumerate(self._envs)
            ]
        else:
            found = self.env.unwrapped.call(name)
        if name == "legal_actions" and isinstance(space, gym.spaces.Discrete) and found is not None:
            return [None if x is None else masks.from_legal_actions(x, space) for x in found]
        return list(found) if isinstance(found, tuple) else found


def _answer(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def _first_legal(mask: Any, space: Any, otherwise: Any) -> Any:
    if mask is None or not (hybrid.is_hybrid(space) and hybrid.choice_counts(space)):
        return masks.first_legal(mask, space, otherwise)
    choices = iter(masks.from_mask(mask, space).argmax(-1))

    def member(part: Any) -> Any:
        if not (counts := hybrid.choice_counts(part)):
            return part.sample()
        return np.reshape([next(choices) for _ in counts], part.shape) + part.start

    return hybrid.assemble(space, map(member, hybrid.parts_of(space)))


class _Tap(VectorWrapper):
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = np.array(result[1], np.float64)
        return result


class _FirstOfSync(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, vector: Any) -> None:
        super().__init__(vector.envs[0])
        self._vector = vector

    def close(self) -> None:
        self._vector.close()


class _First(gym.Env[Any, Any]):
    """The others must step too. They take the same action, or else their first legal one."""

    def __init__(self, env: Any) -> None:
        self._vector, self.metadata, self.render_mode = Vector(env), env.metadata, env.render_mode
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        return self._own(*self._vector.reset(seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        vector, space, count = self._vector, self.action_space, self._vector.env.num_envs
        actions = [action] * count
        if vector.masks is not None:
            actions[1:] = [_first_legal(x, space, action) for x in vector.masks[1:]]
        obs, _, done, cut, infos = vector.step(as_batch(space, actions))
        is_hidden = (done[0] or cut[0]) and vector.mode is AutoresetMode.SAME_STEP
        obs, info = vector.last_of(infos, 0) if is_hidden else self._own(obs, infos)
        if vector.mode is AutoresetMode.DISABLED and (ended := done | cut).any() and not ended[0]:
            vector.reset(only=ended)
        return obs, float(vector.paid[0]), bool(done[0]), bool(cut[0]), info

    def render(self) -> Any:
        return self._vector.env.render()[0]

    def close(self) -> None:
        self._vector.env.close()

    def _own(self, obs: Any, infos: Info) -> tuple[Any, Info]:
        mask = {} if self._vector.masks is None else {masks.KEY: self._vector.masks[0]}
        return next(iterate(self._vector.env.observation_space, obs)), info_of(infos, 0) | mask
