"""The ways in which agents can share a game."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.multiagent.joint_env import Lineup
from asyncrl.multiagent.members import Recipe, build
from asyncrl.multiagent.players import Players
from asyncrl.multiagent.spaces import PlayerSpaces, read_spaces
from asyncrl.typed import typed

TEAM = "team"


@typed
class Independent(Players):
    """An agent for each player, which learns from that player's rewards alone.

    A game's score is the mean of its players' scores.

    Args:
        env: A PettingZoo parallel env. Only its players and their spaces are read.
        agents: A name from `presets.ALGORITHMS`, or a function from `PlayerSpaces` to an agent.
            Or a dict that gives each player such a name, such a function, or an agent.
        see_last_actions: Make each observation a dict of the "observation" and the others'
            "last_actions". Those are flattened, in the order of `possible_agents`, and are
            zeros until a player has acted.
    """

    def __init__(
        self,
        env: Any,
        agents: Recipe | Mapping[Any, Recipe] = "a3c",
        *,
        see_last_actions: bool = False,
    ) -> None:
        spaces = read_spaces(env, see_last_actions)
        self._check_players(list(spaces))
        members = _build_each(agents, spaces)
        super().__init__(spaces, members, {x: [x] for x in spaces}, see_last_actions)

    def _check_players(self, players: list[Hashable]) -> None:
        if len(players) < 2:
            raise ValueError(f"The env's only player is {players[0]!r}; use Team for it.")


class ZeroSum(Independent):
    """Two independent agents that learn against each other. The arguments are `Independent`'s.

    Their score against each other does not show whether either is any good. So an evaluation's
    episode is two games, in which each meets a random player, and its score is their mean.
    A training game's score is the first player's.
    """

    is_zero_sum = True

    def _check_players(self, players: list[Hashable]) -> None:
        if len(players) != 2:
            raise ValueError(
                f"ZeroSum is for two players, but the env has {players}; use Independent or Team."
            )

    def lineups(self, test: bool) -> Sequence[Lineup]:
        first, second = self.spaces
        return [Lineup([first], [second]), Lineup([second], [first])] if test else [Lineup([first])]


class Team(Players):
    """One agent, `members["team"]`, for all players. Each has its own rollout and memory.

    A game's score is the mean of its players' scores.

    Args:
        env: A PettingZoo parallel env, whose players all have the same spaces.
        agent: A name from `presets.ALGORITHMS`, an agent, or a function from `PlayerSpaces` to one.
    """

    def __init__(self, env: Any, agent: Recipe = "a3c") -> None:
        spaces = read_spaces(env, see_last_actions=False)
        first, *others = spaces.values()
        for other in others:
            if other[1:] != first[1:]:
                raise ValueError(
                    f"A team shares one policy, but {first.player!r} has the spaces {first[1:]} "
                    f"and {other.player!r} has {other[1:]}. Pad them alike, or use Independent."
                )
        members: dict[Hashable, Agent] = {TEAM: build(agent, first)}
        super().__init__(spaces, members, {TEAM: list(spaces)}, see_last_actions=False)


def _build_each(agents: Any, spaces: dict[Hashable, PlayerSpaces]) -> dict[Hashable, Agent]:
    recipes = agents if isinstance(agents, Mapping) else dict.fromkeys(spaces, agents)
    if set(recipes) != set(spaces):
        raise ValueError(f"agents is for {list(recipes)}; give one for each of {list(spaces)}.")
    members = {player: build(recipes[player], spaces[player]) for player in spaces}
    owners: dict[int, Hashable] = {}
    for player, member in members.items():
        replay = getattr(member, "replay_buffer", None)
        for part in [member, *member.saved_parts().values(), replay]:
            if part is not None and (owner := owners.setdefault(id(part), player)) != player:
                raise ValueError(
                    f"{owner!r} and {player!r} have the same {type(part).__name__}. Build one for "
                    "each, or use Team to share a policy."
                )
    return members
