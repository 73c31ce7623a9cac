"""Proximal policy optimization (Schulman et al. 2017, Algorithm 1)."""

import functools
import itertools
import logging
import math
import pickle
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from asyncrl.agents.batch_agent import BatchAgent
from asyncrl.agents.batch_rollout import BatchRollout
from asyncrl.checks import nearest_count, real_number, whole_number
from asyncrl.kernels.jit import Floats
from asyncrl.losses.actor_critic import generalized_advantages
from asyncrl.losses.loss import LossStatistics
from asyncrl.losses.ppo import ADVANTAGE, RETURN, STATISTICS, PpoLoss, PpoSettings
from asyncrl.masks import Legal, joined
from asyncrl.memory.board import Board
from asyncrl.network.inputs import takes_batches
from asyncrl.network.network import Setup
from asyncrl.replay_buffers.episode import Window
from asyncrl.trees import concatenated, rows_of, stack
from asyncrl.typed import typed
from asyncrl.utils.batch import batch_states, identity

__all__ = ["PPO"]

_logger = logging.getLogger(__name__)
_MOST_BORROWED_BYTES = 1 << 27


class _Steps(NamedTuple):
    """Some of a batch's. A sequence has them as a `Window`, and the memory that it began with."""

    observations: Any  # A batch, or a list.
    actions: NDArray[Any]
    legal: Legal
    targets: Floats  # [T, 4], as in `ppo_losses`.
    window: Window | None = None
    memory: Any = None


@typed
class PPO(BatchAgent):
    """Collect a batch of steps, and then descend on a clipped loss for some epochs over it.

    Each worker collects a share of the batch. Then it makes its part of the updates, on the
    shared weights and without a lock, with minibatches from every worker's latest share.

    Args:
        model, optimizer, gamma, phi, max_grad_norm, recurrent, act_deterministically,
            batch_states, scale_rewards, backend: As for `A3C`.
        lambd: That of GAE. 1 gives n-step returns; less trades variance for bias.
        value_func_coef, entropy_coef: The weights of the squared error and of the entropy bonus.
        update_interval: The steps in a batch, over all workers and envs.
        minibatch_size: The steps in an update. Its loss is their mean.
        epochs: The passes over a batch.
        clip_eps: How far from 1 a ratio of probabilities may move, and still be pushed on.
        clip_eps_vf: The same, for a value's distance from what it was. None: no limit.
        standardize_advantages: Give those of a batch the mean 0 and the deviation 1.
        target_kl: End the epochs once a minibatch finds the policy further than this from the one
            that acted. None: never.
        t_max: The most steps of one env in a rollout. An advantage looks no further ahead.
        max_recurrent_sequence_len: The most steps that a recurrent model's gradient flows back.
    """

    hyperparameters = (
        *("gamma", "lambd", "value_func_coef", "entropy_coef", "update_interval", "minibatch_size"),
        *("epochs", "clip_eps", "clip_eps_vf", "standardize_advantages", "target_kl", "t_max"),
        *("max_recurrent_sequence_len", "max_grad_norm", "act_deterministically"),
        "scale_rewards",
    )
    progress_columns = (*STATISTICS, "gradient_norm", "explained_variance")
    batch_envs = _keeps_observations = True
    _differentiates_steps = False
    _loss_class = PpoLoss
    _of_one_env = (*BatchAgent._of_one_env, "_starts", "_minibatch_size")
    _starts: dict[int, Any]  # Each sequence's first step in the rollout, with the memory there.
    _share: list[_Steps]
    _collected: int  # The steps in it.
    _owed: float  # A fraction of an update, which waits for the next share.
    _board: Board | None = None  # Has each worker's latest share.
    _first_step, _has_learned = 0, False  # In this run.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        gamma: float = 0.99,
        lambd: float = 0.95,
        phi: Callable[[Any], Any] = identity,
        value_func_coef: float = 1.0,
        entropy_coef: float = 0.01,
        update_interval: int = 2048,
        minibatch_size: int = 64,
        epochs: int = 10,
        clip_eps: float = 0.2,
        clip_eps_vf: float | None = None,
        standardize_advantages: bool = True,
        target_kl: float | None = None,
        t_max: int = 128,
        batch_states: Callable[..., Any] = batch_states,
        recurrent: bool = False,
        max_recurrent_sequence_len: int = 16,
        act_deterministically: bool | None = False,
        max_grad_norm: float | None = None,
        scale_rewards: bool = False,
        backend: Literal["auto", "torch", "compiled"] = "auto",
    ) -> None:
        self.lambd = real_number("lambd", lambd, 0, 1)
        self.value_func_coef = real_number("value_func_coef", value_func_coef)
        self.entropy_coef = real_number("entropy_coef", entropy_coef, -math.inf)
        self.update_interval = whole_number("update_interval", update_interval)
        self.minibatch_size = whole_number("minibatch_size", minibatch_size)
        self.epochs, self.clip_eps = (
            whole_number("epochs", epochs),
            real_number("clip_eps", clip_eps),
        )
        self.clip_eps_vf = None if clip_eps_vf is None else real_number("clip_eps_vf", clip_eps_vf)
        self.target_kl = None if target_kl is None else real_number("target_kl", target_kl)
        self.max_recurrent_sequence_len = whole_number(
            "max_recurrent_sequence_len", max_recurrent_sequence_len
        )
        self.standardize_advantages = standardize_advantages
        self.act_deterministically = act_deterministically
        self.scale_rewards = scale_rewards
        super().__init__(
            model, optimizer, t_max, gamma, phi, max_grad_norm, recurrent, batch_states, backend
        )

    # Collecting.

    def _act(self, obs: Any, legal: Legal) -> Any:
        network, t = self._networks.main, len(self._rewards)
        if self._by_sequence and t % nearest_count(self.max_recurrent_sequence_len) == 0:
            self._starts[t] = network.memory()
        network.step(obs, legal, for_update=False)
        return network.sample()

    def _learn(self, rollout: Window, reset: bool) -> bool:
        network, steps = self._networks.main, len(rollout.rewards)
        if not rollout.terminated:
            network.step(rollout.observations[-1], for_update=False)
        values = [*network.values().tolist(), 0.0][: steps + 1]
        advantages = generalized_advantages(rollout.rewards, values, self.gamma, self.lambd)
        if (targets := self._targets(rollout, np.array(advantages), values[:steps])) is None:
            return False
        if self._by_sequence:
            self._share += self._sequences(rollout, targets)
        else:
            seen, legal = rollout.observations[:-1], rollout.legal
            inputs = stack(seen) if takes_batches(self) else seen
            own = _Steps(inputs, rollout.actions, None if legal is None else legal[:-1], targets)
            self._share.append(own)
        self._count(steps)
        return True

    def _sequences(self, rollout: Window, targets: Floats) -> Iterator[_Steps]:
        for start, stop in itertools.pairwise([*self._starts, len(targets)]):
            seen, rows = rollout.observations[start : stop + 1], slice(start, stop)
            window = Window(seen, rollout.actions[rows], rollout.rewards[rows], None, False)
            legal = None if rollout.legal is None else rollout.legal[rows]
            memory = self._starts[start]
            yield _Steps(seen[:-1], window.actions, legal, targets[rows], window, memory)

    def _learn_batch(self, rollout: BatchRollout) -> None:
        advantages = rollout.advantages(self.gamma, self.lambd)
        if (targets := self._targets(rollout, advantages, rollout.values)) is not None:
            own = _Steps(rollout.observations, rollout.actions, rollout.legal, targets)
            self._share.append(own)
            self._count(rollout.length * self.env_count)

    @np.errstate(all="ignore")
    def _targets(self, rollout: Any, advantages: NDArray[Any], values: Any) -> Floats | None:
        """None drops a rollout that is not finite, and would spoil the whole share."""
        log_probs = self._networks.main.log_probs(rollout.actions)
        targets = np.column_stack([log_probs, advantages, values, advantages + values])
        if np.isfinite(targets := targets.astype(np.float32)).all():
            return targets
        self._note_update(self._blame(rollout, "model output"))
        return None

    def _count(self, steps: int) -> None:
        self._collected += steps
        if self._collected >= self._share_size:
            share, self._share, self._collected = self._share, [], 0
            if self._board and self.worker_count > 1:
                self._board.post(self.process_idx, pickle.dumps((self.run_step, share), -1))
            self._write_shared(functools.partial(self._optimize, share))

    def _shares_of_others(self, own_steps: int) -> Iterator[_Steps]:
        """One share alone may be a single episode, which would skew the policy and the values."""
        if self._board is None or self.worker_count == 1:
            return
        room, oldest = _MOST_BORROWED_BYTES, self.run_step - 2 * own_steps * self.worker_count
        for worker in random.sample(range(self.worker_count), self.worker_count):
            if room > 0 and worker != self.process_idx and (payload := self._board.read(worker)):
                (step, share), room = pickle.loads(payload), room - len(payload)
                yield from share if step >= oldest else ()

    # Learning.

    def _optimize(self, share: list[_Steps]) -> None:
        if "_networks" not in vars(self):  # A hook has loaded other weights since.
            return
        self._has_learned = True
        self._networks.main.gradient_sum = None  # Synchronous workers step too, each in its turn.
        batch = [*share, *self._shares_of_others(_length(share))]
        self._prepare_targets(batch)
        epochs = nearest_count(self.epochs) * _length(share) / _length(batch)
        limit = math.inf if self.clip_eps_vf is None else self.clip_eps_vf
        numbers = self.clip_eps, limit, self.value_func_coef, self.entropy_coef
        settings, self._kl = PpoSettings(*map(float, numbers)), 0.0
        descend = self._on_sequences if share[0].window else self._on_steps
        for _ in descend(batch, epochs, settings):
            if self.target_kl is not None and self._kl > self.target_kl:
                break

    def _prepare_targets(self, batch: list[_Steps]) -> None:
        targets = np.concatenate([x.targets for x in batch], dtype=float)
        advantages, returns = targets[:, ADVANTAGE], targets[:, RETURN]
        if spread := returns.var():
            self.sampled_statistics.note("explained_variance", 1 - advantages.var() / spread)
        if self.standardize_advantages and len(advantages) > 1:
            mean, deviation = advantages.mean(), advantages.std(ddof=1) + 1e-8
            for x in batch:
                x.targets[:, ADVANTAGE] = (x.targets[:, ADVANTAGE] - mean) / deviation

    def _on_steps(
        self, batch: list[_Steps], epochs: float, settings: PpoSettings
    ) -> Iterator[None]:
        """Make the epochs, and pause after each minibatch."""
        network, seen = self._networks.main, [x.observations for x in batch]
        is_listed = isinstance(seen[0], list)
        observations: Any = [*itertools.chain(*seen)] if is_listed else concatenated(seen)
        actions, targets = concatenated([(x.actions, x.targets) for x in batch])
        legal = joined([x.legal for x in batch], [len(x.actions) for x in batch])
        count = math.ceil(len(actions) / self._minibatch_size)
        for rows in self._minibatches(len(actions), count, epochs):
            mask = None if legal is None else legal[rows]
            if is_listed:
                network.begin()
                network.unroll([observations[row] for row in rows], mask)
            else:
                network.forward(network.prepare(rows_of(observations, rows)), mask)
            taken = actions.take(rows, 0), targets.take(rows, 0)
            self._update(PpoLoss(*taken, settings, 1 / len(rows)))
            yield

    def _on_sequences(
        self, batch: list[_Steps], epochs: float, settings: PpoSettings
    ) -> Iterator[None]:
        """The same, where a minibatch is made of whole sequences."""
        network = self._networks.main
        count = min(nearest_count(_length(batch) / self._minibatch_size), len(batch))
        for chosen in self._minibatches(len(batch), count, epochs):
            sequences = [batch[i] for i in chosen]
            weight = 1 / _length(sequences)
            for x in sequences:
                assert x.window
                network.begin(x.memory)
                network.unroll(x.observations, x.legal)
                usual = PpoLoss(x.actions, x.targets, settings, weight)
                loss = self._with_extra_loss(usual, weight, [(0, x.window)])
                if not self._update(loss, accumulate=x is not sequences[-1]):
                    break
            yield

    def _minibatches(self, items: int, count: int, epochs: float) -> Iterator[NDArray[np.int64]]:
        """The indices of each. An epoch has `count` of them, and the last may end early."""
        due = epochs * count + self._owed
        self._owed = due - round(due)
        shuffles = (np.array_split(np.random.permutation(items), count) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(shuffles), round(due))

    def _record(self, statistics: LossStatistics, steps: int, averages: Collection[str]) -> None:
        """All minibatches count. A sample would be the first, where nothing has moved yet."""
        self._kl, self.sampled_statistics.is_wanted = statistics["kl"], False
        statistics["loss"] *= steps  # Its weight holds the mean over the minibatch.
        for name, value in statistics.items():
            self.sampled_statistics.note(name, value)
        super()._record(statistics, steps, averages)

    # Cutting rollouts.

    @property
    def _by_sequence(self) -> bool:
        """A memory needs its steps in order, and so does `extra_loss`."""
        return self.recurrent or self._has_extra_loss

    @property
    def _share_size(self) -> int:
        return math.ceil(nearest_count(self.update_interval) / self.worker_count)

    def _begin_rollout(self, obs: Any) -> None:
        before = vars(self).get("_networks")
        super()._begin_rollout(obs)
        if self.recurrent and before and before.main.name != self._networks.main.name:
            self._share, self._collected = [], 0  # Its memories are the other backend's.
        self._first_step = self._first_step or self.run_step
        waiting = len(vars(self).get("_set_aside", ()))  # Other envs, each within a rollout.
        room = self._share_size / (waiting + 1) if waiting else self._share_size - self._collected
        self._rollout_length = min(self.t_max, math.ceil(room / self.env_count))
        self._minibatch_size = nearest_count(self.minibatch_size)  # The record has room for this.
        self._starts = {}

    def why_not_batched(self) -> str | None:
        return "extra_loss is replaced" if self._has_extra_loss else super().why_not_batched()

    def round_length(self) -> int:
        return min(self.t_max, math.ceil(self._share_size / self.env_count))

    def apply_gradient_sum(self) -> None:
        """There is none, since each worker has made its epochs in its turn."""

    def _setup(self) -> Setup:
        acting = 2 * self.round_length() * self.env_count  # At worst, each step bootstraps.
        learning = min(
            nearest_count(self.minibatch_size), (self._share_size + acting) * self.worker_count
        )
        return super()._setup()._replace(rows=max(acting, learning))

    def forget_rollout(self) -> None:
        super().forget_rollout()
        self._share, self._collected, self._owed = [], 0, 0.0

    def prepare_for_workers(self, share: bool = True, synchronous: bool = False) -> str | None:
        self._board = Board() if share else None
        return super().prepare_for_workers(share, synchronous)

    def join_run(self, shared: Any) -> None:
        super().join_run(shared)
        self._board = shared._board

    def enter_worker(self, index: int, lasting_seed: int) -> None:
        super().enter_worker(index, lasting_seed)
        self._first_step, self._has_learned = 0, False

    def leave_worker(self) -> None:
        is_short = self._first_step and self.run_step - self._first_step < self.update_interval
        if self.process_idx == 0 and is_short and not self._has_learned:
            _logger.warning(
                "PPO made no update, since the run ended within its first batch of %d steps. "
                "Train for longer, or lower update_interval.",
                self.update_interval,
            )
        super().leave_worker()


def _length(steps: list[_Steps]) -> int:
    return sum(len(x.actions) for x in steps)
