import os
import sys
from typing import Any

from gymnasium.wrappers import HumanRendering

from asyncrl.checks import import_extra
from asyncrl.wrappers.base import Env, Wrapper, require_frames, rgb_frame

_WINDOW_PIXELS = 700


class _Enlarged(Wrapper):
    """An Atari screen is the size of a stamp on today's displays."""

    def render(self) -> Any:
        frame = rgb_frame(self.env)
        factor = max(_WINDOW_PIXELS // max(frame.shape), 1)
        return frame.repeat(factor, axis=0).repeat(factor, axis=1)


class Render(Wrapper):
    """Show every step in a window, at the env's own speed. Needs the `render` extra.

    Args:
        env: Its render_mode becomes "rgb_array", unless it is "human" and has its own window.
    """

    def __init__(self, env: Env) -> None:
        if env.render_mode != "human":
            require_frames(env, str(env.unwrapped))
            os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
            import_extra("pygame", "render")
            screens = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
            if sys.platform == "linux" and not any(map(os.environ.get, screens)):
                raise ValueError("There is no display for a window; record videos instead.")
            env = HumanRendering(_Enlarged(env))
        super().__init__(env)
