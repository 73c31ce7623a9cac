"""The base class of callbacks, and the way to stop a run."""

from pathlib import Path

from asyncrl.callbacks.records import Episode, EpisodeStart, Evaluation, Run


class StopRun(Exception):
    """Raise it with a reason, in a callback or a hook, to end the run as finished."""

    def __str__(self) -> str:
        return super().__str__() or "StopRun was raised"


class Callback:
    """Override any of the methods. They are called one at a time, in the caller's process.

    Attributes:
        every_steps, every_seconds: Set them to have `on_steps` and `on_seconds` called.
    """

    every_steps: int | None = None
    every_seconds: float | None = None

    def on_run_start(self, run: Run) -> None:
        """Before this call's first step."""

    def on_episode_start(self, run: Run, start: EpisodeStart) -> None:
        """A training env was reset for a new game."""

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        """A training game ended."""

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """For each row of scores.txt, in order."""

    def on_progress(self, run: Run, row: dict[str, float]) -> None:
        """For each row of progress.csv."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        """A `<step>_checkpoint` folder is on disk."""

    def on_steps(self, run: Run, step: int) -> None:
        """Once for each multiple of `every_steps`. With workers, `run.step` may be past it."""

    def on_seconds(self, run: Run) -> None:
        """When `run.elapsed` has passed another multiple of `every_seconds`."""

    def on_run_end(self, run: Run) -> None:
        """After the last save, however the run ended."""

    # For the library's own callbacks.

    def check_run(self, evaluates: bool, saves_best: bool) -> None:
        """Raise ValueError, before anything starts, if such a run does not suit."""

    def prepare_resume(self) -> None:
        """Before the workers of a resumed run start, once its folder has the mirror's files."""
