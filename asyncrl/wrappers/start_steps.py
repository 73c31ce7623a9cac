import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from asyncrl import masks
from asyncrl.checks import require_function, whole_number
from asyncrl.episodes import action_converter, game_goes_on
from asyncrl.errors import MisfitError
from asyncrl.wrappers.actions import checked_action, draw_legal, is_legal, legal_actions
from asyncrl.wrappers.base import Env, OwnGenerator, Reset, Step, Wrapper, ends_episode

# A start that has never worked is refused soon. One that has must not end a run by bad luck.
_FIRST_TRIES, _LATER_TRIES = 100, 10_000


class StartSteps(Wrapper):
    """Play the first steps of each game inside `reset`: at random, by a script or by a policy.

    They are legal, and count toward neither the score nor the run's steps. If the game ends
    among them, another begins.

    Args:
        steps: A count, or `(fewest, most)` to draw one. The default is the script's length.
        script: Actions, which repeat if `steps` outlasts them. A masked one ends the start early.
        policy: A function `policy(obs, info)`, or an agent, which plays without learning.
    """

    def __init__(
        self,
        env: Env,
        steps: int | tuple[int, int] | None = None,
        *,
        script: Iterable[Any] | None = None,
        policy: Any = None,
    ) -> None:
        super().__init__(env)
        if script is not None and policy is not None:
            raise ValueError("StartSteps has both a script and a policy; pass one, or neither.")
        self._space = copy.deepcopy(env.action_space)  # Its generator is seeded here.
        self._script = [] if script is None else _checked_script(script, self._space)
        self._range = _checked_range(len(self._script) if steps is None and self._script else steps)
        # An agent's bare `act` would learn from the start.
        is_act = inspect.ismethod(policy) and policy.__name__ == "act"
        owner = policy.__self__ if is_act else policy
        self._agent = owner if hasattr(owner, "eval_mode") else None
        self._policy = policy
        if self._agent is not None:
            self._policy = _agents_policy(self._agent, self._space)
        elif policy is not None:
            require_function("policy", policy, "obs", "info")
        self._own_generator, self._tries = OwnGenerator(), _FIRST_TRIES
        self._goes_on, self._head_start = False, 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None or not self._goes_on:
            obs, info = self._start((obs, info), seed, options)
            self._head_start = info.get("game_score", 0.0)
        self._goes_on = False
        return obs, self._without_head_start(info)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._goes_on = game_goes_on(info)
        return obs, reward, terminated, truncated, self._without_head_start(info)

    def _without_head_start(self, info: dict[str, Any]) -> dict[str, Any]:
        if self._head_start and "game_score" in info:
            return {**info, "game_score": info["game_score"] - self._head_start}
        return info

    def _start(self, start: Reset, seed: int | None, options: dict[str, Any] | None) -> Reset:
        self._rng = self._own_generator.after_reset(self.env, seed)
        if not (self._script or self._policy):
            self._space.seed(int(self._rng.integers(2**31)))
        with self._agent.eval_mode() if self._agent else contextlib.nullcontext():
            for _ in range(self._tries):
                if reached := self._play(*start, options):
                    self._tries = _LATER_TRIES
                    return reached
                start = self.env.reset(options=options)
        raise MisfitError(
            f"{self._tries:,} games in a row ended within their start of up to {self._range[1]} "
            "steps. Use fewer steps, or actions that last longer."
        )

    def _play(self, obs: Any, info: dict[str, Any], options: dict[str, Any] | None) -> Reset | None:
        """None if the game ended."""
        count = int(self._rng.integers(*self._range, endpoint=True))
        for number in range(count):
            action = self._choose(number, obs, info)
            if action is None:
                break
            obs, reward, terminated, truncated, info = self.env.step(action)
            has_ended = ends_episode(terminated, truncated, info)
            if self._agent:  # A recurrent one forgets at an end.
                is_last = has_ended or number == count - 1
                self._agent.observe(obs, reward, terminated, is_last, info)
            if has_ended:
                if not game_goes_on(info):
                    return None
                obs, info = self.env.reset(options=options)
        return obs, info

    def _choose(self, number: int, obs: Any, info: dict[str, Any]) -> Any:
        space = self._space
        legal = masks.legal_now({masks.KEY: legal_actions(self.env, info)})
        if self._script:
            action = self._script[number % len(self._script)]
            return action if is_legal(action, legal, space) else None
        if self._policy is None:
            return space.sample() if legal is None else draw_legal(legal, space, self._rng)
        shown = info if legal is None else {**info, masks.KEY: legal}
        action = checked_action("policy returned", self._policy(obs, shown), space)
        if not is_legal(action, legal, space):
            raise MisfitError(f"policy returned {action!r}; keep it to info['action_mask'].")
        return action


def _agents_policy(agent: Any, space: Any) -> Callable[[Any, Any], Any]:
    act, into_space = agent.act, action_converter(space)
    return (lambda obs, info: into_space(act(obs, info))) if into_space else act


def _checked_script(script: Any, space: Any) -> list[Any]:
    actions = list(script) if isinstance(script, Iterable) else []
    if not actions:
        raise ValueError(f"script is {script!r}; pass a list of one or more actions.")
    return [checked_action("script holds", action, space) for action in actions]


def _checked_range(steps: Any) -> tuple[int, int]:
    ends = steps if isinstance(steps, tuple | list) and len(steps) == 2 else (steps, steps)
    fewest, most = (whole_number("steps", end, 0) for end in ends)
    if fewest > most:
        raise ValueError(f"steps is {steps!r}; put the smaller number first.")
    return fewest, most
