"""Synchronous training: all workers play a round of steps, and one update follows."""

import os
import time
from collections.abc import Callable, Iterator

from asyncrl.experiments.shared.counters import RUNNING, STOPPING
from asyncrl.experiments.shared.messages import EvaluationEnded
from asyncrl.experiments.workers.worker import Worker

_SPINS = 2000  # Before a waiting worker begins to sleep between looks.
_yield_core: Callable[[], object] = getattr(os, "sched_yield", lambda: time.sleep(0))


class SynchronousWorker(Worker):
    """Nothing shared changes while any worker plays, and then they write one at a time.

    So timing cannot change the result. Every wait ends when the run stops.
    """

    _has_begun = False

    def _claim_steps(self) -> Iterator[int]:
        agent, counters, index = self._agent, self._counters, self._index
        workers, last = self._settings.workers, self._settings.steps
        assert counters.gradient_total is not None
        self._gradients = agent.collect_gradients(counters.gradient_total, workers)
        self._has_begun = True
        length, periodic = counters.round_length, self._periodic
        self._periodic = []  # They wait for the round's end.
        for number, start in enumerate(range(counters.first_step, last, workers * length), 1):
            stop = min(start + workers * length, last)
            own = range(start + 1 + index, stop + 1, workers)
            for step in own:
                if counters.phase[0] != RUNNING:
                    return
                yield step
            if agent.is_mid_rollout():
                agent.end_rollout(self._players[agent.env_index].obs)
                if agent.env_count == 1:
                    self._next_env()
            if not self._finish_round(number, own[-1] if own else 0, stop):
                return
            if index == workers - 1:
                for interval, periodic_call in periodic:
                    for due in range(start - start % interval + interval, stop + 1, interval):
                        periodic_call(due)
                self._evaluate_if_time(stop)

    def _share_settings(self, step: int) -> None:
        """Settings are shared only in this worker's turn."""

    def _report(self, evaluation: EvaluationEnded) -> None:
        super()._report(evaluation)
        if self._settings.is_success(evaluation.stats["mean"]) and self._has_begun:
            self._counters.phase[0] = STOPPING  # Now, before any further update.

    def _finish_round(self, number: int, own_step: int, stop: int) -> bool:
        """Returns False if the run is stopping."""
        counters, index, workers = self._counters, self._index, self._settings.workers
        counters.rounds[index] = number
        own_turn = (number - 1) * workers + index
        if index == 0 and not self._wait(lambda: min(counters.rounds) == number):
            return False
        if not self._wait(lambda: counters.turn[0] == own_turn):
            return False
        self._gradients.hand_in()
        if own_step:
            self._shared_settings.exchange(index, own_step)
        if index == workers - 1:
            self._shared_settings.adopt()
            self._agent.apply_gradient_sum()
            counters.steps.set(stop)
        counters.turn[0] = own_turn + 1
        if not self._wait(lambda: counters.turn[0] >= number * workers):
            return False
        self._shared_settings.adopt()
        return True

    def _wait(self, condition: Callable[[], bool]) -> bool:
        looks = 0
        while not condition():
            if not self._keep_going():
                return False
            looks += 1
            _yield_core() if looks < _SPINS else time.sleep(0.0002)
        return True
