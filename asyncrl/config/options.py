"""Every setting of `asyncrl train`. Flags and config files both come from this table."""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from asyncrl.checks import MAX_ACTORS, one_of, real_number, whole_number
from asyncrl.typed import read_value

ALGORITHMS = ("a3c", "acer", "one-step-q", "one-step-sarsa", "n-step-q", "dqn", "impala")
MODES = ("async", "sync", "in-process")
Check = Callable[[str, Any], Any]  # Given a name and a value, returns the value or raises.


def _read(value: Any) -> Any:
    """1000000, 1_000_000 and 1e6 alike."""
    return read_value(value) if isinstance(value, str) else value


def count(lowest: int = 1, highest: int = 2**62) -> Check:
    return lambda name, value: whole_number(name, _read(value), lowest, highest)


def real(lowest: float = -math.inf, highest: float = math.inf) -> Check:
    return lambda name, value: real_number(name, _read(value), lowest, highest)


def choice(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        usual = value.lower().replace("_", "-") if isinstance(value, str) else None
        return one_of(name, usual if usual in choices else value, *choices)

    return check


def several(check: Check) -> Check:
    def check_each(name: str, values: Any) -> list[Any]:
        if not isinstance(values, list | tuple):
            raise ValueError(f"{name} is {values!r}; give a list, such as [{values}].")
        return [check(f"Each of {name}", value) for value in values]

    return check_each


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} is {value!r}; give some text, in quotes.")
    if re.search(r"[\0-\x1f\x7f-\x9f]", value):
        raise ValueError(
            f"{name} is {value!r}, with a control character. In double quotes, backslashes make "
            "those: use single quotes, or forward slashes."
        )
    return value


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; use true or false, without quotes.")
    return value


class Option(NamedTuple):
    check: Check
    metavar: str | tuple[str, ...] | None  # None: a switch
    help: str


def _number(help: str, lowest: int = 1, highest: int = 2**62) -> Option:
    return Option(count(lowest, highest), "N", help)


def _switch(help: str) -> Option:
    return Option(switch, None, help)


# These may change when a run is resumed.
LENGTH = {
    "steps": _number("the step to end at, such as 1e6 (default: 2e5, or 1e7 for Atari)"),
    "max_seconds": Option(real(0.01), "S", "or end after this much training"),
    "max_episodes": _number("or after this many training episodes"),
    "stop_at": Option(real(), "VALUE", "or when an evaluation's metric reaches this"),
    "patience": _number("or after this many evaluations without a new best"),
    "metric": Option(text, "NAME", "return (the default), success_rate, or a key of info"),
    "min_steps": _number("no early stop before this step", 0),
}
RUNNING = {
    "workers": _number("how many processes play (default: by the cores)", 1, MAX_ACTORS),
    "ray": Option(text, "ADDRESS", "play on Ray: the head's host:port, auto, local, or off"),
    "envs_per_worker": _number("envs that each plays in turn (default: by the workers)", 1, 256),
    "mode": Option(choice(*MODES), "MODE", "async (the default), sync or in-process"),
    "eval_interval": _number("steps between evaluations (default: a tenth of all, rounded down)"),
    "eval_seconds": Option(real(0.01), "S", "evaluate this often too"),
    "eval_episodes": _number("games in an evaluation (default: 20, or 5 for Atari)"),
    "checkpoint_seconds": Option(real(0.01), "S", "time between checkpoints (default: 300)"),
    "max_restarts": _number("how many crashed workers to replace (default: 0; 3 on Ray)", 0),
    "tensorboard": _switch("log for TensorBoard too"),
}
# These are the run's for good.
START = {
    "outdir": Option(text, "DIR", "the run's folder (default: a new one in runs/)"),
    "seed": _number("of the whole run (default: 0)", 0, 2**32 - 1),
    "load": Option(text, "PATH", "start from the weights of a run or a policy file"),
    "max_episode_len": _number("cut episodes off here (default: the env's limit, or 10000)"),
}
AGENT = {
    "lr": Option(real(0), "RATE", "the learning rate"),
    "gamma": Option(real(0, 1), "G", "the discount"),
    "hidden_sizes": Option(
        several(count(1, 2**16)), ("N",), "the dense layers (default: 64 64, or 256 for an image)"
    ),
    "recurrent": _switch("make the last of them an LSTM"),
    "normalize": _switch("standardise observations by running statistics"),
    "gpu": _number("the GPU for the learner of dqn or impala", 0, 1023),
    "backend": Option(choice("auto", "torch", "compiled"), "NAME", "auto, torch or compiled"),
}
DQN = {
    "dueling": _switch("learn a value and advantages apart"),
    "c51": Option(several(real()), ("LOW", "HIGH"), "learn distributions of returns in this range"),
    "memory": Option(choice("lstm", "mqn", "rmqn"), "KIND", "lstm, mqn or rmqn"),
    "prioritized": _switch("replay surprising steps more often"),
    "hindsight": _switch("replay episodes with goals that they did achieve"),
    "demonstrations": Option(text, "FILE", "to learn from, as `asyncrl play` records them"),
}
GROUPS = {
    "how long": LENGTH,
    "the start": START,
    "running": RUNNING,
    "the agent": AGENT,
    "for dqn": DQN,
}
FLAGS = {name: option for group in GROUPS.values() for name, option in group.items()}
TABLES = ("agent", "env_args")
CHECKS: dict[str, Check] = {
    "algorithm": choice(*ALGORITHMS),
    "env": text,
    "env_path": text,
    "python_only": several(text),
    **{name: option.check for name, option in FLAGS.items()},
}


# Stable-Baselines3's names, for which the nearest spelling is often another setting.
_SB3_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "n_envs": "envs_per_worker",
    "net_arch": "hidden_sizes",
    "tensorboard_log": "tensorboard",
    "n_steps": "t_max",
    "ent_coef": "beta",
    "vf_coef": "v_loss_coef",
    "buffer_size": "replay_capacity",
    "batch_size": "minibatch_size",
    "learning_starts": "replay_start_size",
    "train_freq": "update_interval",
}


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    by_key = {_key(x): x for x in known}
    if ours := _SB3_NAMES.get(_key(name)):
        return f"Did you mean {by_key[ours]}?" if ours in by_key else otherwise
    near = difflib.get_close_matches(_key(name), by_key, n=1)
    return f"Did you mean {by_key[near[0]]}?" if near else otherwise


def _key(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")
