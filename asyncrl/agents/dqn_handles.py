"""What PFRL's actor-learner scripts expect: threads and events to start and stop, and hooks."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.memory.counter import SharedCounter

Hook = Callable[[Any, Any, int], None]


class Flag:
    """An event that any process may set. It has no lock for a killed one to hold."""

    def __init__(self) -> None:
        self._value = SharedCounter()

    def set(self) -> None:
        self._value.set(1)

    def clear(self) -> None:
        self._value.set(0)

    def is_set(self) -> bool:
        return bool(self._value.value)

    def wait(self, timeout: float | None = None) -> bool:
        start = time.monotonic()
        while not self.is_set() and (timeout is None or time.monotonic() - start < timeout):
            time.sleep(0.01)
        return self.is_set()


class Handle:
    """`train_agent_async` runs the learner itself, so there is nothing to start or wait for."""

    def __init__(self) -> None:
        self.stop_event, self._is_started = Flag(), False

    def start(self) -> None:
        self._is_started = True

    def stop(self) -> None:
        self.stop_event.set()

    def join(self, timeout: float | None = None) -> None:
        return

    def is_stopped(self) -> bool:
        return self.stop_event.is_set()

    def is_alive(self) -> bool:
        return self._is_started and not self.is_stopped()


def update_hooks(
    step_hooks: Sequence[Hook], optimizer_step_hooks: Sequence[Hook]
) -> list[Callable[[Any, int], None]]:
    """PFRL's two kinds, as a `LearnerPlan` takes them."""
    for hook in [*step_hooks, *optimizer_step_hooks]:
        if not callable(hook):
            raise TypeError(f"The hook {hook!r} cannot be called; pass a function.")
    return [
        *(functools.partial(hook, None) for hook in optimizer_step_hooks),
        *(functools.partial(_call_with_step, hook) for hook in step_hooks),
    ]


def _call_with_step(hook: Hook, agent: Any, update: int) -> None:
    hook(None, agent, update * agent.update_interval)
