"""Say once, with the remedy, when a run is sick.

A solved task, too, has a certain policy and returns that no value can explain. So those count only
while the games score no better than the first ones did.
"""

import logging
import math
import re
from collections.abc import Mapping

from asyncrl.agents.statistics import Statistics

_PARTS, _SHORTEST_PART, _LONGEST_PART = 10, 500, 1_000_000  # Of a run, in steps.
_PARTS_OF_GRACE = 3
_FEWEST_GAMES, _MOST_FIRST_GAMES = 10, 200
_GAMES_WITHOUT_REWARD = 300  # Or most of the run. Luck may need this many to find the goal.
_CERTAIN, _UNCERTAIN = 0.02, 0.1  # Entropies of a discrete policy.
_COLLAPSE_OF_A_GAUSSIAN = 4  # Nats for each number of the action: a spread 55 times as narrow.
_LEAST_EXPLAINED = 0.02
_BAD_EVALUATIONS = 3


class Scores:
    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0

    def add(self, score: float) -> None:
        """By Welford's method, which leaves `squares` exactly 0 if all are equal."""
        self.count += 1
        self.mean += (change := score - self.mean) / self.count
        self.squares += change * (score - self.mean)


class Health:
    """Of one call. A call that goes on with a run has not seen its first games."""

    def __init__(self, step: int, last_step: int, logger: logging.Logger) -> None:
        self._logger, self._is_watching, self._has_fallen = logger, step == 0, False
        self._part = min(max(last_step // _PARTS, _SHORTEST_PART), _LONGEST_PART)
        self._next_step, self._late_step, self._games = self._part, 0.8 * last_step, 0
        self._first, self._recent, self._statistics = Scores(), Scores(), Statistics()
        self._first_entropy, self._is_exploring, self._has_varied = math.nan, True, False
        self._evaluations: list[tuple[float, float]] = []  # Means, and their variances.
        self.action_space = ""

    def add_game(self, score: float) -> None:
        if self._is_watching:
            self._games += 1
            self._recent.add(score)
            if self._first.count < (_MOST_FIRST_GAMES if self._is_exploring else _FEWEST_GAMES):
                self._first.add(score)
            self._has_varied = self._has_varied or score != self._first.mean

    def add_statistics(self, means: Mapping[str, float]) -> None:
        self._statistics.add(**{name: x for name, x in means.items() if math.isfinite(x)})
        if math.isnan(self._first_entropy):
            self._first_entropy = means.get("entropy", math.nan)
        if means.get("entropy", math.inf) < self._first_entropy - abs(self._first_entropy) / 2:
            self._is_exploring = False

    def check(self, step: int) -> None:
        """Judges each part of the run as it ends."""
        if self._is_watching and step >= self._next_step and self._recent.count >= _FEWEST_GAMES:
            means = self._statistics.take_means()
            if step >= _PARTS_OF_GRACE * self._part and (finding := self._diagnose(step, means)):
                self._logger.warning("Step %s: %s", f"{step:,}", finding)
                self._is_watching = False
            self._next_step, self._recent = step + self._part, Scores()

    def add_evaluation(self, step: int, stats: Mapping[str, float]) -> None:
        """A fall counts if it lasts, and is from a score that lasted."""
        if self._has_fallen or stats["episodes"] < 2 or not math.isfinite(stats["stdev"]):
            return
        self._evaluations.append((stats["mean"], stats["stdev"] ** 2 / stats["episodes"]))
        means, variances = zip(*self._evaluations, strict=True)
        earlier, now = means[:-_BAD_EVALUATIONS], max(means[-_BAD_EVALUATIONS:])
        best = max(map(min, earlier, earlier[1:]), default=-math.inf)
        start = min(means[0], self._first.mean) if self._first.count else means[0]
        noise = (2 * sum(variances) / len(variances)) ** 0.5
        if best - now > max((best - start) / 2, abs(best) / 2, 3 * noise):
            self._has_fallen = True
            self._logger.warning(
                "Step %s: The score has fallen from %.5g to %.5g. Lower the learning rate, or end "
                "such a run early, with patience.",
                *(f"{step:,}", best, now),
            )

    def _diagnose(self, step: int, means: Mapping[str, float]) -> str:
        first, entropy = self._first, means.get("entropy", math.nan)
        if sizes := re.findall(r"\((\d+),\), float", self.action_space):
            drop = _COLLAPSE_OF_A_GAUSSIAN * sum(map(int, sizes))
            has_collapsed = entropy < self._first_entropy - drop
        elif self._first_entropy < _UNCERTAIN:  # It began with weights that had learned.
            return ""
        else:
            has_collapsed = entropy < _CERTAIN and "Box" not in self.action_space
        has_waited = self._games >= _GAMES_WITHOUT_REWARD or step >= self._late_step
        if has_waited and not self._has_varied and first.mean <= 0:
            return (
                f"Every game so far has scored {first.mean:g}, so no reward has shown the way. "
                "Shape the reward, explore more, or start from demonstrations."
            )
        error = first.squares**0.5 / first.count
        if not (error and self._recent.mean < first.mean + 0.75 * error):
            return ""
        if has_collapsed:
            return (
                f"The policy's entropy has collapsed to {entropy:.2g}, and it plays no better than "
                "at first. Lower the learning rate, or raise the entropy bonus, beta."
            )
        if means.get("explained_variance", math.inf) < _LEAST_EXPLAINED:
            return (
                "The values explain nothing of the returns, and the agent plays no better than at "
                "first. Check that the observations show what earns the reward, or lower gamma."
            )
        return ""
