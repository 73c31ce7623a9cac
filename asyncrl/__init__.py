"""Asynchronous reinforcement learning on CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from asyncrl.errors import WorkerError

if TYPE_CHECKING:
    from asyncrl import (
        agents,
        callbacks,
        config,
        experiments,
        explorers,
        initializers,
        multiagent,
        nn,
        optimizers,
        policies,
        presets,
        q_functions,
        replay_buffers,
        study,
        utils,
        wrappers,
    )
    from asyncrl.learner.learner import Learner

__version__ = "0.1.0"
__all__ = [
    "Learner",
    "WorkerError",
    "agents",
    "callbacks",
    "config",
    "experiments",
    "explorers",
    "initializers",
    "multiagent",
    "nn",
    "optimizers",
    "policies",
    "presets",
    "q_functions",
    "replay_buffers",
    "study",
    "utils",
    "wrappers",
]


def __getattr__(name: str) -> Any:
    # Subpackages load on first use, because torch and numba take seconds to import.
    if name == "Learner":
        return importlib.import_module(f"{__name__}.learner.learner").Learner
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
