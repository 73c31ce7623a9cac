"""A run's record, in memory."""

import pickle
import zlib

from asyncrl.callbacks.callback import Callback
from asyncrl.callbacks.records import Episode, Evaluation, Run

_PACKED_TOGETHER = 1000


class History(Callback):
    """Collects what happens in the calls that it is passed to.

    Attributes:
        episodes, evaluations: In the order of their arrival.
        progress: The rows of progress.csv, as dicts.
        stop_reason: Why the run ended.
    """

    def __init__(self) -> None:
        self._episodes: list[Episode] = []
        # Until they are read, episodes are compressed: a long run may have millions.
        self._packed: list[bytes] = []
        self._latest: list[Episode] = []
        self.evaluations: list[Evaluation] = []
        self.progress: list[dict[str, float]] = []
        self.stop_reason: str | None = None

    @property
    def episodes(self) -> list[Episode]:
        for packed in self._packed:
            self._episodes += pickle.loads(zlib.decompress(packed))
        self._episodes += self._latest
        self._packed, self._latest = [], []
        return self._episodes

    def on_run_start(self, run: Run) -> None:
        # As in the run's files, whatever lies past the starting point is dropped.
        self._episodes = [x for x in self.episodes if x.step <= run.step]
        self.evaluations = [x for x in self.evaluations if x.step <= run.step]
        self.progress = [row for row in self.progress if row["step"] <= run.step]
        self.stop_reason = None

    def on_episode_end(self, run: Run, episode: Episode) -> None:
        self._latest.append(episode)
        if len(self._latest) == _PACKED_TOGETHER:
            self._packed.append(zlib.compress(pickle.dumps(self._latest), 1))
            self._latest = []

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self.evaluations = [x for x in self.evaluations if x.step != evaluation.step]
        self.evaluations.append(evaluation)

    def on_progress(self, run: Run, row: dict[str, float]) -> None:
        self.progress.append(row)

    def on_run_end(self, run: Run) -> None:
        self.stop_reason = run.stop_reason

    def __repr__(self) -> str:
        counts = f"{len(self.episodes):,} episodes, {len(self.evaluations):,} evaluations"
        return f"<History: {counts}; {self.stop_reason or 'not ended'}>"
