"""Episodes and whole games: one env's place in them, and the `info` keys that tell them apart."""

import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl import hybrid, masks, normalized
from asyncrl.errors import MisfitError
from asyncrl.observations import observation_reader, space_seen_by
from asyncrl.own_rewards import Tally, tally_within
from asyncrl.vector_envs import as_single

_logger = logging.getLogger(__name__)
_OLD_API = (
    "If the env follows the old gym API, wrap it with shimmy.GymV21CompatibilityV0(env=env). Or "
    "return (obs, info) from reset and (obs, reward, terminated, truncated, info) from step."
)
_OLD_RESET = f"The env's reset does not take a seed and give two values. {_OLD_API}"


class Game(NamedTuple):
    score: float
    steps: int
    cut_off: bool  # by a time limit, rather than by its own end
    success: bool | None = None  # None: the env does not say.


class Steps(NamedTuple):
    """What one step of several envs gave, with a row for each.

    Attributes:
        envs: Their numbers within the worker.
        observations: Those that the step reached, even where an env has since been reset.
        done, reset: A true end, and a cut-off.
    """

    envs: NDArray[np.int64]
    observations: Any
    rewards: NDArray[np.float64]
    done: NDArray[np.bool_]
    reset: NDArray[np.bool_]


def game_of(info: Mapping[str, Any], summed: float, steps: int, cut_off: bool) -> Game:
    """From its last info, and the sum of its rewards."""
    success = info.get("is_success", info.get("success"))
    is_told = isinstance(success, int | float | np.number | np.bool_)
    score = float(info.get("game_score", summed))
    return Game(score, steps, cut_off, bool(success) if is_told else None)


def game_goes_on(info: Mapping[str, Any]) -> bool:
    """Whether this step ended only one life of a longer game."""
    return bool(info.get("life_lost"))


def env_attribute(env: Any, name: str) -> Any:
    """From the env or any that it wraps. None if there is none."""
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        return getattr(env, name, None)


def seed_unless_seeded(env: Any, seed: int) -> int | None:
    """The seed for an env's first reset: None if its user has already given it one."""
    # Gymnasium records the seed it was given, or 128 random bits if it was given none.
    given = getattr(getattr(env, "unwrapped", env), "_np_random_seed", None)
    return seed if given is None or given >= 2**64 else None


def action_converter(space: Any) -> Callable[[Any], Any] | None:
    """Makes an agent's action a member of `space`. Agents count from 0, and know no bounds."""

    def shaped(action: Any) -> Any:
        return np.asarray(action).reshape(space.shape)

    if isinstance(space, spaces.Discrete) and space.start:
        return lambda action: action + int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return lambda action: (shaped(action) + space.start).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return lambda action: shaped(action).astype(space.dtype)
    if isinstance(space, spaces.Box):
        rounded = np.asarray if np.issubdtype(space.dtype, np.floating) else np.rint
        return lambda a: np.array(rounded(shaped(a)).clip(space.low, space.high), space.dtype)
    return _hybrid_converter(space) if hybrid.is_hybrid(space) else None


def _hybrid_converter(space: Any) -> Callable[[Any], Any]:
    def choice(part: Any) -> Callable[[Any], int]:
        return lambda numbers: int(numbers[0]) + int(part.start)

    places, converters = hybrid.slices_of(space), list[Any]()
    for part in hybrid.parts_of(space):
        converters.append(
            choice(part) if isinstance(part, spaces.Discrete) else action_converter(part)
        )

    def convert(action: Any) -> Any:
        is_vector = isinstance(action, np.ndarray) and action.dtype == np.float32
        if not is_vector or action.shape != (places[-1].stop,):
            return action  # A user's own agent or function gives a member of the space.
        pairs = zip(converters, places, strict=True)
        return hybrid.assemble(space, (into_part(action[x]) for into_part, x in pairs))

    return convert


def _is_from_unpacking_a_step(error: Exception) -> bool:
    """Here, or in a library's wrapper, which may well meet the env's result first."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    is_ours = module.startswith(("gymnasium.wrappers", "gymnasium.core", "asyncrl."))
    return is_ours and frame.f_code.co_name == "step" and "unpack" in str(error)


class Player:
    """Steps one env on behalf of an agent, and keeps the score.

    Attributes:
        obs, info: What the agent acts on next. Any `info["action_mask"]` is a checked `Legal`.
        observation_space: The part of the env's that the agent reads. `obs` has its form.
        needs_reset: Whether the last step ended an episode.
        has_masked: Whether the env has given an action mask.
    """

    def __init__(self, env: Any, max_episode_len: int | None, agent: Any = None) -> None:
        env = as_single(env)
        self.env, self._max_episode_len = env, max_episode_len
        self.observation_space = space_seen_by(agent, getattr(env, "observation_space", None))
        self._read = _reader_of(env, self.observation_space, agent)
        has_fields = isinstance(self.observation_space, spaces.Dict)
        self._shows_mask = has_fields and masks.KEY in self.observation_space.spaces
        self._space = getattr(env, "action_space", None)
        self._into_space = action_converter(self._space)
        has_choices = isinstance(self._space, spaces.Discrete | spaces.MultiDiscrete)
        self._reads_masks = has_choices or hybrid.is_hybrid(self._space)
        self._ask_for_mask: Callable[[Any], masks.Legal] | None = None
        self.has_masked = self._has_warned = False
        self.obs: Any = None
        self.info: dict[str, Any] = {}
        self.needs_reset = True
        self._episode_steps = self._game_steps = 0
        self._score = 0.0
        self._tally: Tally | None = None

    def reset(self, seed: int | None = None) -> None:
        try:
            start = self.env.reset() if seed is None else self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" in str(error):
                raise MisfitError(_OLD_RESET) from error
            raise
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
            raise MisfitError(_OLD_RESET)
        if not game_goes_on(self.info):
            self._game_steps, self._score = 0, 0.0
            self._tally = None if "game_score" in start[1] else tally_within(self.env)
            if self._tally:
                self._tally.score = 0.0
        obs, self.info = start
        self.obs = self._read(obs)
        self.needs_reset, self._episode_steps = False, 0
        self._ask_for_mask = masks.asker(self.env)
        self._read_mask()

    def step(self, action: Any) -> tuple[float, bool, bool, Game | None]:
        """Returns the reward, `done`, `reset`, and the game if this step finished one."""
        try:
            result = self.env.step(self._into_space(action) if self._into_space else action)
            obs, reward, terminated, truncated, self.info = result
        except (TypeError, ValueError) as error:
            if _is_from_unpacking_a_step(error):
                raise MisfitError(f"The env's step gave no five values. {_OLD_API}") from error
            raise
        if not hasattr(self.info, "get"):
            raise MisfitError(f"The env's step gave {self.info!r} as its info; return a dict.")
        try:
            self.obs = self._read(obs)
        except MisfitError:
            if not terminated:  # After a true end nothing is valued, so the last one stands in.
                raise
        self._episode_steps += 1
        self._game_steps += 1
        try:
            self._score += float(reward)
        except (TypeError, ValueError):
            raise MisfitError(f"The env's reward is {reward!r}; return one number.") from None
        reset = bool(
            truncated
            or self._episode_steps == self._max_episode_len
            or self.info.get("needs_reset")
        )
        self.needs_reset = reset or bool(terminated)
        if self._ask_for_mask or self._shows_mask or masks.KEY in self.info:
            self._read_mask(terminated)
        game = None
        if self.needs_reset and not game_goes_on(self.info):
            game = self.game_so_far(cut_off=not terminated)
        return reward, bool(terminated), reset, game

    def game_so_far(self, cut_off: bool = True) -> Game:
        summed = self._tally.score if self._tally and self._tally.is_valid else self._score
        return game_of(self.info, summed, self._game_steps, cut_off)

    def _read_mask(self, terminated: bool = False) -> None:
        mask, ask = self.info.get(masks.KEY), self._ask_for_mask
        if mask is None and self._shows_mask:
            mask = self.obs[masks.KEY]
        if mask is None and ask is None:
            return
        legal = None
        if not self._reads_masks:
            if not self._has_warned:
                self._has_warned = True
                _logger.warning(
                    "The env's action mask has no effect on actions of %s.", self._space
                )
        elif mask is not None:
            legal = masks.from_mask(mask, self._space)
        elif ask is not None:
            try:
                legal = ask(self._space)
            except Exception:
                if not terminated:  # Other trainers never ask a finished game.
                    raise
        self.has_masked |= legal is not None
        self.info = {**self.info, masks.KEY: legal}
        if not self.needs_reset:
            masks.legal_now(self.info)


def _reader_of(env: Any, space: Any, agent: Any) -> Callable[[Any], Any]:
    read = observation_reader(None if getattr(env, "checks_observations", False) else space)
    if not (normalized.normalizing_wrappers(env) and normalized.takes_raw(agent)):
        return read
    undo = normalized.undoing(env)
    return lambda obs: read(undo(obs))
