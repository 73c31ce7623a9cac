"""The main job's agent and env, for measurements that call the trainer themselves."""

import sys
from pathlib import Path
from typing import Any

from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/atari"))
from train_a3c import Flags, paper_recipe


def make_env(index: int, test: bool) -> Any:
    return wrap_deepmind(make_atari("Breakout"))


def make_agent_and_hooks(steps: int) -> tuple[Any, list[Any]]:
    return paper_recipe(
        Flags(lr=7e-4, t_max=5, steps=steps, backend="compiled"), make_env(0, False)
    )
