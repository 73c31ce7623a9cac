"""Adapters for when the envs step one at a time and the agent takes batches, or the reverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl import masks
from asyncrl.agents import Agent
from asyncrl.episodes import Player, Steps
from asyncrl.errors import MisfitError
from asyncrl.experiments.job import Job
from asyncrl.experiments.workers.vector_player import VectorPlayer
from asyncrl.trees import rows_of, stack


def check_vector_env(job: Job, agent: Agent) -> None:
    """Raise MisfitError if this run cannot play one."""
    remedies = {
        "envs_per_worker": (1, "set its num_envs instead"),
        "max_episode_len": (None, "give it a time limit of its own, such as max_episode_steps"),
        "synchronous": (False, "pass single envs, and set envs_per_worker"),
    }
    for name, (usual, remedy) in remedies.items():
        if (value := getattr(job.settings, name)) != usual:
            raise MisfitError(f"{name} is {value}, but the env is a vector env; {remedy}.")
    if (
        job.in_process
        and job.make_env(0, True) is job.make_env(0, False)
        and job.settings.evaluates
    ):
        raise MisfitError("A vector env has no pause between its games; pass an eval_env too.")
    if agent.why_not_batched() and not agent.can_switch_envs(job.has_learner):
        raise MisfitError(
            f"{type(agent).__name__} must finish a step in one env before it acts in the next, so "
            "it cannot play a vector env. Pass single envs, and set envs_per_worker."
        )


class Together:
    """How an agent that takes batches plays several single envs."""

    def __init__(self, agent: Agent, players: Sequence[Player]) -> None:
        self._agent, self._players, self._envs = agent, players, np.arange(len(players))

    def act(self) -> Any:
        """An action for each env."""
        players = self._players
        legal = masks.stacked([x.info.get(masks.KEY) for x in players])
        actions = self._agent.batch_act(stack([x.obs for x in players]), legal)
        return actions.tolist() if actions.ndim == 1 else actions.copy()

    def observe(self, results: Sequence[tuple[Any, float, bool, bool]]) -> None:
        """Each env's observation, reward, `done` and `reset`."""
        observations, *columns = zip(*results, strict=True)
        self._agent.batch_observe(Steps(self._envs, stack(observations), *map(np.array, columns)))


class AllAtOnce:
    """How an agent that takes batches plays a vector env."""

    def __init__(self, agent: Agent, player: VectorPlayer) -> None:
        self._agent, self._player = agent, player

    def act(self, numbers: Sequence[int]) -> NDArray[Any]:
        """`numbers` are the steps that were claimed. At a run's end, some envs get none."""
        self._agent.run_step = numbers[0]
        return self._agent.batch_act(self._player.observations, self._player.legal)

    def observe(self, steps: Steps, numbers: Sequence[int]) -> None:
        if len(numbers) == len(steps.envs):
            self._agent.batch_observe(steps)

    def show(self, env: int) -> None:
        """For a hook."""
        self._agent.env_index = env

    def is_mid_rollout(self) -> bool:
        return self._agent.is_mid_rollout()


class OneByOne(AllAtOnce):
    """For any other agent. Each env then has a rollout of its own under way."""

    def act(self, numbers: Sequence[int]) -> NDArray[Any]:
        agent, player, actions = self._agent, self._player, []
        for row, env in enumerate(player.envs.tolist()):
            agent.switch_env(env)
            agent.run_step = numbers[min(row, len(numbers) - 1)]
            info = player.info(env) | {
                masks.KEY: None if player.legal is None else player.legal[row]
            }
            actions.append(agent.act(rows_of(player.observations, row), info))
        return np.array(actions)

    def observe(self, steps: Steps, numbers: Sequence[int]) -> None:
        agent = self._agent
        for row, agent.run_step in enumerate(numbers):
            agent.switch_env(steps.envs.item(row))
            result = steps.rewards.item(row), steps.done.item(row), steps.reset.item(row)
            info = self._player.info_after(steps, row)
            agent.observe(rows_of(steps.observations, row), *result, info)

    def show(self, env: int) -> None:
        self._agent.switch_env(env)

    def is_mid_rollout(self) -> bool:
        return False  # Some env always is, so waiting would be for ever.
