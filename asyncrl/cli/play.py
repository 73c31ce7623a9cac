"""`asyncrl play`."""

import argparse
import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.bounds import Bounds
from asyncrl.cli.screens import ClosedError, Window
from asyncrl.episodes import env_attribute
from asyncrl.experiments.demonstrate import record_demonstrations, require_new_file
from asyncrl.learner.envs import EnvMaker
from asyncrl.masks import KEY
from asyncrl.replay_buffers import Demonstrations
from asyncrl.utils import set_random_seed
from asyncrl.wrappers.actions import is_legal
from asyncrl.wrappers.base import steps_per_second

Keys = dict[frozenset[str], Any]  # The empty set has the action for no key, if there is one.
_ARROWS = ("left", "right", "down", "up")
_ATARI_WORDS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}
_NAMES = "0123456789abcdefghijklmnopqrstuvwxyz"
_OLD_ARROWS = {276: "left", 275: "right", 274: "down", 273: "up"}  # MountainCar has SDL 1's codes.


def run_play(args: argparse.Namespace) -> None:
    names = (Path(f"demonstrations{f'-{n}' * (n > 1)}.npz") for n in itertools.count(1))
    path = Path(args.out).expanduser() if args.out else next(x for x in names if not x.exists())
    require_new_file(path)
    set_random_seed(args.seed or 0)
    with EnvMaker(args.env, dict(args.env_args))(frames=True) as env:
        window = Window(args.fps or steps_per_second(env), "run this on a desktop")
        with contextlib.closing(window), contextlib.suppress(ClosedError, KeyboardInterrupt):
            keys = _chosen_keys(args.keys, env, window) if args.keys else usual_keys(env, window)
            print("Keys and their actions; Esc ends:")
            for chord, action in keys.items():
                print(f"  {'+'.join(sorted(chord)) or 'none':14} {action}", flush=True)
            record_demonstrations(env, _Keyboard(env, window, keys), args.episodes or 2**62, path)
    if not path.exists():
        print("No step was played, so nothing was saved.")
        return
    recorded = Demonstrations.load(path)
    scores = ", ".join(f"{score:.5g}" for score in recorded.returns)
    print(f"Wrote {len(recorded):,} steps to {path}. The episodes scored {scores}.")
    arguments = [word for name, x in args.env_args for word in ("--env-arg", f"{name}={x}")]
    train = ["asyncrl", "train", "dqn", args.env, *arguments, "--demonstrations", str(path)]
    print(f"To learn from them: {shlex.join(train)}")


class _Keyboard:
    """The game waits for the first key and, if no key means no action, for every one."""

    def __init__(self, env: Any, window: Window, keys: Keys) -> None:
        self._env, self._window, self._keys = env, window, keys
        self._has_begun = False

    def __call__(self, obs: Any, info: Any) -> Any:
        legal, space = info.get(KEY), self._env.action_space
        while True:
            self._window.show(
                self._env, "Recording; Esc ends" if self._has_begun else "Press a key"
            )
            pressed = self._window.keys()
            self._has_begun |= bool(pressed)
            chords = [chord for chord in self._keys if chord <= pressed and self._has_begun]
            for chord in sorted(chords, key=len, reverse=True):
                if is_legal(self._keys[chord], legal, space):
                    return self._keys[chord]


def usual_keys(env: Any, window: Window) -> Keys:
    space = env.action_space
    if meanings := env_attribute(env, "get_action_meanings"):
        words = [{key for word, key in _ATARI_WORDS.items() if word in x} for x in meanings()]
        if len(set(map(frozenset, words))) == len(words):
            return {frozenset(chord): action for action, chord in enumerate(words)}
    if own := env_attribute(env, "get_keys_to_action"):
        name = window.pygame.key.name
        return {
            frozenset(
                x if isinstance(x, str) else name(x) or _OLD_ARROWS.get(x, "")
                for x in np.ravel(chord).tolist()
            ): action
            for chord, action in own().items()
        }
    if isinstance(space, spaces.Discrete) and space.n <= len(_NAMES):
        names = _ARROWS[:2] if space.n == 2 else _NAMES
        return {frozenset([names[i]]): int(space.start) + i for i in range(space.n)}
    if isinstance(space, spaces.Box) and space.shape in ((1,), (2,)) and _has_bounds(space):
        pairs = zip(space.low, space.high, strict=True)
        axes = [
            {None: (low + high) / 2, _ARROWS[2 * i]: low, _ARROWS[2 * i + 1]: high}
            for i, (low, high) in enumerate(pairs)
        ]
        return {
            frozenset(filter(None, chord)): np.array(
                [x[key] for x, key in zip(axes, chord, strict=True)], space.dtype
            )
            for chord in itertools.product(*axes)
        }
    raise ValueError(
        f"There are no usual keys for {space}; give some, as in --key a={space.sample().tolist()}."
    )


def _has_bounds(space: spaces.Box) -> bool:
    return bool(Bounds.of(space.low, space.high).on_both_sides.all())


def _chosen_keys(pairs: list[tuple[str, Any]], env: Any, window: Window) -> Keys:
    space, keys, key = env.action_space, {}, window.pygame.key
    for words, value in pairs:
        try:
            chord = frozenset(key.name(key.key_code(x)) for x in words.split("+") if x != "none")
        except ValueError:
            raise ValueError(
                f"There is no key {words!r}; name one such as a, 1, left or space."
            ) from None
        is_numbers = np.asarray(value, object).size and all(
            isinstance(x, int | float) for x in np.ravel(np.asarray(value, object))
        )
        action = np.asarray(value, space.dtype) if is_numbers else None
        if action is not None and action.size == np.prod(space.shape):
            action = action.reshape(space.shape)
        if action is None or not space.contains(action) or not np.allclose(action, value):
            raise ValueError(f"--key {words} is {value!r}; give an action of {space}.")
        keys[chord] = action if action.ndim else action.item()
    return keys
