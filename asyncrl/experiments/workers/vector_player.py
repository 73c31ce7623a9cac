"""Stepping a vector env on behalf of an agent, the same way in each autoreset mode."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from asyncrl import hybrid, masks
from asyncrl.episodes import Game, Steps, action_converter, game_goes_on, game_of
from asyncrl.errors import MisfitError
from asyncrl.observations import fields, holds_only_arrays, observation_reader, space_seen_by
from asyncrl.trees import leaves, map_leaves, put_row, rows_of
from asyncrl.vector_envs import Info, Vector, as_batch, info_of


class VectorPlayer:
    """An env that spends a step on its reset has no row in that step, and nobody acts for it.

    Attributes:
        envs: Those that act next.
        began: Those of them that have just been reset.
        observations, legal: What they act on, with a row for each.
        observation_space: Of one env, and only the part that the agent reads.
    """

    envs: NDArray[np.int64]
    legal: masks.Legal
    has_masked = False

    def __init__(self, env: Any, agent: Any) -> None:
        self.env, self._vector, count = env, Vector(env), env.num_envs
        self.observation_space = space = space_seen_by(agent, env.single_observation_space)
        if not holds_only_arrays(space):
            raise MisfitError(f"A vector env must give arrays, not {space}; pass a single env.")
        self._read, self._read_one = map(observation_reader, (batch_space(space, count), space))
        self._space = env.single_action_space
        self._into_space = _batch_converter(self._space, count)
        self._reads_masks = bool(hybrid.choice_counts(self._space))
        self._scores, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._all, self._actions = np.arange(count), np.zeros(0)
        self._last_infos: dict[int, Info] = {}

    @property
    def obs(self) -> Any:
        """One env's."""
        return rows_of(self.observations, 0)

    def reset(self, seed: int | None = None) -> None:
        self._await(self._all, *self._vector.reset(seed))
        self.began, self._infos_after = self._all, self._infos

    def step(self, actions: NDArray[Any]) -> tuple[Steps, dict[int, tuple[Game, Info]]]:
        """Returns also the games that ended, by their rows, with their last infos."""
        vector, envs = self._vector, self.envs
        if len(envs) == len(self._all):
            self._actions = actions.copy()
        else:
            self._actions[envs] = actions
        obs, rewards, done, cut, self._infos_after = vector.step(self._into_space(self._actions))
        infos, ended, self._last_infos = self._infos_after, done | cut, {}
        self._masks_after = vector.masks
        try:
            obs = self._read(obs)
        except MisfitError:
            obs = self._read(self._without_last(obs, done[envs]))
        steps = Steps(envs, rows_of(obs, envs), rewards[envs], done[envs], cut[envs])
        self._scores[envs] += vector.paid[envs]
        self._lengths[envs] += 1
        rows = np.flatnonzero(ended[envs]).tolist()
        if vector.mode is AutoresetMode.SAME_STEP:
            for row in rows:
                last, self._last_infos[row] = vector.last_of(infos, row)
                with contextlib.suppress(*[MisfitError] if done[row] else []):
                    put_row(steps.observations, row, self._read_one(last))
        games = {row: game for row in rows if (game := self._end_game(steps, row))}
        self.began = np.flatnonzero(ended)
        if vector.mode is AutoresetMode.NEXT_STEP:
            self._go_on_without(ended, obs, rewards, infos)
        elif vector.mode is AutoresetMode.DISABLED and rows:
            self._await(self._all, *vector.reset(only=ended))
            self._require_untouched(~ended, steps)
        else:
            self._await(self._all, obs, infos)
        return steps, games

    def info(self, env: int) -> Info:
        """What came with the observation that an env acts on next, but for its mask."""
        return info_of(self._infos, env)

    def info_after(self, steps: Steps, row: int) -> Info:
        """What came with a row of the last step, with its mask as a `Legal`."""
        env, mask = int(steps.envs[row]), None
        if (info := self._last_infos.get(row)) is None:
            info = info_of(self._infos_after, env) if self._infos_after else {}
            mask = None if self._masks_after is None else self._masks_after[env]
        mask = info.get(masks.KEY) if mask is None else mask
        if (
            mask is None
            and isinstance(steps.observations, dict)
            and masks.KEY in steps.observations
        ):
            mask = steps.observations[masks.KEY][row]
        return info if mask is None else info | {masks.KEY: self._checked(mask)}

    def _without_last(self, obs: Any, done: Any) -> Any:
        """After a true end nothing is valued, so the observation before stands in."""
        obs = map_leaves(np.array, obs)
        for path, _ in fields(self.observation_space):
            with contextlib.suppress(LookupError, ValueError):  # Then the reader names the fault.
                new, old = (
                    functools.reduce(operator.getitem, path, x) for x in (obs, self.observations)
                )
                new[self.envs[done]] = old[done]
        return obs

    def _end_game(self, steps: Steps, row: int) -> tuple[Game, Info] | None:
        env, info = steps.envs.item(row), self.info_after(steps, row)
        if game_goes_on(info):
            return None
        game = game_of(info, self._scores.item(env), self._lengths.item(env), not steps.done[row])
        self._scores[env] = self._lengths[env] = 0
        return game, info

    def _go_on_without(self, ended: Any, obs: Any, rewards: Any, infos: Info) -> None:
        """In the next-step mode."""
        was_reset = np.ones_like(ended)
        was_reset[self.envs] = False
        if not self._vector.is_declared and ("final_obs" in infos or rewards[was_reset].any()):
            raise MisfitError(
                "The vector env does not reset in the step after an episode's end. Say when it "
                "does, in its metadata['autoreset_mode']."
            )
        if ended.all():
            obs, *_, infos = self._vector.step(self._into_space(self._actions))
            ended, was_reset = ~ended, ended
        self.began = np.flatnonzero(was_reset)
        self._await(np.flatnonzero(~ended), obs, infos)

    def _require_untouched(self, envs: Any, steps: Steps) -> None:
        pairs = zip(leaves(self.observations), leaves(steps.observations), strict=True)
        if not all(np.array_equal(new[envs], old[envs], equal_nan=True) for new, old in pairs):
            raise MisfitError(
                "The vector env's autoreset is disabled, and its reset changes envs that "
                "options['reset_mask'] leaves out. Let it reset only those that it names."
            )

    def _await(self, envs: NDArray[np.int64], obs: Any, infos: Info) -> None:
        self.envs, self.observations, self._infos = envs, rows_of(self._read(obs), envs), infos
        given, self.legal = self._vector.masks, None
        if given is not None and self._reads_masks:
            each = ({masks.KEY: self._checked(given[env])} for env in envs)
            self.legal = masks.stacked([masks.legal_now(info) for info in each])
            self.has_masked |= self.legal is not None

    def _checked(self, mask: Any) -> masks.Legal:
        return None if mask is None or not self._reads_masks else masks.from_mask(mask, self._space)


def _batch_converter(space: Any, count: int) -> Callable[[Any], Any]:
    """As `action_converter`, for a row of each env."""
    if isinstance(space, spaces.MultiDiscrete):
        return lambda rows: (rows.reshape(count, *space.shape) + space.start).astype(space.dtype)
    if not hybrid.is_hybrid(space):
        return action_converter(batch_space(space, count)) or np.asarray
    convert: Any = action_converter(space)
    return lambda rows: as_batch(space, [*map(convert, rows)])
