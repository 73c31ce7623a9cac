"""The class that Ray runs on each node: the usual worker, on a thread, fed with tasks."""

import collections
import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from asyncrl.experiments.cluster.connection import restore_home
from asyncrl.experiments.cluster.tasks import Report, Task, Weights, unpack, write_weights
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import RUNNING, STOPPING, SharedCounters
from asyncrl.experiments.shared.packing import Packer
from asyncrl.experiments.workers.cpu import use_one_core
from asyncrl.experiments.workers.evaluator import Assignment
from asyncrl.experiments.workers.worker import Worker
from asyncrl.replay_buffers.rollout import Outbox, Rollout

_SECONDS_BETWEEN_REPORTS = 1  # While it is busy, as in an evaluation.


class Actor:
    """Each call returns when the worker has run out of tasks, or else after a second."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Task, Weights | None] | None] = queue.SimpleQueue()
        self._outgoing: collections.deque[Any] = collections.deque()
        self._idle, self._has_ended = threading.Event(), False
        self._worker: _RemoteWorker | None = None

    def start(self, pickled_job: bytes, assignment: Assignment) -> Report:
        restore_home()
        self._thread = threading.Thread(
            target=self._run, args=[pickled_job, assignment], daemon=True
        )
        self._thread.start()
        return self.report()

    def play(self, task: Task, weights: Weights | None) -> Report:
        if not self._has_ended:
            self._idle.clear()
            self._tasks.put((task, weights))
        return self.report()

    def report(self) -> Report:
        is_idle, worker = self._idle.wait(_SECONDS_BETWEEN_REPORTS), self._worker
        # Read first, so that its messages are all here.
        step = worker.finished_step if worker else 0
        outgoing = [self._outgoing.popleft() for _ in range(len(self._outgoing))]
        if worker is None:
            return Report(None, outgoing, step, 0, None, is_idle)
        heartbeat = worker._counters.heartbeats[worker._index]
        return Report(
            worker.take_payload(), outgoing, step, heartbeat, worker.take_changes(), is_idle
        )

    def close(self) -> None:
        """Give the worker a moment to close its envs."""
        if self._worker:
            self._worker._counters.phase[0] = STOPPING
        self._tasks.put(None)
        self._thread.join(_SECONDS_BETWEEN_REPORTS)

    def _run(self, pickled_job: bytes, assignment: Assignment) -> None:
        try:
            torch.set_num_threads(1)
            use_one_core(1)
            torch.distributions.Distribution.set_default_validate_args(False)
            messages.forward_logs(self._outgoing.append)
            job, first_step = unpack(pickled_job)
            counters = SharedCounters(job, first_step)
            counters.phase[0] = RUNNING
            self._worker = _RemoteWorker(
                job, counters, assignment, self._outgoing.append, actor=self
            )
            self._worker.run()
        except BaseException as error:
            self._outgoing.append(messages.Failed.of(error))
        self._has_ended = True
        self._idle.set()

    def next_task(self) -> tuple[Task, Weights | None] | None:
        self._idle.set()
        return self._tasks.get()


class _RemoteWorker(Worker):
    """Its steps and weights come in tasks. It is its agent's outbox too."""

    _agent: Any
    version = finished_step = 0

    def __init__(self, *args: Any, actor: Actor) -> None:
        super().__init__(*args)
        self._actor, self._packer, self._packing = actor, Packer(self._index), threading.Lock()

    def send(self, rollout: Rollout) -> None:
        with self._packing:
            self._packer.add(rollout)

    def take_payload(self) -> bytes | None:
        with self._packing:
            return self._packer.take_payload()

    def take_changes(self) -> Any:
        return self._counters.settings.of_process(self._index)

    def _claim_steps(self) -> Iterator[int]:
        while (received := self._actor.next_task()) is not None:
            task, weights = received
            if weights is not None:
                write_weights(self._agent.model, weights)
                self.version = task.version
            self._counters.settings.merge(-1, *task.settings)
            self._shared_settings.adopt()
            self._play_snapshots(task.evaluations)
            for step in task.steps:
                if self._counters.phase[0] != RUNNING:
                    break
                yield step
                self.finished_step = step
            if task.steps:
                self._share_settings(task.steps[-1])
                if task.evaluate_last:
                    self._begin_evaluation(task.steps[-1])

    def _make_agent(self) -> None:
        super()._make_agent()
        # Numba's cache has no lock, and all of a node's actors start at once.
        with filelock.FileLock(Path(tempfile.gettempdir(), f"asyncrl-{_user()}.lock")):
            self._agent.warm_up(synchronous=False)

    def _make_outbox(self) -> Outbox:
        return self

    def _checks_fit(self) -> bool:
        return True

    def _evaluate_if_time(self, step: int) -> None:
        return  # The gateway keeps that clock.

    def _files_of(self, agent: Any) -> messages.Files:
        """The rest of its state is stale here, so the gateway adds the learner's."""
        return {"model.pt": agent.encode_state()["model.pt"]}


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0
