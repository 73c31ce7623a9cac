"""Changes to an env in place."""

from collections.abc import Callable
from typing import Any

__all__ = ["make_action_filtered"]


def make_action_filtered(env: Any, action_filter: Callable[[Any], Any]) -> None:
    """Pass each action through `action_filter` on its way into `env.step`."""
    step = env.step
    env.step = lambda action: step(action_filter(action))
