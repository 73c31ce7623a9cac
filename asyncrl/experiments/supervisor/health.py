"""Say once, with the remedy, when a run is sick.

A solved task, too, has a certain policy and returns that no value can explain. So those count only
while the games score no better than the first ones did.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from asyncrl.agents.statistics import Statistics

_PARTS, _SHORTEST_PART, _LONGEST_PART = 10, 500, 1_000_000  # Of a run, in steps.
_PARTS_OF_GRACE = 3
_FEWEST_GAMES, _MOST_FIRST_GAMES = 10, 200
_GAMES_WITHOUT_REWARD = 300  # Or most of the run. Luck may need this many to find the goal.
_CERTAIN, _UNCERTAIN = 0.02, 0.1  # Entropies of a discrete policy.
_COLLAPSE_OF_A_GAUSSIAN = 4  # Nats for each number of the action: a spread 55 times as narrow.
_LEAST_EXPLAINED = 0.02
_STEPS_TO_EXPLAIN, _REPORTS_TO_EXPLAIN = 20_000, 10  # New values explain nothing either.
_BAD_EVALUATIONS = 3


class Health:
    """Of one call. A call that goes on with a run has not seen its first games."""

    def __init__(self, step: int, last_step: int, logger: logging.Logger) -> None:
        self._logger, self._is_watching, self._has_fallen = logger, step == 0, False
        self._part = min(max(last_step // _PARTS, _SHORTEST_PART), _LONGEST_PART)
        self._next_step, self._late_step = self._part, 0.8 * last_step
        self._games, self._next_game = 0, _FEWEST_GAMES
        self._first: list[float] = []  # The scores from before it had learned much.
        self._statistics = Statistics()
        self._first_entropy, self._is_exploring, self._has_varied = math.nan, True, False
        self._evaluations: list[tuple[float, float]] = []  # Means, and their variances.
        self._reports_of_values, self.action_space = 0, ""

    def add_games(self, scores: Sequence[float]) -> None:
        if self._is_watching:
            most = _MOST_FIRST_GAMES if self._is_exploring else _FEWEST_GAMES
            self._first += scores[: max(most - len(self._first), 0)]
            self._has_varied = self._has_varied or any(x != self._first[0] for x in scores)
            self._games += len(scores)
            self._statistics.note("score", sum(scores) / len(scores), weight=len(scores))

    def add_statistics(self, means: Mapping[str, float]) -> None:
        self._statistics.add(**{name: x for name, x in means.items() if math.isfinite(x)})
        self._reports_of_values += "explained_variance" in means
        if math.isnan(self._first_entropy):
            self._first_entropy = means.get("entropy", math.nan)
        if means.get("entropy", math.inf) < self._first_entropy - abs(self._first_entropy) / 2:
            self._is_exploring = False

    def check(self, step: int) -> None:
        """Judges each part of the run as it ends."""
        if self._is_watching and step >= self._next_step and self._games >= self._next_game:
            means = self._statistics.take_means()
            if step >= _PARTS_OF_GRACE * self._part and (finding := self._diagnose(step, means)):
                self._logger.warning("Step %s: %s", f"{step:,}", finding)
                self._is_watching = False
            self._next_step, self._next_game = step + self._part, self._games + _FEWEST_GAMES

    def add_evaluation(self, step: int, stats: Mapping[str, float]) -> None:
        """A fall counts if it lasts, and is from a score that lasted."""
        if self._has_fallen or stats["episodes"] < 2 or not math.isfinite(stats["stdev"]):
            return
        self._evaluations.append((stats["mean"], stats["stdev"] ** 2 / stats["episodes"]))
        means, variances = zip(*self._evaluations, strict=True)
        earlier, now = means[:-_BAD_EVALUATIONS], max(means[-_BAD_EVALUATIONS:])
        best = max(map(min, earlier, earlier[1:]), default=-math.inf)
        start = min(means[0], sum(self._first) / len(self._first)) if self._first else means[0]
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
        if has_waited and not self._has_varied and first[0] <= 0:
            return (
                f"Every game so far has scored {first[0]:g}, so no reward has shown the way. "
                "Shape the reward, explore more, or start from demonstrations."
            )
        if not math.isfinite(sum(first)) or len(set(first)) == 1:
            return ""
        if not means["score"] < np.mean(first) + 0.75 * np.std(first) / len(first) ** 0.5:
            return ""
        if has_collapsed:
            return (
                f"The policy's entropy has collapsed to {entropy:.2g}, and it plays no better than "
                "at first. Lower the learning rate, or raise the entropy bonus: beta, or PPO's "
                "entropy_coef."
            )
        has_had_time = step >= _STEPS_TO_EXPLAIN and self._reports_of_values >= _REPORTS_TO_EXPLAIN
        if has_had_time and means.get("explained_variance", math.inf) < _LEAST_EXPLAINED:
            return (
                "The values explain nothing of the returns, and the agent plays no better than at "
                "first. Check that the observations show what earns the reward, or lower gamma."
            )
        return ""
