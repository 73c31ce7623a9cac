"""The agent that suits an algorithm and an env."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncrl.agents import A3C, IMPALA, Imitation
from asyncrl.config.options import DQN, did_you_mean
from asyncrl.explorers import LinearDecayEpsilonGreedy, PerActorEpsilonGreedy
from asyncrl.presets import FastA3C, make_agent
from asyncrl.presets.algorithms import agent_class
from asyncrl.presets.dqn import DqnOptions
from asyncrl.replay_buffers import Hindsight

_FIXED = {"model", "q_function", "optimizer", "phi", "batch_states", "logger"}
_FROM_TABLES = {"imitation": Imitation, "hindsight": Hindsight}
_FAST = {field.name for field in dataclasses.fields(FastA3C)} - {"envs_per_worker"}
_OWN_NETWORK = {"hidden_sizes", "recurrent", "normalize"}
_EXPLORATION = {"explorer", "start_epsilon", "final_epsilon", "final_exploration_steps"}
_FOR_ATARI: dict[str, dict[str, Any]] = {
    "dqn": {
        "lr": 2e-4,
        "gamma": 0.99,
        "minibatch_size": 32,
        "update_interval": 4,
        "replay_start_size": 10_000,
        "target_update_interval": 2000,
        "eval_epsilon": 0.05,
        "final_exploration_steps": 100_000,
        "final_epsilon": 0.01,
    },
    "a3c": {"lr": 7e-4, "act_deterministically": False},
    "impala": {"lr": 7e-4, "act_deterministically": False},
    "acer": {"lr": 3e-4, "beta": 0.01, "act_deterministically": False},
}


class Built(NamedTuple):
    agent: Any
    fast: FastA3C | None  # It has a schedule.


def build(algorithm: str, env: Any, is_atari: bool, settings: Mapping[str, Any]) -> Built:
    """`env` needs only its spaces, unless the agent is new and for Atari."""
    settings = dict(settings)
    if is_atari and algorithm == "a3c" and settings.keys() <= _FAST | {"backend"}:
        backend, fast = settings.pop("backend", "auto"), FastA3C(**settings)
        return Built(_fast_a3c(fast, env, backend), fast)
    _require_known(algorithm, settings)
    if is_atari and algorithm == "impala" and not settings.keys() & _OWN_NETWORK:
        return _fast_impala(env, settings)
    for name, kind in _FROM_TABLES.items():
        if isinstance(table := settings.get(name), dict):
            _require_among(table, set(inspect.signature(kind).parameters), name)
            settings[name] = kind(**table)
    usual = _FOR_ATARI.get(algorithm, {}) if is_atari else {}
    return Built(make_agent(algorithm, env, **usual | settings), None)


def suit_to_cluster(agent: Any, settings: Mapping[str, Any]) -> None:
    """Ape-X's actors each keep to an epsilon of their own, unless the user has chosen one."""
    explorer = getattr(agent, "explorer", None)
    if isinstance(explorer, LinearDecayEpsilonGreedy) and not settings.keys() & _EXPLORATION:
        agent.explorer = PerActorEpsilonGreedy(explorer.random_action_func)


def _fast_a3c(fast: FastA3C, env: Any, backend: Any) -> A3C:
    can_play = hasattr(env, "step")  # If not, saved weights will bring the background.
    return (fast if can_play else dataclasses.replace(fast, centre_input=False)).make_agent(
        env, backend
    )


def _fast_impala(env: Any, settings: dict[str, Any]) -> Built:
    """The fast preset's network, optimizer and schedule."""
    fast = FastA3C(**{name: settings.pop(name) for name in _FAST & settings.keys()})
    a3c = _fast_a3c(fast, env, "torch")
    shared = {name: getattr(a3c, name) for name in ("t_max", "gamma", "beta", "max_grad_norm")}
    agent = IMPALA(
        a3c.model, a3c.optimizer, **{**shared, "trace_lambda": fast.gae_lambda, **settings}
    )
    agent._network_spec = {"name": "FastA3C"}
    return Built(agent, fast)


def _require_known(algorithm: str, settings: Mapping[str, Any]) -> None:
    known = {"lr", *_OWN_NETWORK}
    known |= inspect.signature(agent_class(algorithm)).parameters.keys() - _FIXED
    if algorithm == "dqn":
        known |= {field.name for field in dataclasses.fields(DqnOptions)}
    for name in settings.keys() & _FIXED:
        raise ValueError(
            f"A Learner builds its own {name}. For yours, give an agent to train_agent_async."
        )
    for name in settings.keys() & DQN.keys() - known:
        raise ValueError(f"{name} is for dqn, not {algorithm}; leave it out, or train dqn.")
    _require_among(settings, known, algorithm)


def _require_among(settings: Mapping[str, Any], known: set[str], owner: str) -> None:
    for name in sorted(settings.keys() - known):
        advice = did_you_mean(name, known, f"It has {', '.join(sorted(known))}.")
        raise ValueError(f"{owner} has no setting {name!r}. {advice}")
