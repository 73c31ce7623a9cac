"""What the asynchronous agents have in common: they act for a rollout, and then learn from it."""

import abc
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from asyncrl.agents.fit import batch_norms_of, check_actor_critic, refusing_lone_values, run_once
from asyncrl.agents.network_agent import NetworkAgent, find_normalization
from asyncrl.agents.reward_scale import Sums
from asyncrl.checks import real_number, whole_number
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.masks import Legal, legal_next, legal_now, stacked
from asyncrl.network.choice import Networks
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.inputs import CPU, run_sequence
from asyncrl.network.network import Setup
from asyncrl.nn import Recurrent
from asyncrl.replay_buffers.episode import EpisodeWriter, Window
from asyncrl.replay_buffers.rollout import Rollout
from asyncrl.trees import copied, is_finite
from asyncrl.utils.batch import batch_states, identity

_DECAY = 0.999  # Per step, of an average that has no `<name>_decay` setting.


class RolloutAgent(NetworkAgent):
    """A rollout ends after `t_max` steps, or with its episode.

    A subclass writes `_learn`: it builds a `Loss` from the rollout, and passes it to `_update`.
    Unless it also overrides `_act`, `_play` and `_check_output`, its model is an actor-critic's.
    """

    progress_columns: tuple[str, ...] = ("loss", "entropy", "gradient_norm", "mean_value")
    # The columns of scores.txt, each a running mean of one of the loss's statistics.
    _averages: ClassVar[dict[str, str]] = {
        "average_value": "mean_value",
        "average_entropy": "entropy",
    }
    _keeps_observations = False  # If not, a rollout has only its last one.
    _stores_rollouts = False  # If so, it gets raw rewards, and scales them when it learns.
    _of_one_process = ("_outbox", "_gradient_sum")
    _of_one_env: tuple[str, ...] = (
        *("_choice", "_networks", "_memories", "_first_memory", "_version", "_rollout_length"),
        *("_observations", "_actions", "_masks", "_rewards", "_inputs"),
    )
    _gradient_sum: GradientSum | None = None  # Set in synchronous training.
    _networks: Networks  # Those of the rollout that is under way.
    _memories: dict[int, Any]  # Each env's recurrent state between rollouts.
    _observations: list[Any]
    _actions: list[Any]
    _masks: list[Legal]
    _rewards: list[float]
    _inputs: list[Any]  # For a running normalisation.
    _last_legal: Legal = None  # At the observation that the rollout has reached.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        t_max: int,
        gamma: float,
        phi: Callable[[Any], Any] = identity,
        max_grad_norm: float | None = None,
        recurrent: bool = False,
        batch_states: Callable[..., Any] = batch_states,
        backend: str = "auto",
    ) -> None:
        if isinstance(model, Recurrent) and not recurrent:
            raise ValueError(
                "The model is recurrent; give it to A3C, PPO, ACER or IMPALA with recurrent=True."
            )
        self.t_max = whole_number("t_max", t_max)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.t = 0
        vars(self).update(dict.fromkeys(self._averages, 0.0))
        super().__init__(model, optimizer, phi, batch_states, recurrent, max_grad_norm, backend)

    # The algorithm.

    def _act(self, obs: Any, legal: Legal) -> Any:
        """Choose a training action, and record the step in the network."""
        network = self._networks.main
        network.step(obs, legal)
        return network.sample()

    @abc.abstractmethod
    def _learn(self, rollout: Window, reset: bool) -> bool:
        """Update from the rollout. Returns False if it was dropped for a non-finite value."""

    def _play(self, obs: Any, legal: Legal) -> Any:
        """Choose an action in evaluation."""
        networks = self._current_networks(obs)
        (player := networks.player()).play(obs, legal, networks.main.version)
        return player.sample(self.deterministic)

    def _check_output(self, output: Any, action_space: gym.Space[Any]) -> None:
        """Raise MisfitError unless this output, for a batch of one, can play these actions."""
        check_actor_critic(output, action_space)

    # For the user.

    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Any:
        legal = legal_now(info) if info else None
        if not self.training:
            return self._play(obs, legal)
        if not self._rewards:
            self._begin_rollout(obs)
        if self._normalization is not None and self._outbox is None:
            is_read = len(self._inputs) % self._normalization.stride == 0  # Else spare the copy.
            self._inputs.append(np.array(self.phi(obs)) if is_read else None)
        if self._keeps_observations:
            self._observations.append(obs.copy() if type(obs) is np.ndarray else copied(obs))
        action = self._act(obs, legal)
        self._actions.append(action if type(action) is int else np.array(action))
        self._masks.append(legal)
        return action

    def observe(
        self,
        obs: Any,
        reward: float,
        done: bool,
        reset: bool,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        if not self.training:
            if self.recurrent and (done or reset):
                self._current_networks().player().begin()
            return
        self.t += 1
        self._rewards.append(float(reward))
        self._last_legal = legal_next(info) if info else None
        if done or reset or len(self._rewards) >= self._rollout_length:
            self.end_rollout(obs, done, reset)

    def get_statistics(self) -> list[tuple[str, float]]:
        return [(name, getattr(self, name)) for name in self._averages]

    @property
    def shared_model(self) -> nn.Module:
        """PFRL's name for `model`, which here always holds the shared weights."""
        return self.model

    # For the algorithm.

    def _update(
        self,
        loss: Loss,
        rollout: Any = None,
        accumulate: bool = False,
        averages: Collection[str] | None = None,
    ) -> bool:
        """Descend on a loss of the learner's record. Returns False if the update was dropped.

        Args:
            rollout: Is searched for the cause of a drop.
            accumulate: Keep the gradient, and add it to that of the next call.
            averages: Those that this update counts toward. None: all.
        """
        loss.is_measured = self.sampled_statistics.is_wanted
        problem, statistics, steps = self._networks.learner.update(
            loss, self.max_grad_norm, accumulate=accumulate
        )
        if problem:
            self._note_update(self._blame(rollout, problem) if rollout else problem)
        elif not accumulate:
            self._note_update(None)
            if self.scale_rewards and "mean_value" in statistics:
                statistics["mean_value"] *= self.reward_unit
            self._record(statistics, steps, self._averages if averages is None else averages)
        return not problem

    def _record(self, statistics: LossStatistics, steps: int, averages: Collection[str]) -> None:
        fields = vars(self)
        for name in averages:
            rate = 1 - fields.get(f"{name}_decay", _DECAY) ** steps
            fields[name] += rate * (statistics[self._averages[name]] - fields[name])
        if self.sampled_statistics.is_wanted:
            self.sampled_statistics.add(
                **{name: statistics[name] for name in self.progress_columns}
            )

    def _blame(self, rollout: Window, otherwise: str) -> str:
        """The first source of a non-finite update."""
        if not is_finite(rollout.rewards):
            return "reward"
        is_sound = not self._keeps_observations or is_finite(rollout.valued_observations)
        return otherwise if is_sound else "observation"

    def _write_shared(self, write: Callable[[], object]) -> None:
        """Change shared state now or, in synchronous training, in this worker's turn."""
        if self._gradient_sum:
            self._gradient_sum.deferred.append(write)
        else:
            write()

    def _count_returns(self, sums: Sums) -> float:
        """Returns the rewards' unit, with these sums in it."""
        unit = self.reward_scale.unit(sums)
        self._write_shared(lambda: self.reward_scale.add(sums))
        return unit

    def _packed(self, rollout: Window, behaviour: Any, reset: bool) -> Rollout:
        """For a learner. `behaviour` is what that needs of the policy that acted."""
        writer = EpisodeWriter(rollout.observations[0])
        for obs in rollout.observations[1:]:
            writer.add_observation(obs)
        steps = writer.finish_with(
            rollout.actions, rollout.rewards, behaviour, rollout.terminated, []
        )
        steps.legal = rollout.legal
        return Rollout(steps, self.env_index, reset, self._version, self._first_memory)

    def _admit(self, rollout: Rollout) -> bool:
        """Whether an actor's rollout is finite. If so, it counts toward any normalisation."""
        steps = rollout.steps
        seen = [x.frames[: -1 if steps.terminated else None] for x in steps.tracks]
        if not is_finite([steps.rewards, steps.behaviour, *seen]):
            self._note_update(self._blame(steps.window(0, len(steps)), "model output"))
            return False
        self._take_networks(steps.observation(0))
        if self.scale_rewards:
            paid = rollout.env, steps.rewards.tolist(), self.gamma
            self._count_returns(self._returns.measure(*paid, steps.terminated or rollout.reset))
        if self._normalization is not None and not self._inputs:  # Or this process has acted.
            self._normalization.update([self.phi(steps.observation(t)) for t in range(len(steps))])
        return True

    # Cutting rollouts.

    def _begin_rollout(self, obs: Any) -> None:
        if not self.t and (norms := batch_norms_of(self.model)):  # For a loop without the trainer.
            with refusing_lone_values(norms), self.eval_mode(), torch.no_grad():
                self._run_model(obs)
        self._take_networks(obs)
        if not self.t and self._normalization is not None:
            self._normalization.hide_until_measured()
        self._first_memory = self._memories.pop(self.env_index, None)
        self._version = self._outbox.version if self._outbox else 0
        self._observations, self._actions, self._masks = [], [], []
        self._networks.begin(self._first_memory)

    def end_rollout(self, last_obs: Any, done: bool = False, reset: bool = False) -> None:
        rewards, self._rewards = self._rewards, []
        if self.scale_rewards and self._outbox is None and not self.needs_learner:  # See `_admit`.
            sums = self._returns.measure(self.env_index, rewards, self.gamma, done or reset)
            unit = self._count_returns(sums)
            rewards = rewards if self._stores_rollouts else [x / unit for x in rewards]
        actions, legal = np.array(self._actions), stacked([*self._masks, self._last_legal])
        rollout = Window([*self._observations, last_obs], actions, rewards, None, done, legal)
        memory = self._networks.memory() if self.recurrent and not (done or reset) else None
        if self._learn(rollout, reset) and memory is not None:
            self._memories[self.env_index] = memory
        if (normalization := self._normalization) is not None and self._inputs:
            inputs, self._inputs = self._inputs, []
            self._write_shared(lambda: normalization.update(inputs))

    def _take_networks(self, obs: Any = None) -> None:
        if (networks := self._current_networks(obs)) is not vars(self).get("_networks"):
            self._networks, self._normalization = networks, find_normalization(self.model)
            self._rollout_length, self._memories = self.t_max, {}
        networks.main.gradient_sum = self._gradient_sum

    def _setup(self) -> Setup:
        reader = self.phi, self.batch_states, self.recurrent
        return Setup(self.model, self.optimizer, *reader, self.t_max + 1, self.device)

    def _run_model(self, obs: Any) -> Any:
        batch = self.batch_states([obs], CPU, self.phi)
        return run_sequence(self.model, batch, None, 1)[0] if self.recurrent else self.model(batch)

    # For the trainer.

    def can_switch_envs(self, has_learner: bool) -> bool:
        """Each env has networks of its own, and a learner on a GPU must be the only one."""
        return super().can_switch_envs(has_learner) and (has_learner or self.device == CPU)

    def round_length(self) -> int:
        return 0 if self.needs_learner else self.t_max

    def make_gradient_total(self) -> torch.Tensor:
        return GradientSum.make_total(self.model)

    def collect_gradients(self, total: torch.Tensor, workers: int) -> GradientSum:
        self._gradient_sum = GradientSum(self.model, total, workers)
        return self._gradient_sum

    def apply_gradient_sum(self) -> None:
        assert self._gradient_sum
        self._current_networks().main.apply(self._gradient_sum, self.max_grad_norm)
        self._gradient_sum.total.zero_()

    def check_fit(self, obs: Any, action_space: gym.Space[Any]) -> None:
        with refusing_lone_values(batch_norms_of(self.model)), self.eval_mode(), torch.no_grad():
            self._check_output(run_once(lambda: self._run_model(obs)), action_space)
        self._current_networks(obs)

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._observations, self._actions, self._masks = [], [], []
        self._rewards, self._inputs = [], []
        self._memories, self._first_memory = {}, None
        vars(self).pop("_networks", None)

    def is_mid_rollout(self) -> bool:
        return bool(self._rewards)
