"""Settings stored in format 1, made to say in today's words what their run did."""

from typing import Any

from gymnasium import spaces

from asyncrl.config.toml_file import Config
from asyncrl.presets.algorithms import declarations
from asyncrl.presets.features import Features
from asyncrl.presets.table import FAST_ON_ATARI
from asyncrl.presets.unused import unused_settings
from asyncrl.typed import kinds_of

# The defaults that have changed since, outside Atari and the presets.
_USUAL: dict[str, Config] = {
    "a3c": {"gae_lambda": 1.0, "beta": 0.01, "lr": 1e-3, "t_max": 32, "optimizer": "adam"},
    "dqn": {"gamma": 0.98},
    "acer": {"beta": 0.05},
    "impala": {"trace_lambda": 1.0, "beta": 0.01},
}
_FOR_BOX: dict[str, Config] = {
    "a3c": {"gamma": 0.9, "t_max": 16, "gae_lambda": 0.0, "beta": 0.1},
    "acer": {"gamma": 0.9, "beta": 0.0},
    "impala": {"gamma": 0.9, "t_max": 16, "trace_lambda": 0.0, "beta": 0.1},
    "dqn": {"gamma": 0.95},
}


def upgraded(config: Config, env: Any, is_atari: bool) -> Config:
    """`env` needs only its spaces. The agent's settings are all in `config["agent"]`."""
    if config.get("format") != 1:
        return config
    algorithm, settings = config["algorithm"], dict(config["agent"])
    is_box = isinstance(env.action_space, spaces.Box)
    kinds = kinds_of(*declarations(algorithm))
    for name, value in settings.items():  # Any text or number counted as a switch.
        if kinds.get(name) in (bool, bool | None) or name == "centre_input":
            settings[name] = bool(value)
    for name in ("process_idx", "use_average_reward"):
        settings.pop(name, None)
    if not is_atari and settings.get("preset", "plain") == "plain":
        usual = _USUAL.get(algorithm, {}) | (_FOR_BOX[algorithm] if is_box else {})
        settings = usual | {"scale_rewards": False, "normalize": False} | settings
    for name in unused_settings(algorithm, is_box, settings):
        del settings[name]
    if "act_deterministically" in kinds and not is_atari:
        settings.setdefault("act_deterministically", True)
    if is_atari and algorithm in FAST_ON_ATARI and "hidden_sizes" in settings:
        settings["preset"] = "plain"  # Only that recorded hidden_sizes.
    if algorithm == "impala" and "gae_lambda" in settings:  # The fast preset's name for it.
        settings.setdefault("trace_lambda", settings.pop("gae_lambda"))
    features = Features(env.observation_space)
    if len(features.images) == 1 and not features.vector_size:
        settings.pop("hidden_sizes", None)  # It had no effect there.
    return {k: x for k, x in config.items() if k != "format"} | {"agent": settings}
