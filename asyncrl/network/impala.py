"""IMPALA's passes: acting, which only notes the policy, and learning from others' rollouts."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.losses.actor_critic import LossWeights
from asyncrl.losses.vtrace import VTraceSettings, vtrace
from asyncrl.masks import Legal, stacked
from asyncrl.network.actor_critic import compile_actor_critic
from asyncrl.network.backend import (
    Backend,
    EagerBackend,
    Parts,
    for_env,
    keep_legal,
    restrict,
    run_sequence,
    sample,
)
from asyncrl.network.compiled import CompiledNetwork
from asyncrl.network.device import DeviceNetwork
from asyncrl.network.eager import EagerNetwork
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.plan import NotCompilableError
from asyncrl.replay_buffers.episode import Episode
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import map_leaves


class ImpalaParts(Parts, Protocol):
    device: torch.device


class Lesson(NamedTuple):
    vtrace: VTraceSettings
    weights: LossWeights
    max_grad_norm: float | None


class Outcome(NamedTuple):
    """Means per step. If `problem` names something that was not finite, the update was dropped."""

    problem: str | None
    loss: float = math.nan
    entropy: float = math.nan
    mean_value: float = math.nan
    gradient_norm: float = math.nan


class ImpalaBackend(Backend):
    @abc.abstractmethod
    def act(self, obs: Any, legal: Legal = None) -> Any:
        """Sample an action."""

    @abc.abstractmethod
    def take_log_probs(self) -> Any:
        """[T], of the actions since `begin`."""

    @abc.abstractmethod
    def learn(self, batch: Sequence[Rollout], lesson: Lesson) -> Outcome:
        """One step, on the mean of the rollouts' losses."""

    def publish(self, everything: bool) -> None:
        """Bring the agent's weights, and perhaps its optimizer, back from a GPU."""
        return


class CompiledImpala(ImpalaBackend):
    """It acts as A3C does, and takes A3C's gradient with other advantages and value errors."""

    name = "compiled"
    network: CompiledNetwork
    _sum: GradientSum | None = None

    def __init__(self, agent: ImpalaParts) -> None:
        super().__init__(agent)
        if agent.device.type != "cpu":
            raise NotCompilableError("the learner is on a GPU")
        self._a3c, self._model = compile_actor_critic(agent), agent.model
        self.network = self._a3c.network

    def begin(self, memory: Any = None) -> None:
        self._a3c.begin(memory)

    def memory(self) -> Any:
        return self._a3c.memory()

    def play(self, obs: Any, deterministic: bool, legal: Legal = None) -> Any:
        return self._a3c.play(obs, deterministic, legal)

    def act(self, obs: Any, legal: Legal = None) -> Any:
        return self._a3c.act(obs, legal)

    def take_log_probs(self) -> Any:
        with np.errstate(all="ignore"):
            return self._a3c.log_probs()

    @np.errstate(all="ignore")  # What is not finite shows in the gradient's norm.
    def learn(self, batch: Sequence[Rollout], lesson: Lesson) -> Outcome:
        network, totals = self.network, np.zeros(3)
        if len(batch) > 1 and self._sum is None:
            self._sum = GradientSum(self._model, torch.zeros(network.plan.size), 1)
        network.gradient_sum = total = self._sum if len(batch) > 1 else None
        weights = LossWeights(*(weight / len(batch) for weight in lesson.weights))
        for rollout in batch:
            totals += self._differentiate(rollout, lesson.vtrace, weights)
            if problem := network.update(len(rollout.steps), lesson.max_grad_norm):
                if total:
                    total.own.zero_()
                return Outcome(problem)
        if total:
            total.hand_in()
            network.apply(total, lesson.max_grad_norm)
            total.total.zero_()
        loss, entropy, value = (totals / sum(len(x.steps) for x in batch)).tolist()
        return Outcome(None, loss * len(batch), entropy, value, network.gradient_norm)

    def _differentiate(
        self, rollout: Rollout, settings: VTraceSettings, weights: LossWeights
    ) -> tuple[float, float, float]:
        """Returns the sums of the loss, the entropies and the values."""
        a3c, steps, count = self._a3c, rollout.steps, len(rollout.steps)
        a3c.begin(rollout.memory)
        for t, action in enumerate(steps.actions):
            a3c.replay(
                steps.observation(t), action, None if steps.legal is None else steps.legal[t]
            )
        values, log_probs = a3c.values(steps.observation(count), steps.terminated), a3c.log_probs()
        ratios, rewards = (log_probs - steps.behaviour).tolist(), steps.rewards.tolist()
        errors, advantages = map(np.array, vtrace(ratios, rewards, values, settings))
        entropy = count * a3c.differentiate(advantages.tolist(), weights)
        self.network.output_grads[1][:count, 0] = -weights.value * errors
        loss = weights.value * (errors @ errors) / 2 - weights.policy * (advantages @ log_probs)
        return loss - weights.entropy * entropy, entropy, sum(values[:-1])


class EagerImpala(EagerBackend, ImpalaBackend):
    _device_network: DeviceNetwork | None = None

    def __init__(self, agent: ImpalaParts) -> None:
        super().__init__(agent)
        self._optimizer, self._device = agent.optimizer, agent.device
        self._log_probs: list[float] = []

    @torch.no_grad()
    def act(self, obs: Any, legal: Legal = None) -> Any:
        with self.network.local_weights():
            (policy, _), self._memory = self._run(self._model, self._batch([obs]), self._memory)
        policy = restrict(policy, legal)
        action = keep_legal(sample(policy), legal)
        self._log_probs.append(policy.log_prob(action).item())
        return for_env(action)

    def take_log_probs(self) -> Any:
        log_probs, self._log_probs = self._log_probs, []
        return log_probs

    @torch.enable_grad()
    def learn(self, batch: Sequence[Rollout], lesson: Lesson) -> Outcome:
        network, model = self._start_learner()
        network.start_rollout()
        groups = [[x] for x in batch] if self._recurrent else [batch]
        with network.local_weights():
            inputs, sums = zip(*(self._sums(model, x, lesson) for x in groups), strict=True)
        total = torch.stack(sums).sum(0)
        problem = network.update(total[0] / len(batch), lesson.max_grad_norm, list(inputs))
        loss, entropy, value = (total / sum(len(x.steps) for x in batch)).tolist()
        return Outcome(problem, loss, entropy, value, network.gradient_norm)

    def publish(self, everything: bool) -> None:
        if self._device_network:
            self._device_network.publish(everything)

    def _sums(
        self, model: nn.Module, group: Sequence[Rollout], lesson: Lesson
    ) -> tuple[Any, Tensor]:
        """The input of one pass over the rollouts, and the sums of loss, entropies and values."""
        rows = [(x.steps, t) for x in group for t in range(len(x.steps) + (not x.steps.terminated))]
        inputs = self._batch_states([x.observation(t) for x, t in rows], self._device, self._phi)
        if self._recurrent:
            memory = map_leaves(lambda x: x if x is None else x.to(self._device), group[0].memory)
            (policy, values), _ = run_sequence(model, inputs, memory, len(rows))
        else:
            policy, values = model(inputs)
        policy = restrict(
            policy, stacked([x.legal if x.legal is None else x.legal[t] for x, t in rows])
        )
        # A bootstrap row repeats the last action, and counts for nothing.
        actions = np.array([x.actions[min(t, len(x) - 1)] for x, t in rows])
        log_probs, values = (
            policy.log_prob(torch.as_tensor(actions, device=self._device)),
            values.reshape(-1),
        )
        known = _corrections(
            [x.steps for x in group], log_probs.tolist(), values.tolist(), lesson.vtrace
        )
        errors, advantages, counts = values.new_tensor(known).T
        entropy, (policy_weight, entropy_weight, value_weight) = (
            counts @ policy.entropy(),
            lesson.weights,
        )
        loss = value_weight * (values.detach() + errors - values).square().sum() / 2
        loss = loss - policy_weight * (advantages @ log_probs) - entropy_weight * entropy
        return inputs, torch.stack([loss, entropy, counts @ values])

    def _start_learner(self) -> tuple[EagerNetwork | DeviceNetwork, nn.Module]:
        """On first use, so that no actor touches the GPU."""
        if self._device.type != "cpu" and self._device_network is None:
            parts = self._model, nn.Identity(), self._optimizer
            self._device_network = DeviceNetwork(*parts, self._device)
        copy = self._device_network
        return (copy, copy.model) if copy else (self.network, self._model)


def _corrections(
    group: list[Episode], log_probs: list[float], values: list[float], settings: VTraceSettings
) -> list[tuple[float, float, float]]:
    """For each row: its value's error, its advantage, and 1; or zeros, for a bootstrap."""
    rows: list[tuple[float, float, float]] = []
    for steps in group:
        start, stop = len(rows), len(rows) + len(steps)
        ratios = (np.array(log_probs[start:stop]) - steps.behaviour).tolist()
        own = [*values[start:stop], 0.0 if steps.terminated else values[stop]]
        pairs = zip(*vtrace(ratios, steps.rewards.tolist(), own, settings), strict=True)
        rows += [(*pair, 1.0) for pair in pairs] + [(0.0, 0.0, 0.0)] * (not steps.terminated)
    return rows
