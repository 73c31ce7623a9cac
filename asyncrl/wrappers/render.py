import os
from typing import Any

from gymnasium.wrappers import HumanRendering

from asyncrl.checks import import_extra
from asyncrl.wrappers.base import Env, Wrapper, enlarged_frame, require_display, require_frames

_WINDOW_PIXELS = 700


class _Enlarged(Wrapper):
    """An Atari screen is the size of a stamp on today's displays."""

    def render(self) -> Any:
        return enlarged_frame(self.env, _WINDOW_PIXELS)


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
            require_display("record videos instead")
            env = HumanRendering(_Enlarged(env))
        super().__init__(env)
