"""DQN as actors and a learner. Across machines, actors send steps with first priorities (Ape-X)."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch

from asyncrl.agents.actor_learner import LearnerPlan
from asyncrl.agents.dqn_handles import Flag, Handle, Hook, update_hooks
from asyncrl.agents.history import following
from asyncrl.agents.replay_agent import ReplayAgent
from asyncrl.checks import MAX_WORKERS, whole_number
from asyncrl.masks import KEY, Legal, best_legal, legal_next
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer
from asyncrl.replay_buffers.episode import EpisodeWriter
from asyncrl.replay_buffers.rollout import Outbox, Rollout
from asyncrl.trees import copied

_STEPS = 32


@dataclasses.dataclass
class _Trail:
    writer: EpisodeWriter
    version: int
    steps: list[tuple[Any, float, Legal, Any]] = dataclasses.field(default_factory=list)
    values: list[tuple[float, float]] = dataclasses.field(default_factory=list)  # Taken, and best.


class StepSender:
    """`is_rating` says whether the steps need priorities, and `with_infos` whether their infos."""

    def __init__(self, outbox: Outbox, num_steps: int, is_rating: bool, with_infos: bool) -> None:
        self._outbox, self._num_steps, self._with_infos = outbox, num_steps, with_infos
        self.is_rating = is_rating
        self._trails: dict[int, _Trail] = {}

    def begin_step(self, env: int, obs: Any, values: tuple[float, float] | None) -> None:
        if env not in self._trails:
            self._trails[env] = _Trail(EpisodeWriter(obs), self._outbox.version)
        self._trails[env].values += [values] if values else []

    def end_step(
        self, env: int, action: Any, reward: float, obs: Any, info: Mapping[str, Any] | None
    ) -> bool:
        """Returns whether it is time to `send`."""
        trail, kept = self._trails[env], info if info and self._with_infos else {}
        trail.writer.add_observation(obs)
        others = {key: copied(value) for key, value in kept.items() if key != KEY}
        trail.steps.append((np.array(action), reward, legal_next(info), others))
        return len(trail.steps) == _STEPS

    def send(
        self, env: int, done: bool, reset: bool, gamma: float, last_value: float, unit: float
    ) -> None:
        """`unit` is that of the values."""
        trail = self._trails.pop(env)
        actions, rewards, masks, infos = zip(*trail.steps, strict=True)
        errors = td_errors(
            trail.values, np.divide(rewards, unit), last_value, gamma, self._num_steps
        )
        steps = trail.writer.finish_with(actions, rewards, errors, done, [None, *masks])
        kept = list(infos) if self._with_infos else None
        self._outbox.send(Rollout(steps, env, reset, trail.version, infos=kept))


class ApeXAgent(ReplayAgent):
    can_act_remotely = True
    _of_one_process = (*ReplayAgent._of_one_process, "_sender")
    _sender: StepSender | None = None  # Set in an actor on another machine.

    def setup_actor_learner_training(
        self,
        n_actors: int,
        *,
        n_updates: int | None = None,
        actor_update_interval: int = 8,
        step_hooks: Sequence[Hook] = (),
        optimizer_step_hooks: Sequence[Hook] = (),
    ) -> tuple[Callable[[int], Self], Handle, Handle, Flag]:
        """PFRL's way to prepare a run. `train_agent_async(agent=...)` needs none of it.

        Args:
            n_actors: The `processes` of the run. Each explores by its share of the steps.
            n_updates: End the run after this many.
            actor_update_interval: Actors read the weights at least every so many updates.
            step_hooks, optimizer_step_hooks: Called in this process after update i, as
                (None, agent, i * update_interval) and (None, agent, i). The learner waits.

        Returns:
            `make_agent`, the learner, the poller and `exception_event`. Pass the learner's
            `stop_event` too.
        """
        self.learner_plan = LearnerPlan(
            max_updates=None if n_updates is None else whole_number("n_updates", n_updates),
            actor_update_interval=whole_number("actor_update_interval", actor_update_interval),
            n_actors=whole_number("n_actors", n_actors, 1, MAX_WORKERS),
            hooks=update_hooks(step_hooks, optimizer_step_hooks),
        )
        return lambda index: self, Handle(), Handle(), Flag()

    def make_remote_actor(self) -> Self:
        twin, buffer = super().make_remote_actor(), self.replay_buffer
        kind = (
            PrioritizedReplayBuffer if isinstance(buffer, PrioritizedReplayBuffer) else ReplayBuffer
        )
        twin.replay_buffer = kind(1, num_steps=buffer.num_steps)
        twin.demonstrations = twin.imitation = None
        return twin

    def send_rollouts(self, outbox: Outbox, action_space: gym.Space[Any]) -> None:
        self.keep_actions_within(action_space)
        buffer = self.replay_buffer
        is_rating = isinstance(buffer, PrioritizedReplayBuffer)
        self._sender = StepSender(outbox, buffer.num_steps, is_rating, self.hindsight is not None)

    def _send_step(self, obs: Any, reward: float, done: bool, reset: bool, info: Any) -> None:
        assert self._sender and self._last
        (state, action), sender, last_value = self._last, self._sender, 0.0
        if sender.end_step(self.env_index, action, reward, obs, info) or done or reset:
            if sender.is_rating and not done:
                after = following(state, obs, self._window) if self.recurrent else obs
                value = self._player_at(after).last_output()
                last_value = taken_and_best(value, action, legal_next(info))[1]
            sender.send(self.env_index, done, reset, self.gamma, last_value, self.reward_unit)
        if done or reset:
            self.explorer.end_episode()

    def absorb_rollout(self, rollout: Rollout) -> int:
        """Take the steps in as if they were played here."""
        steps, buffer, self.env_index = rollout.steps, self.replay_buffer, rollout.env
        if not rollout.goes_on:
            self._histories.end((True, rollout.env))
            self._experience.abandon(buffer, rollout.env)
        obs, last = steps.observation(0), len(steps) - 1
        for t, (action, reward) in enumerate(
            zip(steps.actions, steps.rewards.tolist(), strict=True)
        ):
            state = self._histories.add((True, rollout.env), obs) if self.recurrent else obs
            self._last, obs = (state, action), steps.observation(t + 1)
            info = rollout.infos[t] if rollout.infos else {}
            info = info if steps.legal is None else {**info, KEY: steps.legal[t + 1]}
            buffer.next_error = steps.behaviour.item(t) if len(steps.behaviour) else None
            self.observe(
                obs, reward, steps.terminated and t == last, rollout.reset and t == last, info
            )
        buffer.set_first_priorities()
        return 0  # The updates that the steps call for follow.


def taken_and_best(action_value: Any, action: Any, legal: Legal) -> tuple[float, float]:
    """Of a batch of one: Q of the action, and of the best legal one."""
    if not hasattr(action_value, "q_values"):
        return action_value.evaluate_actions(torch.tensor(action)).item(), action_value.max.item()
    q = action_value.q_values[0].numpy()
    return q.item(action), q.item(best_legal(q, legal))


def td_errors(
    values: list[tuple[float, float]], rewards: Any, last_value: float, gamma: float, n: int
) -> list[float]:
    """Of n steps or up to the rollout's end, by the actor's own Q (Horgan et al. 2018)."""
    best, errors = [*(best for _, best in values), last_value], []
    for t, (taken, _) in enumerate(values):
        stop = min(t + n, len(values))
        paid = sum(gamma ** (k - t) * float(rewards[k]) for k in range(t, stop))
        errors.append(paid + gamma ** (stop - t) * best[stop] - taken)
    return errors
