import math
import os
import uuid
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Literal

from asyncrl.checks import import_extra, require_function
from asyncrl.episodes import game_goes_on
from asyncrl.wrappers.base import (
    Env,
    Reset,
    Step,
    Wrapper,
    require_frames,
    rgb_frame,
    steps_per_second,
)


def _cubes_then_thousands(game: int) -> bool:
    return round(math.cbrt(game)) ** 3 == game if game < 1000 else game % 1000 == 0


class Monitor(Wrapper):
    """Record whole games as MP4 files, streamed to disk. Needs the `video` extra.

    Args:
        env: Its render_mode becomes "rgb_array".
        directory: Made when the first video starts. Several envs may share it, and no file
            is overwritten.
        video_callable: Given a game's number, says whether to record it. The default
            takes 0, 1, 8, 27 and so on, then every 1,000th. False records none.
        uid: Tells this env's files from others'. The default is unique.
        mode: Starts each file's name, such as "training" or "evaluation".
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        video_callable: Callable[[int], bool] | Literal[False] | None = None,
        *,
        uid: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(env)
        require_frames(env, str(env.unwrapped))
        self._ffmpeg = import_extra("imageio_ffmpeg", "video")
        self._directory = Path(directory).absolute()
        self._prefix = "-".join(filter(None, [mode or "video", uid, uuid.uuid4().hex[:6]]))
        self._wanted = _cubes_then_thousands if video_callable is None else video_callable
        if self._wanted is not False:
            require_function("video_callable", self._wanted, "game")
        self._games, self._playing, self._goes_on = 0, False, False
        self._video: Generator[None, Any, None] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        if not self._goes_on or seed is not None:
            self._end_game()
        self._goes_on = False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        if not self._playing:
            self._start_game()
        result = self.env.step(action)
        self._goes_on = game_goes_on(result[4])
        if self._video is not None:
            self._video.send(rgb_frame(self.env))
        return result

    def close(self) -> None:
        self._end_game()
        super().close()

    def _start_game(self) -> None:
        if self._wanted and self._wanted(self._games):
            self._directory.mkdir(parents=True, exist_ok=True)
            path = self._directory / f"{self._prefix}-{self._games:06d}.mp4"
            frame = rgb_frame(self.env)
            size, fps = frame.shape[1::-1], steps_per_second(self.env)
            video = self._ffmpeg.write_frames(str(path), size, fps=fps, macro_block_size=2)
            video.send(None)
            video.send(frame)
            self._video = video
        self._playing, self._games = True, self._games + 1

    def _end_game(self) -> None:
        video, self._video, self._playing = self._video, None, False
        if video is not None:
            video.close()
