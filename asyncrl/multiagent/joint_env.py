"""A parallel env as one Gymnasium env, which the trainer steps like any other."""

import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np

from asyncrl import masks
from asyncrl.episodes import Game
from asyncrl.errors import MisfitError
from asyncrl.experiments.evaluation import summarise
from asyncrl.experiments.store.scoreboard import STATISTICS
from asyncrl.multiagent.match import Match, Outcome, Turn
from asyncrl.multiagent.spaces import read_spaces

if TYPE_CHECKING:
    from asyncrl.multiagent.players import Players

_logger = logging.getLogger("asyncrl.multiagent")
OUTCOMES = "outcomes"


class Lineup(NamedTuple):
    """One game of an episode: whose scores make up the episode's, and who plays at random."""

    scored: Sequence[Hashable]
    at_random: Sequence[Hashable] = ()


class JointObservation(NamedTuple):
    """What the players whose turn it is are shown."""

    turns: dict[Hashable, Turn]
    shown: dict[Hashable, Any]  # Filled at a reset only, for checks.


class JointEnv(gym.Env[JointObservation, dict[Hashable, Any]]):
    """An episode is one game for each lineup, and its score is the mean of theirs.

    Attributes:
        parallel_env: The PettingZoo env.
        finished: If `test`, each scored player's games since the last `get_statistics`.
    """

    checks_observations = True  # Player by player, in the match.

    def __init__(
        self,
        env: Any,
        players: "Players",
        lineups: Sequence[Lineup],
        max_episode_len: int | None,
        test: bool,
    ) -> None:
        spaces = read_spaces(env, players.see_last_actions)
        _require_same(spaces, players.spaces)
        self.parallel_env, self._lineups, self._test = env, lineups, test
        self._spaces, self._labels = players.spaces, players.labels
        self._match = Match(env, players.seen_spaces(), players.see_last_actions, max_episode_len)
        self._expects_zero_sum = players.is_zero_sum
        self.finished: dict[Hashable, list[Game]] = {player: [] for player in spaces}
        by_label = {self._labels[player]: x for player, x in spaces.items()}
        observations: Any = gym.spaces.Dict({k: x.observation_space for k, x in by_label.items()})
        actions: Any = JointActions({k: x.action_space for k, x in by_label.items()})
        self.observation_space, self.action_space = observations, actions

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[JointObservation, dict[str, Any]]:
        super().reset(seed=seed)
        self._game, self._earlier_scores, self._was_cut_off = 0, list[float](), False
        self._match.reset(seed)
        return JointObservation(self._turns(), self._match.shown()), {}

    def step(
        self, action: dict[Hashable, Any]
    ) -> tuple[JointObservation, float, bool, bool, dict[str, Any]]:
        match, lineup = self._match, self._lineups[self._game]
        chance = {x: self._random_action(x) for x in match.turns if x in lineup.at_random}
        outcomes: dict[Hashable, Outcome] = match.step({**action, **chance})
        outcomes = {x: outcome for x, outcome in outcomes.items() if x not in lineup.at_random}
        games = match.games()
        scored = {x: games[x] for x in lineup.scored if x in games}
        scores = [*self._earlier_scores, _mean([game.score for game in scored.values()])]
        is_over = match.is_over and self._game + 1 == len(self._lineups)
        if match.is_over:
            self._note(scored, games)
            if not is_over:
                self._game, self._earlier_scores = self._game + 1, scores
                match.reset(None)
        info = {OUTCOMES: outcomes, "game_score": _mean(scores)}
        cut_off = is_over and self._was_cut_off
        return JointObservation(self._turns(), {}), 0.0, is_over and not cut_off, cut_off, info

    def get_statistics(self) -> list[tuple[str, float]]:
        """Each player's scores, in the games that finished since the last call."""
        columns = []
        for player, games in self.finished.items():
            stats = summarise(games) if games else {}
            columns += [(f"{self._labels[player]}/{x}", stats.get(x, math.nan)) for x in STATISTICS]
            games.clear()
        return columns

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def _turns(self) -> dict[Hashable, Turn]:
        at_random = self._lineups[self._game].at_random
        return {x: turn for x, turn in self._match.turns.items() if x not in at_random}

    def _note(self, scored: dict[Hashable, Game], games: dict[Hashable, Game]) -> None:
        self._was_cut_off |= self._match.is_cut_off
        for player, game in scored.items() if self._test else ():
            self.finished[player].append(game)
        scores = [game.score for game in games.values()]
        if self._expects_zero_sum and abs(sum(scores)) > 1e-4 * max(1, *map(abs, scores)):
            self._expects_zero_sum = False
            _logger.warning("A game's scores were %s, which is not zero-sum.", scores)

    def _random_action(self, player: Hashable) -> Any:
        """Counted from 0, as an agent's is."""
        space = self._spaces[player].action_space
        legal = self._match.turns[player].info.get(masks.KEY)
        if legal is not None:
            return np.where(legal, self.np_random.random(legal.shape), -1).argmax(-1)
        if isinstance(space, gym.spaces.Discrete):
            return int(self.np_random.integers(space.n))
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample() - space.start if hasattr(space, "start") else space.sample()


class JointActions(gym.spaces.Dict):
    """Tells a `JointEnv` from an env that was given to the trainer as it is."""


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else 0.0


def _require_same(found: Mapping[Hashable, Any], wanted: Mapping[Hashable, Any]) -> None:
    remedy = "Build the players from an env of this game, with the same settings."
    if list(found) != list(wanted):
        raise MisfitError(f"The env's players are {list(found)}, not {list(wanted)}. {remedy}")
    for player in wanted:
        for own, other in zip(found[player][1:], wanted[player][1:], strict=True):
            if own != other:
                raise MisfitError(f"Player {player!r} has {own}, not {other}. {remedy}")
