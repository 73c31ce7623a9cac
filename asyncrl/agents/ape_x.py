"""Ape-X: actors send their steps with first priorities, and a learner takes them in."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from asyncrl.agents.history import following
from asyncrl.masks import KEY, Legal, best_legal, legal_next
from asyncrl.replay_buffers.episode import EpisodeWriter
from asyncrl.replay_buffers.rollout import Outbox, Rollout
from asyncrl.trees import copied

if TYPE_CHECKING:
    from asyncrl.agents.replay_agent import ReplayAgent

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

    def send(self, env: int, done: bool, reset: bool, gamma: float, last_value: float) -> None:
        trail = self._trails.pop(env)
        actions, rewards, masks, infos = zip(*trail.steps, strict=True)
        errors = td_errors(trail.values, rewards, last_value, gamma, self._num_steps)
        steps = trail.writer.finish_with(actions, rewards, errors, done, [None, *masks])
        kept = list(infos) if self._with_infos else None
        self._outbox.send(Rollout(steps, env, reset, trail.version, infos=kept))


def send_step(
    agent: "ReplayAgent", obs: Any, reward: float, done: bool, reset: bool, info: Any
) -> None:
    assert agent._sender and agent._last
    (state, action), sender, last_value = agent._last, agent._sender, 0.0
    if sender.end_step(agent.env_index, action, reward, obs, info) or done or reset:
        if sender.is_rating and not done:
            after = following(state, obs, agent._window) if agent.recurrent else obs
            value = agent._player_at(after).last_output()
            last_value = taken_and_best(value, action, legal_next(info))[1]
        sender.send(agent.env_index, done, reset, agent.gamma, last_value)
    if done or reset:
        agent.explorer._end_episode()


def absorb(agent: "ReplayAgent", rollout: Rollout) -> None:
    """Take the steps in as if they were played here."""
    steps, buffer, agent.env_index = rollout.steps, agent.replay_buffer, rollout.env
    if not rollout.goes_on:
        agent._histories.end((True, rollout.env))
        agent._experience.abandon(buffer, rollout.env)
    obs, last = steps.observation(0), len(steps) - 1
    for t, (action, reward) in enumerate(zip(steps.actions, steps.rewards.tolist(), strict=True)):
        state = agent._histories.add((True, rollout.env), obs) if agent.recurrent else obs
        agent._last, obs = (state, action), steps.observation(t + 1)
        info = rollout.infos[t] if rollout.infos else {}
        info = info if steps.legal is None else {**info, KEY: steps.legal[t + 1]}
        buffer._next_error = steps.behaviour.item(t) if len(steps.behaviour) else None
        agent.observe(
            obs, reward, steps.terminated and t == last, rollout.reset and t == last, info
        )
    buffer._set_first_priorities()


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
