"""An agent and its schedule, from a preset and from settings as users write them."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.agents import Imitation
from asyncrl.checks import one_of
from asyncrl.config.options import DQN, did_you_mean
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.explorers import LinearDecayEpsilonGreedy, PerActorEpsilonGreedy
from asyncrl.presets.algorithms import algorithm_of, declarations, make_agent, note_recipe
from asyncrl.presets.fast_a3c import fast_network
from asyncrl.presets.sizes import build_if_it_fits
from asyncrl.presets.table import FAST_ON_ATARI, PLAIN_FOR_ATARI, PRESETS, Preset
from asyncrl.presets.unused import EPSILONS, unused_settings
from asyncrl.replay_buffers import Hindsight
from asyncrl.typed import converted, kinds_of

_NO_SETTINGS = {"algorithm", "env", "q_function", "batch_states"}
_OF_THE_RECIPE = {"preset": str, "anneal": bool, "agent_class": Any}
_FROM_TABLES: dict[str, Any] = {"imitation": Imitation, "hindsight": Hindsight}
_SHAPE = {"hidden_sizes", "recurrent", "normalize", "dueling", "c51", "memory"}


@dataclasses.dataclass(frozen=True)
class Built:
    agent: Any
    falling: dict[str, float]  # The first values of what falls to 0.

    def make_hooks(self, steps: int) -> list[LinearInterpolationHook]:
        falling = self.falling

        def set_rates(env: Any, agent: Any, remaining: float) -> None:
            agent.optimizer.param_groups[0]["lr"] = falling["lr"] * remaining
            for name in falling.keys() - {"lr"}:
                setattr(agent, name, falling[name] * remaining)

        return [LinearInterpolationHook(steps, 1.0, 0.0, set_rates)] if falling else []


def with_preset(algorithm: str, settings: Mapping[str, Any], is_new: bool) -> dict[str, Any]:
    """For a run on Atari. It records its preset, and so keeps it when the default changes."""
    if "preset" in settings:
        return dict(settings)
    if not is_new:
        return {"preset": "fast" if algorithm in FAST_ON_ATARI else "plain", **settings}
    # A `Learner` may be called many times, and then a falling rate would stay near 0.
    constant = {} if algorithm in FAST_ON_ATARI else {"anneal": False}
    return {"preset": "tuned" if algorithm in PRESETS["tuned"] else "plain", **constant, **settings}


def checked_settings(
    algorithm: str | type, is_atari: bool, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Converted to their declared types. Raises ValueError for any that this agent lacks."""
    name = algorithm_of(algorithm)
    kinds = kinds_of(*declarations(algorithm)) | _OF_THE_RECIPE
    kinds |= _network_kinds(_choose_preset(name, is_atari, settings), settings)
    kinds |= {"reward_scale_factor": float | None} if settings.get("preset") == "pfrl" else {}
    for key in settings.keys() & DQN.keys() - kinds.keys():
        raise ValueError(f"{key} is for dqn, not {name}; leave it out, or train dqn.")
    if "phi" in settings and not settings.keys() & {"model", "encoder"}:
        raise ValueError("A default network has its own phi. Give yours with a model or encoder.")
    return _converted(settings, {k: x for k, x in kinds.items() if k not in _NO_SETTINGS}, name)


def build(algorithm: str | type, env: Any, is_atari: bool, settings: Mapping[str, Any]) -> Built:
    """From checked settings. If `env` has only its spaces, saved weights must follow."""
    name = algorithm_of(algorithm)
    own = {k: x for k, x in settings.items() if x is not None or k not in ("lr", "hidden_sizes")}
    preset = _choose_preset(name, is_atari, settings)
    falling = (preset.falling or ("lr",)) if own.get("anneal", preset.falling) else ()
    for key in (*_OF_THE_RECIPE, "reward_scale_factor"):
        own.pop(key, None)
    for key, kind in _FROM_TABLES.items():
        if isinstance(table := own.get(key), dict):
            own[key] = kind(**_converted(table, kinds_of(kind), key))
    usual, kinds, spec = dict(preset.settings), kinds_of(*declarations(algorithm)), None
    if is_atari or preset.network:  # A preset is for rewards of a known size.
        usual["scale_rewards"] = False
    if own.keys() & {"model", "encoder"}:
        usual.pop("phi", None)
    elif preset.network:
        shape = _network_kinds(preset, own)
        for key in (key for key in _SHAPE - shape.keys() if own.pop(key, None)):
            raise ValueError(f"This preset's network has no {key}; leave it out, or the preset.")
        options = {key: own.pop(key) for key in shape.keys() & own.keys()}
        own["model"] = _build_network(preset, env, options)
        declared = inspect.signature(preset.network).parameters
        name_of_network = "FastA3C" if preset.network is fast_network else settings["preset"]
        spec = {"name": name_of_network, **{key: declared[key].default for key in shape}, **options}
    is_box = isinstance(env.action_space, gym.spaces.Box)
    idle = unused_settings(name, is_box, usual | own)
    usual = {key: x for key, x in usual.items() if key in kinds and key not in idle}
    agent = make_agent(algorithm, env, **usual | own)
    agent.network_spec = spec or agent.network_spec
    note_recipe(agent, settings)
    first = {key: getattr(agent, key, None) for key in falling}
    first |= {"lr": agent.optimizer.defaults["lr"]} if falling else {}
    return Built(agent, {key: value for key, value in first.items() if value is not None})


def suit_to_cluster(agent: Any, settings: Mapping[str, Any]) -> None:
    """Ape-X's actors each keep to an epsilon of their own, unless the user has chosen one."""
    explorer = getattr(agent, "explorer", None)
    is_chosen = settings.keys() & {"explorer", *EPSILONS}
    if isinstance(explorer, LinearDecayEpsilonGreedy) and not is_chosen:
        agent.explorer = PerActorEpsilonGreedy(explorer.random_action_func)


def _choose_preset(algorithm: str, is_atari: bool, settings: Mapping[str, Any]) -> Preset:
    served = [name for name, presets in PRESETS.items() if algorithm in presets]
    name = one_of(f"The preset of {algorithm}", settings.get("preset", "plain"), "plain", *served)
    if name == "plain":
        return Preset(settings=PLAIN_FOR_ATARI.get(algorithm, {}) if is_atari else {})
    return PRESETS[name][algorithm]


def _network_kinds(preset: Preset, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the preset's network takes, unless the user brings another."""
    if preset.network is None or settings.keys() & {"model", "encoder"}:
        return {}
    return {name: x for name, x in kinds_of(preset.network).items() if name != "env"}


def _build_network(preset: Preset, env: Any, options: dict[str, Any]) -> Any:
    network, frames = preset.network, env.observation_space
    assert network
    if not preset.is_for_atari:
        return build_if_it_fits(lambda: network(env, **options), options.get("hidden_sizes", []))
    if frames.shape != (4, 84, 84) or frames.dtype != np.uint8:
        raise ValueError(f"This preset is for Atari's frames, not {frames}; leave it out.")
    return network(env, **options)


def _converted(settings: Mapping[str, Any], kinds: dict[str, Any], owner: str) -> dict[str, Any]:
    for name in sorted(settings.keys() - kinds.keys()):
        advice = did_you_mean(name, kinds, f"It has {', '.join(sorted(kinds))}.")
        raise ValueError(f"{owner} has no setting {name!r}. {advice}")
    return converted(settings, kinds)
