import copy
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ale_py import ALEState

from asyncrl.checks import require_function
from asyncrl.errors import MisfitError
from asyncrl.storage.folders import PathLike
from asyncrl.wrappers.base import START_STATE, Env, OwnGenerator, Reset, Step, Wrapper
from asyncrl.wrappers.state_file import named_states, read_start_states

_logger = logging.getLogger("asyncrl.starts")
_NOOP = 0


class SavedStarts(Wrapper):
    """Start each game from a saved state, drawn uniformly, and log its name.

    The state is restored inside the bare env's reset, so every wrapper sees an ordinary start.
    The name is also in `info["start_state"]`, and in the attribute `start_state`.

    Args:
        states: A dict by name, a list, or a file from `save_start_states`. On Atari a state is
            `env.unwrapped.clone_state()`, and one idle frame draws its screen.
        restore: For any other env. `restore(env.unwrapped, state)` is called after a reset, with
            a copy of the state, and returns `(obs, info)` as `reset` does.
    """

    def __init__(
        self,
        env: Env,
        states: Mapping[str, Any] | Sequence[Any] | PathLike,
        restore: Callable[[Any, Any], Reset] | None = None,
    ) -> None:
        super().__init__(env)
        is_file = isinstance(states, str | os.PathLike)
        self._states = list((read_start_states if is_file else named_states)(states).items())
        if restore is None:
            _check_atari_states(env.unwrapped, self._states)
        self._restore = require_function(
            "restore", _restore_atari if restore is None else restore, "env", "state"
        )
        self._own_generator = OwnGenerator()
        self.start_state: str | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        bare = self.unwrapped
        own_reset = vars(bare).get("reset")
        # For this call only: the bare env may serve in an evaluation too.
        vars(bare)["reset"] = functools.partial(self._reset_and_restore, bare.reset)
        try:
            obs, info = self.env.reset(seed=seed, options=options)
        finally:
            del vars(bare)["reset"]
            if own_reset is not None:
                vars(bare)["reset"] = own_reset
        return obs, {**info, START_STATE: self.start_state}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, START_STATE: self.start_state}

    def _reset_and_restore(
        self, reset: Callable[..., Reset], seed: int | None = None, options: Any = None
    ) -> Reset:
        reset(seed=seed, options=options)
        rng = self._own_generator.after_reset(self.env, seed)
        self.start_state, state = self._states[rng.integers(len(self._states))]
        start = self._restore(self.unwrapped, state if _is_ale(state) else copy.deepcopy(state))
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping)):
            raise MisfitError(f"restore returned {start!r}; return (obs, info), as reset does.")
        _logger.info("Starting from the saved state %r", self.start_state)
        return start[0], {**start[1], START_STATE: self.start_state}


def _is_ale(state: Any) -> bool:
    return isinstance(state, ALEState | bytes)


def _restore_atari(env: Any, state: ALEState | bytes) -> Reset:
    env.ale.restoreState(ALEState(state) if isinstance(state, bytes) else state)
    env.ale.act(_NOOP)  # A state does not hold the screen.
    return env._get_obs(), env._get_info()


def _check_atari_states(env: Any, states: list[tuple[str, Any]]) -> None:
    if not hasattr(env, "ale"):
        raise MisfitError(
            f"{env} is no Atari game, so pass restore: a function restore(env, state) that sets "
            "the state and returns (obs, info)."
        )
    before = env.ale.cloneState(include_rng=True)
    try:
        for name, state in states:
            try:
                _restore_atari(env, state)
            except (TypeError, RuntimeError, SystemError, MemoryError):  # As ALE reports them.
                raise MisfitError(
                    f"The state {name!r} is not one of this game. Take states from the same game, "
                    "with env.unwrapped.clone_state()."
                ) from None
            if env.ale.game_over():
                raise MisfitError(f"The game is over in the state {name!r}; save an earlier one.")
    finally:
        env.ale.restoreState(before)
