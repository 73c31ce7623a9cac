"""Where a step's time goes."""

import cProfile
import marshal
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.episodes import Steps
from asyncrl.experiments.shared.messages import Profiled

ENV_STEP, ENV_RESET = "env.step", "env.reset"
ACT, OBSERVE = "agent.act (phi, forward)", "agent.observe (backward, update)"
HOOKS = "hooks"
_REST = "loop and profiler"


class Profiler:
    """Times the stages of one worker's loop in CPU seconds, and runs cProfile beside."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._steps = 0
        self._calls = cProfile.Profile()

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = function(*args)
            self._seconds[stage] += time.thread_time() - start
            if stage == ENV_STEP:
                self._steps += len(result[0].envs) if isinstance(result[0], Steps) else 1
            return result

        return call

    def start(self) -> None:
        self._seconds[_REST] -= time.thread_time()
        self._calls.enable()

    def pause(self) -> None:
        self._calls.disable()
        self._seconds[_REST] += time.thread_time()

    def report(self) -> Profiled:
        seconds = {stage: value for stage, value in self._seconds.items() if stage != _REST}
        seconds[_REST] = self._seconds[_REST] - sum(seconds.values())
        self._calls.create_stats()
        return Profiled(seconds, self._steps, marshal.dumps(self._calls.stats))


def format_profile(reports: Sequence[Profiled]) -> str:
    steps = max(sum(report.steps for report in reports), 1)
    micros: dict[str, float] = defaultdict(float)
    for report in reports:
        for stage, seconds in report.seconds.items():
            micros[stage] += 1e6 * seconds / steps
    total = sum(micros.values()) or 1
    rows = [*sorted(micros.items(), key=lambda row: -row[1]), ("total", total)]
    lines = [f"  {stage:<34}{value:>9.1f} us {value / total:>6.0%}" for stage, value in rows]
    return "\n".join([f"CPU time per step, over {steps:,} steps:", *lines])
