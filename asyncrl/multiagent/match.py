"""One game of a parallel env: whose turn it is, what each player is told, and the scores."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from asyncrl import masks
from asyncrl.episodes import Game, action_converter
from asyncrl.errors import MisfitError
from asyncrl.hybrid import is_hybrid
from asyncrl.multiagent.spaces import LAST_ACTIONS, OBSERVATION, PlayerSpaces, split_mask
from asyncrl.observations import observation_reader
from asyncrl.trees import copied

_logger = logging.getLogger("asyncrl.multiagent")
_MASKABLE = gym.spaces.Discrete | gym.spaces.MultiDiscrete


class Turn(NamedTuple):
    """The arguments of an agent's `act`."""

    obs: Any
    info: dict[str, Any]


class Outcome(NamedTuple):
    """The arguments of an agent's `observe`."""

    obs: Any
    reward: float
    done: bool
    reset: bool
    info: dict[str, Any]


class Match:
    """A player's action has its outcome when that player is next to act, or leaves the game.

    Attributes:
        turns: For the players who act in the next step.
        is_over, is_cut_off: Whether the game has ended, and whether by a time limit.
    """

    def __init__(
        self,
        env: Any,
        spaces: Mapping[Hashable, PlayerSpaces],
        see_last_actions: bool,
        max_episode_len: int | None,
    ) -> None:
        self._env, self._spaces = env, spaces
        self._see_last_actions, self._max_episode_len = see_last_actions, max_episode_len
        self._converters = {x: action_converter(spaces[x].action_space) for x in spaces}
        self._readers = {x: observation_reader(spaces[x].observation_space) for x in spaces}
        self._has_warned = False

    def reset(self, seed: int | None) -> None:
        start = self._env.reset() if seed is None else self._env.reset(seed=seed)
        observations, infos = _dicts("reset", start, "observations", "infos")
        self._steps, self.is_over, self.is_cut_off = 0, False, False
        self._unpaid: dict[Hashable, float] = {}  # The rewards since each player's last action.
        self._latest: dict[Hashable, Turn] = {}
        self._games: dict[Hashable, Game] = {}
        self._last_actions = {
            player: np.zeros(gym.spaces.flatdim(x.action_space), np.float32)
            for player, x in self._spaces.items()
            if self._see_last_actions
        }
        self._show(observations, infos, ended={})
        present = self._present()
        if not present:
            raise MisfitError("env.agents is empty after reset; list the players who start there.")
        self._set_turns(present, observations)

    def step(self, actions: Mapping[Hashable, Any]) -> dict[Hashable, Outcome]:
        """`actions` has one for each of `turns`, as its agent gave it."""
        moves = {x: self._into_space(x, actions.get(x)) for x in self._present()}
        for player in actions:
            self._unpaid[player] = 0.0
            if self._see_last_actions:
                flat = gym.spaces.flatten(self._spaces[player].action_space, moves[player])
                self._last_actions[player] = np.asarray(flat, np.float32)
        names = "observations", "rewards", "terminations", "truncations", "infos"
        observations, rewards, ended, cut, infos = _dicts("step", self._env.step(moves), *names)
        self._steps += 1
        self._show(observations, infos, ended)
        staying = [x for x in self._present() if not (ended.get(x) or cut.get(x))]
        at_limit = self._steps == self._max_episode_len
        self.is_over = at_limit or not staying
        self.is_cut_off = self.is_over and (bool(staying) or any(cut.values()))
        self._set_turns([] if self.is_over else staying, observations)

        outcomes = {}
        for player in dict.fromkeys([*moves, *rewards, *self._unpaid]):
            reward, stays = float(rewards.get(player, 0)), player in staying
            reset = bool(cut.get(player) or (stays and at_limit))
            done = bool(ended.get(player)) or not (stays or reset)
            self._score(player, reward, player in actions, reset and not done, infos)
            if player in self._unpaid:
                self._unpaid[player] += reward
                if done or reset or player in self.turns:
                    obs, info = self._latest[player]
                    outcomes[player] = Outcome(obs, self._unpaid.pop(player), done, reset, info)
        return outcomes

    def games(self) -> dict[Hashable, Game]:
        """So far, for each player that has taken part. A game's length is that player's actions."""
        return dict(self._games)

    def shown(self) -> dict[Hashable, Any]:
        """The latest observation of each player that has had one."""
        return {player: turn.obs for player, turn in self._latest.items()}

    def _present(self) -> list[Hashable]:
        present = list(getattr(self._env, "agents", ()))
        if strangers := [player for player in present if player not in self._spaces]:
            raise MisfitError(f"{strangers[0]!r} is in env.agents; add it to possible_agents.")
        return present

    def _show(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], ended: Mapping[Any, Any]
    ) -> None:
        for player in self._spaces:
            if player not in observations:
                continue
            (obs, mask), info = split_mask(observations[player]), dict(infos.get(player) or {})
            mask = info.get(masks.KEY) if mask is None else mask
            if mask is not None:
                info[masks.KEY] = self._legal(player, mask)
            if self._see_last_actions:
                others = [x for other, x in self._last_actions.items() if other != player]
                obs = {OBSERVATION: obs, LAST_ACTIONS: np.concatenate(others)}
            try:
                obs = self._readers[player](obs)
            except MisfitError as error:
                if not (ended.get(player) and player in self._latest):
                    raise MisfitError(f"Player {player!r}: {error}") from error
                obs = self._latest[player].obs  # After a true end nothing is valued.
            # The player may wait for some steps, in which the env writes into the same array.
            self._latest[player] = Turn(copied(obs), info)

    def _legal(self, player: Hashable, mask: Any) -> masks.Legal:
        space = self._spaces[player].action_space
        if isinstance(space, _MASKABLE):
            try:
                return masks.from_mask(mask, space)
            except MisfitError as error:
                raise MisfitError(f"Player {player!r}: {error}") from error
        if is_hybrid(space):
            raise MisfitError(
                f"Player {player!r} has an action mask, which with several agents cannot limit "
                f"actions of {space}. Make them MultiDiscrete, or leave the mask out."
            )
        if not self._has_warned:
            self._has_warned = True
            _logger.warning("The env's action mask has no effect on actions of %s.", space)
        return None

    def _set_turns(self, present: list[Hashable], observations: Mapping[Any, Any]) -> None:
        self.turns = {x: self._latest[x] for x in present if x in observations and self._may_act(x)}
        if present and not self.turns:
            raise MisfitError(
                f"None of {present} has an observation and a legal action. End the game there, "
                "or give the env an action that is always legal, such as passing."
            )

    def _may_act(self, player: Hashable) -> bool:
        info = self._latest[player].info
        legal, active = info.get(masks.KEY), info.get("active_agent", player)
        if not self._steps:  # PettingZoo's turn-based wrapper says so only after a step.
            active = _first_to_move(self._env, active)
        return active == player and (legal is None or bool(legal.any(-1).all()))

    def _into_space(self, player: Hashable, action: Any) -> Any:
        convert, space = self._converters[player], self._spaces[player].action_space
        if player not in self.turns:  # The API wants an action even from one who waits.
            if not space.shape:
                return int(space.start) if isinstance(space, gym.spaces.Discrete) else None
            action = np.zeros(space.shape, space.dtype)
        return convert(action) if convert else action

    def _score(
        self, player: Hashable, reward: float, acted: bool, cut_off: bool, infos: Mapping[Any, Any]
    ) -> None:
        if player in self._latest:
            before = self._games.get(player, Game(0.0, 0, False))
            score = (infos.get(player) or {}).get("game_score", before.score + reward)
            self._games[player] = Game(float(score), before.steps + acted, cut_off)


def _dicts(method: str, result: Any, *names: str) -> tuple[Mapping[Any, Any], ...]:
    is_tuple = isinstance(result, tuple) and len(result) == len(names)
    if not is_tuple or not all(isinstance(x, Mapping) for x in result):
        raise MisfitError(f"env.{method} must return ({', '.join(names)}), each a dict by player.")
    return result


def _first_to_move(env: Any, otherwise: Hashable) -> Hashable:
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

    while env is not None and not isinstance(env, turn_based_aec_to_parallel_wrapper):
        env = vars(env).get("env")
    return otherwise if env is None else env.aec_env.agent_selection
