"""The agent that suits an algorithm and an env, Atari too, from settings as users write them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from asyncrl.agents import IMPALA, Imitation
from asyncrl.config.options import DQN, did_you_mean
from asyncrl.explorers import LinearDecayEpsilonGreedy, PerActorEpsilonGreedy
from asyncrl.presets.algorithms import declarations, make_agent, note_defaults
from asyncrl.presets.fast_a3c import FastA3C
from asyncrl.presets.unused import EPSILONS
from asyncrl.replay_buffers import Hindsight
from asyncrl.typed import convert, converted, kinds_of

_FIXED = {"model", "q_function", "optimizer", "phi", "batch_states"}
_NO_SETTINGS = {"algorithm", "env", "settings", "envs_per_worker"}
_FROM_TABLES: dict[str, Any] = {"imitation": Imitation, "hindsight": Hindsight}
_FAST = {field.name for field in dataclasses.fields(FastA3C)}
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
HAVE_FAST_PRESET = ("a3c", "impala")


class Built(NamedTuple):
    agent: Any
    fast: FastA3C | None  # It has a schedule.


def checked_settings(algorithm: str, is_atari: bool, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Converted to their declared types. Raises ValueError for any that this agent lacks."""
    kinds = _kinds(*declarations(algorithm))
    if is_atari and algorithm in HAVE_FAST_PRESET:
        is_fast = convert("fast_preset", settings.get("fast_preset", True), bool)
        kinds = {"fast_preset": bool, **(_kinds(FastA3C) if is_fast else {}), **kinds}
    for name in settings.keys() & _FIXED:
        raise ValueError(
            f"A Learner builds its own {name}. For yours, give an agent to train_agent_async."
        )
    for name in settings.keys() & DQN.keys() - kinds.keys():
        raise ValueError(f"{name} is for dqn, not {algorithm}; leave it out, or train dqn.")
    return _converted(settings, kinds, algorithm)


def build(algorithm: str, env: Any, is_atari: bool, settings: Mapping[str, Any]) -> Built:
    """From checked settings. `env` needs only its spaces, unless the agent is new and for Atari."""
    own = dict(settings)
    if is_atari and algorithm in HAVE_FAST_PRESET and own.pop("fast_preset", True):
        built = _build_fast(algorithm, env, own)
    else:
        for name, kind in _FROM_TABLES.items():
            if isinstance(table := own.get(name), dict):
                own[name] = kind(**_converted(table, _kinds(kind), name))
        usual = _FOR_ATARI.get(algorithm, {}) if is_atari else {}
        if "explorer" in own:
            usual = {name: x for name, x in usual.items() if name not in EPSILONS}
        built = Built(make_agent(algorithm, env, **usual | own), None)
    note_defaults(built.agent, settings)
    return built


def suit_to_cluster(agent: Any, settings: Mapping[str, Any]) -> None:
    """Ape-X's actors each keep to an epsilon of their own, unless the user has chosen one."""
    explorer = getattr(agent, "explorer", None)
    is_chosen = settings.keys() & {"explorer", *EPSILONS}
    if isinstance(explorer, LinearDecayEpsilonGreedy) and not is_chosen:
        agent.explorer = PerActorEpsilonGreedy(explorer.random_action_func)


def _build_fast(algorithm: str, env: Any, settings: dict[str, Any]) -> Built:
    """IMPALA takes the preset's network, optimizer and schedule."""
    if settings.pop("normalize", False):
        raise ValueError("normalize is for observations without images; leave it off.")
    if settings.keys() >= {"gae_lambda", "trace_lambda"}:
        raise ValueError("gae_lambda and trace_lambda are one setting here; keep one of them.")
    if settings.get("lr", 0) is None:
        del settings["lr"]
    fast = FastA3C(**{name: settings.pop(name) for name in _FAST & settings.keys()})
    # If the env cannot be played, saved weights will bring the background.
    maker = fast if hasattr(env, "step") else dataclasses.replace(fast, centre_input=False)
    if algorithm == "a3c":
        return Built(maker.make_agent(env, **settings), fast)
    a3c = maker.make_agent(env, "torch")
    names = "t_max", "gamma", "beta", "max_grad_norm", "recurrent"
    shared = {name: getattr(fast, name) for name in names}
    shared["trace_lambda"] = fast.gae_lambda
    agent = IMPALA(a3c.model, a3c.optimizer, **shared | settings)
    agent.network_spec = a3c.network_spec
    return Built(agent, fast)


def _kinds(*declared: Callable[..., Any]) -> dict[str, Any]:
    return {name: x for name, x in kinds_of(*declared).items() if name not in _FIXED | _NO_SETTINGS}


def _converted(settings: Mapping[str, Any], kinds: dict[str, Any], owner: str) -> dict[str, Any]:
    for name in sorted(settings.keys() - kinds.keys()):
        advice = did_you_mean(name, kinds, f"It has {', '.join(sorted(kinds))}.")
        raise ValueError(f"{owner} has no setting {name!r}. {advice}")
    return converted(settings, kinds)
