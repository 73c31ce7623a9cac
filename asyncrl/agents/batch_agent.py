"""An actor-critic that can act for all of a worker's envs in one call."""

import abc
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.actor_critic_agent import ActorCriticAgent
from asyncrl.agents.agent import has_own_steps
from asyncrl.agents.batch_rollout import BatchRollout
from asyncrl.episodes import Steps
from asyncrl.masks import Legal
from asyncrl.network.inputs import features_of, unbatch
from asyncrl.network.network import Setup
from asyncrl.trees import is_finite, rows_of


class BatchAgent(ActorCriticAgent):
    """Such a rollout has `t_max` steps of each env, and goes on past the ends of episodes.

    A subclass writes `_learn_batch` for it, beside `_learn` for the rollout of one env.
    """

    _differentiates_steps = True  # If not, `_learn_batch` runs the model again.
    _seen: list[Any]
    _results: list[Steps]

    @abc.abstractmethod
    def _learn_batch(self, rollout: BatchRollout) -> object:
        """Update from the rollout. The network's record has its rows."""

    def why_not_batched(self) -> str | None:
        if self.recurrent:
            return "the model is recurrent"
        return "act or observe is replaced" if has_own_steps(self) else None

    def batch_act(self, observations: Any, legal: Legal = None) -> NDArray[Any]:
        if not self._seen:
            self._begin_rollout(rows_of(observations, 0))
        network = self._networks.main
        network.step_batch(network.prepare(observations), legal, self._differentiates_steps)
        self._seen.append(observations)
        self._masks.append(legal)
        self._actions.append(network.sample_batch())
        return self._actions[-1]

    def batch_observe(self, steps: Steps) -> None:
        if self._seen:  # Or a hook has loaded other weights since `batch_act`.
            self.t += len(steps.envs)
            self._results.append(steps)
            if len(self._results) >= self._rollout_length:
                self._end_batch()

    def end_rollout(self, last_obs: Any, done: bool = False, reset: bool = False) -> None:
        self._end_batch() if self._seen else super().end_rollout(last_obs, done, reset)

    def _end_batch(self) -> None:
        seen, results, self._seen, self._results = self._seen, self._results, [], []
        if not (length := len(results)):
            return
        rollout = BatchRollout(seen[:length], self._masks[:length], self._actions[:length], results)
        network = self._networks.main
        recorded = sum(map(len, self._actions))
        if rollout.bootstraps:
            network.step_batch(network.prepare(rollout.last_observations), for_update=False)
        values = network.values()
        rollout.set_values(np.append(values[: len(rollout.rewards)], values[recorded:]))
        if self.scale_rewards:
            tables = map(rollout.table, (rollout.rewards, self.gamma * ~rollout.ended))
            sums = self._returns.measure_batch(*tables, steps=len(rollout.rewards))
            rollout.rewards /= self._count_returns(sums)
        self._learn_batch(rollout)
        if (normalization := self._normalization) is not None:
            inputs = features_of(self.phi, rollout.observations)
            if inputs is None:
                inputs = [self.phi(obs) for obs in unbatch(rollout.observations)]
            self._write_shared(lambda: normalization.update(inputs))

    def _blame(self, rollout: Any, otherwise: str) -> str:
        if not isinstance(rollout, BatchRollout):
            return super()._blame(rollout, otherwise)
        seen = rollout.observations, rollout.last_observations
        sources = {"reward": rollout.rewards, "observation": seen}
        return next((name for name, x in sources.items() if not is_finite([x])), otherwise)

    def _setup(self) -> Setup:
        setup = super()._setup()  # At worst, a time limit follows each step.
        return setup._replace(rows=2 * self.t_max * self.env_count) if self.env_count > 1 else setup

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._seen, self._results = [], []

    def leave_worker(self) -> None:
        super().leave_worker()
        self._seen, self._results = [], []

    def is_mid_rollout(self) -> bool:
        return bool(self._seen or self._rewards)
