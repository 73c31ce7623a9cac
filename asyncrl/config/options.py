"""The settings of `asyncrl train`, run.toml and `Learner`: RunConfig's, and those around a run."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from asyncrl.checks import MAX_ACTORS
from asyncrl.config.algorithms import ALGORITHMS
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import ANY, Setting, declared

# The command's name for a field of RunConfig, where the two differ.
SPELLINGS = {
    "processes": "workers",
    "eval_n_episodes": "eval_episodes",
    "eval_n_steps": "eval_steps",
    "use_tensorboard": "tensorboard",
}
# `learner.training` fills these defaults in, by the env, the agent and the machine.
_DIFFERENCES: dict[str, dict[str, Any]] = {
    "steps": {"shown": "2e5, or 1e7 for Atari"},
    "max_episode_len": {"shown": "the env's limit, or 10000"},
    "processes": {"shown": "by the cores", "highest": MAX_ACTORS},
    "envs_per_worker": {"shown": "by the workers"},
    "ray": {"shown": "off"},
    "eval_interval": {"shown": "a tenth of all, rounded down"},
    "eval_n_episodes": {"shown": "20, or 5 for Atari"},
}
_OF_THE_RUN = {
    SPELLINGS.get(name, name): dataclasses.replace(declaration, **_DIFFERENCES.get(name, {}))
    for name, declaration in declared(RunConfig).items()
    if declaration.flag and name != "synchronous"  # That is a `mode`.
}

# These may change when a run is resumed.
LENGTH = {
    "steps": _OF_THE_RUN["steps"],
    "max_seconds": Setting("or end after this much training", 0.01, metavar="S", kind=float),
    "max_episodes": Setting("or after this many training episodes", kind=int),
    "stop_at": Setting("or when an evaluation's metric reaches this", ANY, kind=float),
    "patience": Setting("or after this many evaluations without a new best", kind=int),
    "metric": Setting("return (the default), success_rate, or a key of info", metavar="NAME"),
    "min_steps": Setting("no early stop before this step", 0, kind=int),
}
RUNNING = {
    "mode": Setting("how to update", default="async", kind=Literal["async", "sync", "in-process"]),
    **{name: x for name, x in _OF_THE_RUN.items() if name not in ("steps", "max_episode_len")},
}
HOOK = Setting(
    "call this function as (env, agent, step) after each step; may be repeated",
    metavar="MODULE:NAME",
    kind=Sequence[str],
    is_repeated=True,
)
# These are the run's for good.
START = {
    "outdir": Setting("the run's folder", metavar="DIR", shown="a new one in runs/"),
    "seed": Setting("of the whole run", 0, 2**32 - 1, default=0, kind=int),
    "load": Setting("start from the weights of a run or a policy file", metavar="PATH"),
    "max_episode_len": _OF_THE_RUN["max_episode_len"],
}
AGENT = {
    "preset": Setting("plain, tuned, fast, paper or pfrl", shown="tuned on Atari, or plain"),
    "model": Setting("your function of (observation_space, action_space)", metavar="MODULE:NAME"),
    "encoder": Setting("or one for the body alone, under the usual heads", metavar="MODULE:NAME"),
    "lr": Setting("the learning rate", metavar="RATE", kind=float),
    "gamma": Setting("the discount", 0, 1, metavar="G", kind=float),
    "t_max": Setting("the most steps between updates", kind=int),
    "hidden_sizes": Setting(
        "the dense layers", 1, 2**16, shown="64 64, or 256 for an image", kind=Sequence[int]
    ),
    "recurrent": Setting("make the last of them an LSTM", kind=bool),
    "normalize": Setting("standardise observations by running statistics", kind=bool),
    "gpu": Setting("the GPU for the learner of dqn or impala", 0, 1023, kind=int),
    "backend": Setting("what runs the network", kind=Literal["auto", "torch", "compiled"]),
}
DQN = {
    "dueling": Setting("learn a value and advantages apart", kind=bool),
    "c51": Setting(
        "learn distributions of returns", ANY, metavar=("LOW", "HIGH"), kind=tuple[float, float]
    ),
    "memory": Setting("remember earlier observations", kind=Literal["lstm", "mqn", "rmqn"]),
    "prioritized": Setting("replay steps with large TD errors more often", kind=bool),
    "hindsight": Setting("replay episodes with goals that they did achieve", kind=bool),
    "demonstrations": Setting("to learn from, as `asyncrl play` records them", metavar="FILE"),
}
GROUPS = {
    "how long": LENGTH,
    "the start": START,
    "running": RUNNING | {"hook": HOOK},
    "the agent": AGENT,
    "for dqn": DQN,
}
FLAGS = {name: declaration for group in GROUPS.values() for name, declaration in group.items()}
TABLES = ("agent", "env_args")
KEYS = {
    "algorithm": Setting(f"{', '.join(ALGORITHMS)}, or module:Class", metavar="ALGO", flag=""),
    "env": Setting("a Gymnasium id, an Atari game, or module:factory for your own", flag=""),
    "env_path": Setting("where the env's module is looked for", flag=None),
    "code_paths": Setting("and those of its other code", flag=None, kind=Sequence[str]),
    "python_only": Setting("the settings that were objects", flag=None, kind=Sequence[str]),
    "hidden_env_args": Setting("those that held a credential", flag=None, kind=Sequence[str]),
    **FLAGS,
}


# What a study has besides. Its `ray` spreads whole runs, where a run's own spreads its actors.
STUDY = {
    "outdir": Setting("the study's folder", metavar="DIR", shown="one in runs/, named after it"),
    "seeds": Setting("how many, or which, as in 100-109 or 3,5,8", metavar="SEEDS", shown="5"),
    "cores": Setting("how many to use", 1, MAX_ACTORS, shown="all", kind=int),
    "ray": Setting("spread the runs over Ray: host:port, auto, or local", metavar="ADDRESS"),
}
TUNE = STUDY | {
    "outdir": dataclasses.replace(STUDY["outdir"], help="the search's folder"),
    "trials": Setting(
        "how many settings to try, with the defaults", 2, 10_000, default=40, kind=int
    ),
    "finalists": Setting("how many of the best to recheck", default=3, kind=int),
    "seeds": dataclasses.replace(STUDY["seeds"], help="for the recheck", shown="5, from 1000"),
    "prune": Setting("stop hopeless trials early", default=True, shown="on", kind=bool),
}


def checked_value(name: str, value: Any) -> Any:
    if name == "algorithm" and ":" not in str(value):
        return Setting("", kind=Literal[*ALGORITHMS]).check(name, value)
    return KEYS[name].check(name, value)


# Stable-Baselines3's names, for which the nearest spelling is often another setting.
_SB3_NAMES = {
    "learning_rate": ["lr"],
    "total_timesteps": ["steps"],
    "n_envs": ["envs_per_worker"],
    "net_arch": ["hidden_sizes"],
    "tensorboard_log": ["tensorboard"],
    "n_steps": ["update_interval", "t_max"],
    "ent_coef": ["beta", "entropy_coef"],
    "vf_coef": ["v_loss_coef", "value_func_coef"],
    "gae_lambda": ["lambd", "trace_lambda"],
    "n_epochs": ["epochs"],
    "clip_range": ["clip_eps"],
    "clip_range_vf": ["clip_eps_vf"],
    "normalize_advantage": ["standardize_advantages"],
    "buffer_size": ["replay_capacity"],
    "batch_size": ["minibatch_size"],
    "learning_starts": ["replay_start_size"],
    "train_freq": ["update_interval"],
}


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    by_key = {_key(x): x for x in known}
    ours = _SB3_NAMES.get(_key(name)) or difflib.get_close_matches(_key(name), by_key, n=1)
    return next((f"Did you mean {by_key[x]}?" for x in ours if x in by_key), otherwise)


def _key(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")
