"""A limit on a run's length."""

from asyncrl.callbacks.callback import Callback, StopRun
from asyncrl.callbacks.records import Episode, Run
from asyncrl.checks import real_number, whole_number


class Budget(Callback):
    """End the run at the first limit that it reaches. The counts go on over resumes.

    Args:
        steps: The global step to end at, exactly. The trainer's own `steps` holds too.
        episodes: Training games. Workers may finish a few more before they hear of it.
        seconds: Of training, without start-up.
    """

    def __init__(
        self, steps: int | None = None, episodes: int | None = None, seconds: float | None = None
    ) -> None:
        if steps is None and episodes is None and seconds is None:
            raise ValueError("The Budget has no limit; give it steps, episodes or seconds.")
        self.steps = None if steps is None else whole_number("steps", steps)
        self.episodes = None if episodes is None else whole_number("episodes", episodes)
        self.seconds = None if seconds is None else real_number("seconds", seconds, 0.01)
        self.every_seconds = self.seconds

    def on_run_start(self, run: Run) -> None:
        self._stop_if_spent(run)

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        self._stop_if_spent(run)

    def on_seconds(self, run: Run) -> None:
        self._stop_if_spent(run)

    def _stop_if_spent(self, run: Run) -> None:
        """The trainer itself keeps to `steps`, since only a worker can stop at an exact one."""
        if self.episodes is not None and run.episodes >= self.episodes:
            raise StopRun(f"the budget of {self.episodes:,} episodes is spent")
        if self.seconds is not None and run.elapsed >= self.seconds:
            raise StopRun(f"the budget of {self.seconds:g} seconds is spent")
