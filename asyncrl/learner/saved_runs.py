"""The settings of a run that has no run.toml: an example's, or one of `train_agent_async`."""

import contextlib
import json
import logging
import math
import zipfile
from pathlib import Path
from typing import Any

from asyncrl.config.algorithms import RECIPES
from asyncrl.config.options import KEYS, LENGTH, RUNNING, SPELLINGS
from asyncrl.config.toml_file import Config, checked
from asyncrl.presets import FastA3C
from asyncrl.presets.table import PRESETS, Preset
from asyncrl.presets.unused import unused_settings
from asyncrl.storage.saved_agent import read_manifest, read_state

_logger = logging.getLogger(__name__)
_BY_CLASS = {recipe.agent.partition(":")[2]: name for name, recipe in RECIPES.items()}
_BY_CLASS |= dict.fromkeys(["DoubleDQN", "CategoricalDQN", "CategoricalDoubleDQN"], "dqn")
_OF_THE_SHAPE = (
    "hidden_sizes",
    "hidden_size",
    "recurrent",
    "normalize",
    "dueling",
    "c51",
    "memory",
)
_OF_THE_OPTIMIZER = ["eps", "alpha", "betas", "weight_decay", "momentum", "centered", "amsgrad"]
_OF_THE_OPTIMIZER += ["decoupled_weight_decay", "maximize"]
_DAMAGE = (OSError, zipfile.BadZipFile, ValueError, LookupError, TypeError)
_FROM_FLAGS = {
    **{x: x for x in ("lr", "beta", "backend", "dueling", "c51", "noisy_net_sigma", "num_steps")},
    **{x: x for x in ("replay_capacity", "start_epsilon", "final_exploration_steps")},
    **{x: x for x in ("explorer", "temperature", "reward_scale_factor")},
    "use_lstm": "recurrent",
    "prioritized_replay": "prioritized",
    "end_epsilon": "final_epsilon",
}


def config_of_save(save: Path) -> Config:
    """From its manifest. `python_only` lists what that cannot say."""
    manifest = read_manifest(save)
    if "multiagent" in manifest:
        raise ValueError(f"{save} holds several agents; name one of them, in its run's members/.")
    try:
        algorithm, flags = _BY_CLASS.get(manifest["agent"]), manifest["metadata"].get("flags", {})
        config = _running(manifest.get("run", {}).get("settings", {}))
        config |= {key: flags[key] for key in ("env", "seed", "hook", "mirror") if flags.get(key)}
        if _was_in_process(manifest.get("run", {})):
            config = {k: x for k, x in config.items() if k not in ("workers", "envs_per_worker")}
            config["mode"] = "in-process"
        if "max_frames" in flags:
            config["env_args"] = {"max_frames": flags["max_frames"]}
        if "env" in flags and "mode" not in flags:
            parts, lacking = _of_an_example(algorithm, flags, config), list[str]()
        else:
            parts, lacking = _of_a_program(algorithm, manifest, save)
        settings = manifest["settings"] | parts
        is_box = (manifest["spaces"] or {}).get("action", "").startswith("Box")
        for name in unused_settings(algorithm or "", is_box, settings):
            del settings[name]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{save} has no manifest that says what agent it holds. Use its weights with "
            "asyncrl train ALGO ENV --load."
        ) from error
    lacking += ["agent_class"] * (algorithm is None)
    config |= {"algorithm": algorithm or "a3c", "python_only": sorted(set(lacking))}
    was_recipe = "recipe" not in manifest and (manifest["network"] or {}).get("name") in RECIPES
    return checked(config | {"agent": settings, "format": 1 if was_recipe else 2})


def _was_in_process(run: dict[str, Any]) -> bool:
    """A manifest that does not say so has these settings for it."""
    marks = {"processes": 1, "stall_timeout": None, "start_method": "spawn"}
    return bool(run.get("in_process", marks.items() <= run.get("settings", {}).items()))


def _running(settings: dict[str, Any]) -> Config:
    named = {SPELLINGS.get(key, key): value for key, value in settings.items() if value is not None}
    keys = {*LENGTH, *RUNNING, "max_episode_len"}
    config = {k: x for k, x in named.items() if k in keys and x != KEYS[k].default}
    config |= {key: named[key] for key in ("steps", "envs_per_worker") if key in named}
    config |= {"eval_episodes": named["eval_episodes"]} if "eval_episodes" in named else {}
    if "ray" in named and "actors" in settings:  # Where `processes` counted only the gateway.
        config = {k: x for k, x in (config | {"workers": settings["actors"]}).items() if x}
    return config | ({"mode": "sync"} if named.get("synchronous") else {})


def _of_an_example(algorithm: str | None, flags: dict[str, Any], config: Config) -> Config:
    """The scripts record their flags, and each builds the network of a preset."""
    parts = {name: flags[flag] for flag, name in _FROM_FLAGS.items() if flags.get(flag) is not None}
    if "n_hidden_layers" in flags:
        sizes = [flags["n_hidden_channels"]] * flags["n_hidden_layers"]
        parts |= {"preset": "pfrl", "hidden_sizes": sizes}
        if parts.get("explorer") == "epsilon-greedy":
            del parts["explorer"]
    else:
        parts["preset"] = flags.get("preset") or "paper"
        parts |= {"c51": [-10, 10] if flags["c51"] else None} if "c51" in flags else {}
    parts |= {"gpu": flags["gpu"]} if flags.get("gpu", -1) >= 0 else {}
    if algorithm == "acer":
        parts["replay_capacity"] //= flags["processes"]
    if parts.get("prioritized"):
        parts["betasteps"] = max(config.get("steps", 0) / flags["update_interval"], 1)
    return parts


def _of_a_program(
    algorithm: str | None, manifest: dict[str, Any], save: Path
) -> tuple[Config, list[str]]:
    """The agent's settings besides its hyperparameters, and the names of those that are objects."""
    network, group = manifest["network"] or {}, _optimizer_group(save)
    parts, lacking = dict(manifest.get("recipe", {})), list(manifest.get("objects", ()))
    if "recipe" not in manifest:
        parts, lacking = _without_a_recipe(algorithm, network, group, save)
    if algorithm is None:
        _logger.warning("The keywords of %s's own class are not saved; give any with --set.", save)
    if isinstance(name := parts.get("optimizer"), str):
        options = {key: group[key] for key in _OF_THE_OPTIMIZER if key in group}
        parts["optimizer"] = {"name": name, **options}
    parts.setdefault("preset", "plain")
    return parts | _schedule(algorithm, manifest, group.get("lr"), parts, save), lacking


def _without_a_recipe(
    algorithm: str | None, network: dict[str, Any], group: dict[str, Any], save: Path
) -> tuple[Config, list[str]]:
    """What the rest of a save shows. The log names what it cannot."""
    parts = {key: network[key] for key in _OF_THE_SHAPE if network.get(key) is not None}
    lacking, unknown = [], ["replay_capacity"] * (algorithm in ("acer", "dqn"))
    if network.get("name") == "FastA3C":
        parts |= {"preset": "fast", "lr": FastA3C.lr, "beta": FastA3C.beta}
    if not network:
        parts |= {"optimizer": "adam"} if "betas" in group else {}
        lacking, unknown = ["model", *["optimizer"] * (not parts)], [*unknown, "phi"]
    if algorithm == "dqn":
        parts, unknown = parts | _of_the_replay(save.parent / "replay"), [*unknown, "exploration"]
    _logger.warning(
        "%s does not record its %s. If it was not the default, give it with --set, or with "
        "--max-episode-len.",
        save,
        ", ".join([*unknown, "env's time limit"]),
    )
    return parts, lacking


def _of_the_replay(folder: Path) -> Config:
    parts: Config = {}
    for path in [*sorted(folder.glob("transitions-*.npz"))[:1], folder / "state.npz"]:
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as file:
            parts["num_steps"] = json.loads(file.read("header.json"))["layout"]["num_steps"]
            parts["prioritized"] = "state/priorities.npy" in file.namelist()
    return parts


def _schedule(
    algorithm: str | None, manifest: dict[str, Any], last: Any, parts: Config, save: Path
) -> Config:
    """A rate that was falling in a line to 0 goes on so. Other hooks are the user's to name."""
    run = manifest.get("run")
    if not run or last is None:
        return {}
    first = run.get("given", {}).get("optimizer/0/lr", parts.get("lr", last))
    remaining = 1 - manifest["step"] / run["settings"]["steps"]
    is_falling = last < first and math.isclose(last / first, remaining, abs_tol=0.02)
    changed = [*run["set_by_hooks"], *["lr"] * (last != first)]
    if is_falling:
        preset = PRESETS.get(parts["preset"], {}).get(algorithm or "", Preset())
        changed = sorted(set(changed) - {"lr", *preset.falling})
    if changed:
        _logger.warning(
            "Hooks changed the %s of %s. To go on changing that, name them with --hook.",
            " and ".join(changed),
            save,
        )
    return {"anneal": is_falling, "lr": first}


def _optimizer_group(save: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, LookupError):  # Weights alone can still be played.
        (group,) = read_state(save / "optimizer.pt")["param_groups"]
        return dict(group)
    return {}
