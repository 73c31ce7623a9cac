"""When `eval_seconds` calls for an evaluation."""

import math
import time


class EvaluationClock:
    """Due at the multiples of `period` in the run's time, so resumes do not put one off."""

    def __init__(self, period: float | None, elapsed: float) -> None:
        self._period = period or math.inf
        self._due = time.monotonic() + self._period - elapsed % self._period

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def advance(self) -> None:
        self._due += self._period
        if self.is_due():  # Slow evaluations must leave time for training.
            self._due = time.monotonic() + self._period
