"""Training in which actors send their rollouts: the learner's loop, and a local actor's outbox."""

import contextlib
from collections.abc import Callable
from typing import Any

from asyncrl.episodes import Player
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import SharedCounters
from asyncrl.experiments.shared.packing import Packer, Unpacker
from asyncrl.experiments.shared.rollout_queue import RolloutQueue
from asyncrl.experiments.store.replay_files import EpisodeJournal, check_room
from asyncrl.experiments.workers.learner import LearnerLoop, announce_pretraining, wait_until
from asyncrl.replay_buffers.rollout import Rollout


class LocalOutbox:
    """An actor waits while its lane is full, which bounds the lag."""

    def __init__(
        self, rollout_queue: RolloutQueue, lane: int, keep_going: Callable[[], bool]
    ) -> None:
        self._rollout_queue, self._lane, self._keep_going = rollout_queue, lane, keep_going
        self._packer = Packer(lane)

    @property
    def version(self) -> int:
        return self._rollout_queue.updates.item()

    def send(self, rollout: Rollout) -> None:
        self._packer.add(rollout)
        has_room = wait_until(lambda: self._rollout_queue.has_room(self._lane), self._keep_going)
        if (payload := self._packer.take_payload()) and has_room:
            self._rollout_queue.put(self._lane, payload)


class RolloutLearner(LearnerLoop):
    """It holds any replay itself. It makes the updates that are due before it takes more."""

    def __init__(
        self, job: Job, counters: SharedCounters, assignment: Any, send: Callable[..., None]
    ) -> None:
        super().__init__(job, counters, assignment, send)
        assert counters.rollout_queue is not None
        self._job, self._rollout_queue, self._unpacker = job, counters.rollout_queue, Unpacker()
        self._files = assignment.replay_files
        self._journal: EpisodeJournal | None = None

    def _get_ready(self) -> None:
        agent, buffer = self._agent, self._agent.own_replay()
        agent.process_idx = 0  # In the place of the first worker, whose checks these are.
        if agent.shared_replay() is not None or buffer is not None:
            with contextlib.closing(self._job.make_env(0, False)) as env:
                (player := Player(env, None, agent)).reset()
                if buffer is None:
                    agent.prepare_replay(env, player.obs, self._job.settings.steps)
                    announce_pretraining(agent)
                else:
                    check_room(buffer, player.obs, self._job.settings)
                    self._journal = EpisodeJournal(buffer, 0, self._files, self._send)

    def _has_work(self) -> bool:
        return super()._has_work() or self._rollout_queue.has_payload()

    def _work(self) -> None:
        agent, updates = self._agent, self._rollout_queue.updates
        if agent.update_if_due():
            updates += 1
            return
        payload, steps = self._rollout_queue.take() or b"", 0
        for rollout in self._unpacker.read(payload):
            agent.sampled_statistics.note("policy_lag", updates.item() - rollout.version)
            updates += agent.absorb_rollout(rollout)
            steps += len(rollout.steps)
            self._keep_going()
        agent.sampled_statistics.note("bytes_per_step", len(payload) / max(steps, 1), weight=steps)
        if self._journal:
            self._journal.save_if_due()

    def _report(self, measured: messages.Measured) -> None:
        statistics = [(k, float(x)) for k, x in self._agent.get_statistics() if k != "epsilon"]
        self._send(measured._replace(statistics=statistics))

    def _finish(self) -> None:
        super()._finish()
        if self._journal:
            self._journal.close()
        self._agent.leave_worker()
