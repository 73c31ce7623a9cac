"""A run whose one worker is the caller's own process."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from asyncrl.episodes import Player, game_goes_on
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.counters import STOPPING
from asyncrl.experiments.shared.signals import Interrupted
from asyncrl.experiments.supervisor.run import Context, Run
from asyncrl.experiments.supervisor.watchdog import watching
from asyncrl.experiments.workers.worker import Worker
from asyncrl.utils.seeds import separate_stream

_SECONDS_BETWEEN_TICKS = 0.05
_SET_BY_WORKER = ("training", "process_idx", "sampled_statistics", "last_step")


class InProcess(Run):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._next_tick = 0.0
        self._recording = threading.Lock()  # The watchdog's thread may save too.

    def _train(self) -> None:
        agent, distribution = self._job.agent, torch.distributions.Distribution
        before = {name: getattr(agent, name) for name in _SET_BY_WORKER}
        worker = _OwnWorker(
            self._job, self._counters, self._assign(0), self._receive, poll=self._poll
        )
        with contextlib.ExitStack() as restore, separate_stream(0):
            restore.callback(vars(agent).update, before, run_step=0)
            restore.callback(agent.leave_worker)
            restore.callback(distribution.set_default_validate_args, distribution._validate_args)
            restore.callback(torch.set_flush_denormal, torch.tensor(1e-30).mul(1e-10).item() == 0)
            distribution.set_default_validate_args(False)
            torch.set_flush_denormal(True)
            with (
                contextlib.suppress(Interrupted),
                watching(self._signals, lambda: self._counters.heartbeats[0], self._save_and_exit),
            ):
                self._signals.may_interrupt = True
                worker.run()

    def _receive(self, message: Any) -> None:
        with self._recording:
            self._signals.may_interrupt = False
            if isinstance(message, messages.Ready):
                self._begin(message)
            else:
                self._handle(0, message)
        self._poll()

    def _poll(self) -> None:
        with self._recording:
            self._signals.may_interrupt = False
            if self._has_begun and time.monotonic() >= self._next_tick:
                self._tick()
                self._next_tick = time.monotonic() + _SECONDS_BETWEEN_TICKS
            elif self._has_begun and self._callbacks.counts_steps:
                self._callbacks.tick()
            if self._should_stop():
                self._counters.phase[0] = STOPPING
        self._signals.may_interrupt = True

    def _save_and_exit(self) -> None:
        """After Ctrl-C the process lives on, since it may be a notebook's."""
        with self._recording:
            if self._has_begun:
                self._save_and_report()
            if self._signals.stop == signal.SIGTERM:
                self._folder.finish_uploads(self._signals)
                os._exit(128 + signal.SIGTERM)


class _OwnWorker(Worker):
    """Leaves the caller's envs open, and can evaluate on the training env, between its games."""

    def __init__(self, *args: Any, poll: Callable[[], None]) -> None:
        super().__init__(*args)
        self._poll = poll
        self._waiting: list[tuple[Any, int]] = []

    def _close_later(self, env: Any) -> None:
        return

    def _keep_going(self) -> bool:
        self._poll()
        return super()._keep_going()

    def _train(self) -> None:
        self._play_waiting()  # Those that an earlier call left.
        if self._unplayed:
            self._players[0].reset()
        self._hooks.append(lambda *_: self._poll())
        super()._train()
        self._play_waiting()

    def _evaluate(self, frozen: Any, step: int) -> None:
        test, training = (self._job.make_env(0, test) for test in (True, False))
        if getattr(test, "unwrapped", test) is getattr(training, "unwrapped", training):
            self._waiting.append((frozen, step))
        else:
            super()._evaluate(frozen, step)

    def _reset(self, player: Player) -> None:
        if not game_goes_on(player.info):
            self._play_waiting()
        super()._reset(player)

    def _play_waiting(self) -> None:
        while self._waiting:
            super()._evaluate(*self._waiting.pop(0))
