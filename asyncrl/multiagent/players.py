"""Several agents as one, so that the trainer shares, evaluates and saves them together."""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np

from asyncrl.agents import Agent
from asyncrl.errors import MisfitError
from asyncrl.multiagent.bundle import bundle
from asyncrl.multiagent.joint_env import OUTCOMES, JointActions, JointObservation, Lineup
from asyncrl.multiagent.members import fit, teammate_of
from asyncrl.multiagent.names import labels_of
from asyncrl.multiagent.spaces import PlayerSpaces
from asyncrl.observations import describe_left_out, space_seen_by
from asyncrl.storage import saved_agent
from asyncrl.storage.folders import PathLike
from asyncrl.utils.seeds import derive_seed

FORMAT = 1
_SCALAR = int | float | np.number | None


class Players(Agent):
    """What `Independent`, `Team` and `ZeroSum` share. Hooks get one of these as their agent.

    Attributes:
        members: The agents that learn, by name.
        spaces: Each player's spaces, as its agent sees them.
        optimizer: Its `param_groups` are those of all the members.
    """

    is_zero_sum = False

    def __init__(
        self,
        spaces: dict[Hashable, PlayerSpaces],
        members: dict[Hashable, Agent],
        played_by: dict[Hashable, list[Hashable]],
        see_last_actions: bool,
    ) -> None:
        """`played_by` lists the players of each member."""
        self.spaces, self.members, self.see_last_actions = spaces, members, see_last_actions
        self.played_by = played_by
        self.labels, self.member_labels = labels_of(list(spaces)), labels_of(list(members))
        # The trainer shares and resumes only this object's own settings, so it mirrors theirs.
        self._mirrored = {
            f"{self.member_labels[name]}/{setting}": (name, setting)
            for name, member in members.items()
            for setting in member.hyperparameters
            if isinstance(vars(member).get(setting, ""), _SCALAR)
        }
        self._synced = {key: getattr(members[x], y) for key, (x, y) in self._mirrored.items()}
        self.hyperparameters = tuple(self._mirrored)
        vars(self).update(self._synced)
        self.defaulted = {
            key: members[name].defaulted[setting]
            for key, (name, setting) in self._mirrored.items()
            if setting in members[name].defaulted
        }
        if any(member.act_deterministically is None for member in members.values()):
            self.act_deterministically = None  # Evaluation chooses for all such members at once.
        self._assign_agents()

    def act(
        self, obs: JointObservation, info: Mapping[str, Any] | None = None
    ) -> dict[Hashable, Any]:
        for i, agent in enumerate(self._agents.values() if self.training else ()):
            # Teammates share a replay buffer, which tells episodes apart by this index.
            agent.env_index = self.env_index * len(self._agents) + i
            agent.run_step, agent.worker_count = self.run_step, self.worker_count
            agent.note_run_step()
        self._waiting.update(obs.turns)
        return {player: self._agents[player].act(*turn) for player, turn in obs.turns.items()}

    def observe(
        self,
        obs: JointObservation,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        assert info is not None
        for player, outcome in info[OUTCOMES].items():
            self._waiting.discard(player)
            self._agents[player].observe(*outcome)

    @property
    def found_deterministic(self) -> bool | None:
        open_to_it = (x for x in self.members.values() if x.act_deterministically is None)
        return next((member.found_deterministic for member in open_to_it), None)

    @found_deterministic.setter
    def found_deterministic(self, found: bool | None) -> None:
        for agent in [*self.members.values(), *self._agents.values()]:
            agent.found_deterministic = found

    def get_statistics(self) -> list[tuple[str, float]]:
        return [
            (f"{self.member_labels[name]}/{statistic}", value)
            for name, member in self.members.items()
            for statistic, value in member.get_statistics()
        ]

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        with super().eval_mode(), contextlib.ExitStack() as modes:
            for agent in self._agents.values():
                modes.enter_context(agent.eval_mode())
            yield

    def load(self, dirname: PathLike) -> None:
        """Load all members from one save, or a run's best. On any error they are unchanged."""
        folder = saved_agent.find_saved_agent(dirname)
        section = saved_agent.read_manifest(folder).get("multiagent")
        if not isinstance(section, dict) or type(version := section.get("format")) is not int:
            raise ValueError(
                f"{folder} holds a single agent. Load it with players.members[name].load, or name "
                "the folder of a run of several."
            )
        if version > FORMAT:
            raise saved_agent.NewerFormatError(
                f"{folder} has multiagent format {version}, newer than {FORMAT}; upgrade asyncrl."
            )
        self._assign_agents()
        super().load(folder)

    # For the rest of this package.

    def lineups(self, test: bool) -> Sequence[Lineup]:
        return [Lineup(scored=list(self.spaces))]

    def seen_spaces(self) -> dict[Hashable, PlayerSpaces]:
        """Without the fields that a player's agent leaves out."""
        return {
            player: x._replace(
                observation_space=space_seen_by(self._agents[player], x.observation_space)
            )
            for player, x in self.spaces.items()
        }

    def _assign_agents(self) -> None:
        """Give each player an agent to act through: a member, or for its teammates a copy."""
        self._agents = {
            player: teammate_of(self.members[name]) if i else self.members[name]
            for name, players in self.played_by.items()
            for i, player in enumerate(players)
        }
        self._waiting: set[Hashable] = set()  # For the outcome of an action.
        parts: dict[str, dict[str, Any]] = {"model": {}}  # model.pt is what marks a save.
        for name, member in self.members.items():
            for attribute, part in member.saved_parts().items():
                parts.setdefault(attribute, {})[self.member_labels[name]] = part
        self.saved_attributes = tuple(parts)
        self.optional_parts = tuple(x for m in self.members.values() for x in m.optional_parts)
        vars(self).update({attribute: bundle(x) for attribute, x in parts.items()})

    def sync_settings(self) -> None:
        """Pass on what a hook set on a member, or the trainer on this object."""
        for key, (name, setting) in self._mirrored.items():
            own, synced = getattr(self.members[name], setting), self._synced[key]
            value = own if own != synced else vars(self)[key]
            if value != synced:
                vars(self)[key] = self._synced[key] = value
                for player in self.played_by[name]:
                    setattr(self._agents[player], setting, value)

    def member_manifest(self, name: Hashable) -> dict[str, Any]:
        _, observations, actions = self.spaces[self.played_by[name][0]]
        spaces = {"observation": str(observations), "action": str(actions)}
        return {**self.members[name].make_manifest(), "spaces": spaces}

    @contextlib.contextmanager
    def naming_in_errors(self, name: Hashable) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise type(error)(f"The agent for {name!r}: {error}") from error

    # For the trainer.

    def make_manifest(self) -> dict[str, Any]:
        self.sync_settings()
        section = {
            "format": FORMAT,
            "see_last_actions": self.see_last_actions,
            "files": [f"{name}.pt" for name in self.saved_attributes],
            "members": {x: self.member_manifest(name) for name, x in self.member_labels.items()},
        }
        return {**super().make_manifest(), "multiagent": section}

    def make_snapshot(self) -> Self:
        frozen = copy.copy(self)
        frozen.members = {name: member.make_snapshot() for name, member in self.members.items()}
        frozen._synced = dict(self._synced)
        frozen._assign_agents()
        return frozen

    def prepare_for_workers(self, share: bool = True, synchronous: bool = False) -> str | None:
        self.sync_settings()
        notes = []
        for name, member in self.members.items():
            with self.naming_in_errors(name):
                if note := member.prepare_for_workers(share, synchronous):
                    notes.append(f"{self.member_labels[name]}: {note}")
            whole = self.spaces[self.played_by[name][0]].observation_space
            if note := describe_left_out(whole, space_seen_by(member, whole)):
                notes.append(f"{self.member_labels[name]}: {note}")
        self._assign_agents()
        return "\n".join(notes)

    def enter_worker(self, index: int, lasting_seed: int) -> None:
        super().enter_worker(index, lasting_seed)
        for i, member in enumerate(self.members.values()):
            member.enter_worker(index, derive_seed(lasting_seed, i))
        self._assign_agents()

    def check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        if not isinstance(action_space, JointActions):
            raise MisfitError(f"{type(self).__name__} trains with multiagent.train_async; use it.")
        for name, players in self.played_by.items():
            spaces = self.seen_spaces()[players[0]]
            shown = [obs.shown[player] for player in players if player in obs.shown]
            first = shown[0] if shown else copy.deepcopy(spaces.observation_space).sample()
            with self.naming_in_errors(name):
                fit(self.members[name], spaces, first)

    def forget_rollout(self) -> None:
        for member in self.members.values():
            member.forget_rollout()
        self._assign_agents()

    def is_mid_rollout(self) -> bool:
        return bool(self._waiting) or any(x.is_mid_rollout() for x in self._agents.values())
