from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl import masks
from asyncrl.checks import one_of, real_number, require_function
from asyncrl.errors import MisfitError
from asyncrl.wrappers.actions import checked_action, draw_legal, is_legal, legal_actions
from asyncrl.wrappers.base import Env, OwnGenerator, Reset, Step, Wrapper


class Shield(Wrapper):
    """Keep the agent from unsafe actions, or make it pay for them.

    `info["unsafe"]` is 1 if the agent chose an unsafe action, and otherwise 0.

    Args:
        is_safe: Called as `is_safe(obs, action)`.
        mode: "replace" takes another action instead. "mask" also leaves the unsafe ones out of
            `info["action_mask"]`, unless no legal action would remain; it needs Discrete actions.
            "penalise" lets the action happen.
        fallback: `fallback(obs, action)` gives the replacement. For Discrete actions the default
            is a random one that is safe and legal or, if there is none, the agent's own.
        penalty: Taken from the reward for an unsafe choice. The default is 1 for "penalise", and
            otherwise 0.
    """

    changes_reward = True

    def __init__(
        self,
        env: Env,
        is_safe: Callable[[Any, Any], bool],
        mode: str = "replace",
        *,
        fallback: Callable[[Any, Any], Any] | None = None,
        penalty: float | None = None,
    ) -> None:
        super().__init__(env)
        self._is_safe = require_function("is_safe", is_safe, "obs", "action")
        spelled = "penalise" if mode == "penalize" else mode
        self._mode = one_of("mode", spelled, "replace", "mask", "penalise")
        only_penalises, space = self._mode == "penalise", env.action_space
        self.penalty = real_number("penalty", float(only_penalises) if penalty is None else penalty)
        self._fallback = fallback
        if fallback is not None:
            require_function("fallback", fallback, "obs", "action")
            if only_penalises:
                raise ValueError(f"mode={mode!r} uses no fallback; use 'replace' with a penalty.")
        if not isinstance(space, spaces.Discrete):
            if self._mode == "mask":
                raise ValueError(f"A mask needs Discrete actions, not {space}; use mode='replace'.")
            if self._mode == "replace" and fallback is None:
                raise ValueError(f"Cannot search {space} for a safe action; pass a fallback.")
        self._own_generator = OwnGenerator()
        self._obs: Any = None
        self._info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._obs, self._info = self.env.reset(seed=seed, options=options)
        self._rng = self._own_generator.after_reset(self.env, seed)
        return self._obs, self._masked_info()

    def step(self, action: Any) -> Step:
        is_unsafe = not self._judge(action)
        if is_unsafe and self._mode != "penalise":  # Also for an agent that ignores the mask.
            action = self._replacement(action)
        self._obs, reward, terminated, truncated, self._info = self.env.step(action)
        info = self._info if terminated else self._masked_info()
        # An inner shield has its own count.
        info = {**info, "unsafe": max(int(is_unsafe), info.get("unsafe", 0))}
        return self._obs, float(reward) - self.penalty * is_unsafe, terminated, truncated, info

    def _judge(self, action: Any) -> bool:
        verdict = self._is_safe(self._obs, action)
        if verdict is None or getattr(verdict, "size", 1) != 1:
            raise MisfitError(f"is_safe returned {verdict!r}; return True or False.")
        return bool(verdict)

    def _safe_among(self, legal: masks.Legal) -> NDArray[np.bool_]:
        space: Any = self.action_space
        allowed, first = [True] * space.n if legal is None else legal.tolist(), int(space.start)
        return np.array([ok and self._judge(action) for action, ok in enumerate(allowed, first)])

    def _masked_info(self) -> dict[str, Any]:
        if self._mode != "mask":
            return self._info
        legal = legal_actions(self.env, self._info)
        mask = self._safe_among(legal)
        if not mask.any():
            mask = ~mask if legal is None else legal
        return {**self._info, masks.KEY: mask.astype(np.int8)}  # The type that `sample` takes.

    def _replacement(self, action: Any) -> Any:
        legal, space = legal_actions(self.env, self._info), self.action_space
        if self._fallback is None:
            safe = self._safe_among(legal)
            return draw_legal(safe, space, self._rng) if safe.any() else action
        other = checked_action("fallback returned", self._fallback(self._obs, action), space)
        if not is_legal(other, legal, space):
            raise MisfitError(f"fallback returned {other!r}, which is masked; return a legal one.")
        return other
