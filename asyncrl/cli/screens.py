"""Where an env's pictures go: a window, or a video file."""

import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.checks import import_extra
from asyncrl.storage.folders import check_writable
from asyncrl.wrappers.base import enlarged_frame, require_display

_WINDOW_PIXELS, _VIDEO_PIXELS = 800, 480
_GIF_FPS = 25  # Browsers slow a much faster GIF down.
_GIF_PALETTE = "split[a][b];[a]palettegen[palette];[b][palette]paletteuse=dither=none"


class ClosedError(Exception):
    """The person has closed the window."""


class Window:
    def __init__(self, fps: float, remedy: str) -> None:
        self.pygame = pygame = import_extra("pygame", "render")
        require_display(remedy)
        try:
            pygame.display.init()
        except pygame.error as error:
            raise ValueError(f"Cannot open a window: {error}; {remedy}.") from None
        self._period, self._due = 1 / fps, 0.0
        self._held: set[str] = set()
        self._tapped: set[str] = set()

    def show(self, env: Any, title: str) -> None:
        """Returns when the next picture is due."""
        frame, pygame = enlarged_frame(env, _WINDOW_PIXELS), self.pygame
        screen, size = pygame.display.get_surface(), frame.shape[1::-1]
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
        screen.blit(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), (0, 0))
        pygame.display.set_caption(title)
        pygame.display.flip()
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = max(self._due, time.monotonic() - self._period / 4) + self._period
        self._listen()

    def keys(self) -> frozenset[str]:
        """Those that are down, or that were tapped since the last call."""
        pressed, self._tapped = frozenset(self._held | self._tapped), set()
        return pressed

    def close(self) -> None:
        self.pygame.display.quit()

    def _listen(self) -> None:
        pygame = self.pygame
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                raise ClosedError
            if event.type == pygame.KEYDOWN:
                self._held.add(pygame.key.name(event.key))
                self._tapped.add(pygame.key.name(event.key))
            elif event.type == pygame.KEYUP:
                self._held.discard(pygame.key.name(event.key))


class Video:
    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
            raise ValueError(f"--video is {path}; name a file that ends in .mp4 or .gif.")
        check_writable(path.parent)
        self._ffmpeg = import_extra("imageio_ffmpeg", "video")
        self._path, self._fps = path.absolute(), fps
        self._frames: Generator[None, Any, None] | None = None
        self.is_black = True

    def show(self, env: Any, title: str) -> None:
        frame = enlarged_frame(env, _VIDEO_PIXELS)
        self.is_black = self.is_black and not frame.any()
        is_gif = self._path.suffix.lower() == ".gif"
        if not is_gif:  # H.264 wants even sides.
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if self._frames is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            options: dict[str, Any] = {"fps": self._fps, "macro_block_size": 1, "quality": 8}
            if is_gif:
                filters = f"fps={_GIF_FPS}," * (self._fps > _GIF_FPS) + _GIF_PALETTE
                options |= {
                    "codec": "gif",
                    "pix_fmt_out": "pal8",
                    "output_params": ["-vf", filters],
                }
            self._frames = self._ffmpeg.write_frames(str(self._path), frame.shape[1::-1], **options)
            self._frames.send(None)
        self._frames.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
            if self.is_black:
                self._path.unlink(missing_ok=True)
