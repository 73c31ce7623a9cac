"""Synchronous training: all workers play a round of steps, and one update follows."""

import os
import time
from collections.abc import Callable, Iterator

from asyncrl.experiments.shared.counters import RUNNING, STOPPING
from asyncrl.experiments.shared.messages import EvaluationEnded
from asyncrl.experiments.workers.worker import Worker

_SPINS = 2000  # Before a waiting worker begins to sleep between looks.
_yield_core: Callable[[], object] = getattr(os, "sched_yield", lambda: time.sleep(0))


class LockstepWorker(Worker):
    """Nothing shared changes while any worker plays, and then they write one at a time.

    So timing cannot change the result. Every wait ends when the run stops.
    """

    _has_begun = False

    def _claim_steps(self) -> Iterator[int]:
        agent, board, index = self._agent, self._board, self._index
        workers, last = self._settings.workers, self._settings.steps
        assert board.gradient_total is not None
        self._gradients = agent.collect_gradients(board.gradient_total, workers)
        self._has_begun = True
        length, chores = board.round_length, self._chores
        self._chores = []  # They wait for the round's end.
        for number, start in enumerate(range(board.first_step, last, workers * length), 1):
            stop = min(start + workers * length, last)
            own = range(start + 1 + index, stop + 1, workers)
            for step in own:
                if board.phase[0] != RUNNING:
                    return
                yield step
            if agent.is_mid_rollout():
                agent.end_rollout(self._players[agent.env_index].obs)
                self._next_env()
            if not self._finish_round(number, own[-1] if own else 0, stop):
                return
            if index == workers - 1:
                for interval, chore in chores:
                    for due in range(start - start % interval + interval, stop + 1, interval):
                        chore(due)
                self._evaluate_if_time(stop)

    def _share_settings(self, step: int) -> None:
        """Settings are shared only in this worker's turn."""

    def _report(self, evaluation: EvaluationEnded) -> None:
        super()._report(evaluation)
        if self._settings.is_success(evaluation.stats["mean"]) and self._has_begun:
            self._board.phase[0] = STOPPING  # Now, before any further update.

    def _finish_round(self, number: int, own_step: int, stop: int) -> bool:
        """Returns False if the run is stopping."""
        board, index, workers = self._board, self._index, self._settings.workers
        board.rounds[index] = number
        own_turn = (number - 1) * workers + index
        if index == 0 and not self._wait(lambda: min(board.rounds) == number):
            return False
        if not self._wait(lambda: board.turn[0] == own_turn):
            return False
        self._gradients.hand_in()
        if own_step:
            self._shared_settings.exchange(index, own_step)
        if index == workers - 1:
            self._shared_settings.adopt()
            self._agent.apply_gradient_sum()
            board.steps.set(stop)
        board.turn[0] = own_turn + 1
        if not self._wait(lambda: board.turn[0] >= number * workers):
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
