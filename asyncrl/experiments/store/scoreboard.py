"""Evaluations, from the snapshot of the weights to a row of scores.txt."""

import dataclasses
import math
from collections.abc import Iterator

from asyncrl.experiments.shared.messages import EvaluationEnded, Files

STATISTICS = ("mean", "median", "stdev", "max", "min")
COUNTS = ("steps", "episodes", "elapsed")
_SUCCESS = "success_rate"


@dataclasses.dataclass
class Evaluation:
    step: int
    episodes: int
    elapsed: float
    files: Files
    worker: int | None = None  # None until someone plays it
    result: EvaluationEnded | None = None


class Scoreboard:
    """Keeps each snapshot until its row is written, and writes rows in the order of their steps.

    Args:
        text: The scores.txt to go on from. Rows past `first_step` are dropped.
        pending: Snapshots that an earlier call left unplayed.
    """

    def __init__(
        self, interval: int | None, first_step: int, text: str, pending: list[Evaluation]
    ) -> None:
        self._header, *rows = text.splitlines() or [""]
        self._rows = [row for row in rows if row.strip() and _step_of(row) <= first_step]
        self._interval, self._accounted_to = interval, first_step
        self.pending = {evaluation.step: evaluation for evaluation in pending}

    def name_columns(self, extra: list[str]) -> None:
        if not self._rows:
            more = [" ".join(name.split()) for name in extra]
            self._header = "\t".join([*COUNTS, *STATISTICS, *more])

    def text(self, up_to: float = float("inf")) -> str:
        rows = [row for row in self._rows if _step_of(row) <= up_to]
        return "\n".join([self._header, *rows, ""])

    def begin(self, evaluation: Evaluation) -> None:
        """Note a snapshot, unless another has already taken its place."""
        if evaluation.step > self._accounted_to:
            self.pending.setdefault(evaluation.step, evaluation)

    def missing(self, up_to: int) -> list[int]:
        """Steps that are due an evaluation, but have neither a row nor a snapshot."""
        if not self._interval:
            return []
        due = range(self._next_due(self._interval), up_to + 1, self._interval)
        return [step for step in due if step not in self.pending]

    def end(self, worker: int, result: EvaluationEnded) -> Iterator[Evaluation]:
        """Note a result, and give each evaluation whose turn has now come, with its row added."""
        evaluation = self.pending.get(result.step)
        if evaluation is None or evaluation.worker != worker:
            return
        evaluation.result = result
        while self.pending:
            first = self.pending[min(self.pending)]
            if first.result is None or self.missing(first.step):
                return
            del self.pending[first.step]
            self._accounted_to = max(self._accounted_to, first.step)
            cells = [first.step, first.episodes, round(first.elapsed, 3)]
            cells += [first.result.stats[name] for name in STATISTICS]
            self._add_row([*cells, *(x for _, x in first.result.extra)], first.result.stats)
            yield first

    def _add_row(self, cells: list[float], stats: dict[str, float]) -> None:
        """An env shows only by playing that it reports success, so that column comes last."""
        names = self._header.split("\t")
        has_column = names[-1] == _SUCCESS and len(names) > len(cells)
        if _SUCCESS in stats and _SUCCESS not in names:
            self._header, has_column = f"{self._header}\t{_SUCCESS}", True
            self._rows = [f"{row}\tnan" for row in self._rows]
        self._rows.append("\t".join(map(str, cells + [stats.get(_SUCCESS, math.nan)] * has_column)))

    def _next_due(self, interval: int) -> int:
        return (self._accounted_to // interval + 1) * interval


def _step_of(row: str) -> int:
    try:
        return int(row.split()[0])
    except ValueError:
        raise ValueError(f"scores.txt has the row {row!r}; mend or delete it.") from None
