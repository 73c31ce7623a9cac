"""A policy as one safetensors file, with its settings. docs/formats.md describes it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from gymnasium import spaces

import asyncrl
from asyncrl import observations
from asyncrl.config.toml_file import Config, checked, storable
from asyncrl.errors import MisfitError
from asyncrl.storage.folders import check_writable, replace_files
from asyncrl.storage.saved_agent import NewerFormatError, all_finite, encode_json

FORMAT = 2
_KEY = "asyncrl"
_MOST_INPUTS_A_WEIGHT = 64  # No network that asyncrl builds reads nearly so many.


class Spaces(NamedTuple):
    """As much of an env as a network is built from."""

    observation_space: Any
    action_space: Any

    def require_fit(self, env: Any) -> None:
        theirs = env.observation_space, env.action_space
        # Dicts are equal in any order, but a policy draws their parts in one.
        parts, own_parts = (list(observations.fields(x[1])) for x in (theirs, self))
        if (theirs[0].shape, parts) != (self.observation_space.shape, own_parts):
            raise MisfitError(
                f"The agent is for {self[0]} and {self[1]}, but this env has {theirs[0]} and "
                f"{theirs[1]}. Name the env that it learned on."
            )


class PolicyFile(NamedTuple):
    config: Config
    spaces: Spaces
    is_atari: bool
    weights: dict[str, torch.Tensor]
    deterministic: bool | None  # As `Agent.found_deterministic`.
    metadata: dict[str, Any]


def write_policy(path: Path, policy: PolicyFile) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file, such as {path / 'policy.safetensors'}.")
    if not all_finite(policy.weights):
        raise FloatingPointError("The weights hold NaN or infinity, so they were not saved.")
    check_writable(path.parent)
    header = {
        "format": FORMAT,
        "version": asyncrl.__version__,
        "settings": storable(policy.config),
        "deterministic": policy.deterministic,
        "metadata": policy.metadata,
        "atari": policy.is_atari,
        **{name: _space_to_json(space) for name, space in policy.spaces._asdict().items()},
    }
    weights = {k: x.clone(memory_format=torch.contiguous_format) for k, x in policy.weights.items()}
    content = safetensors.torch.save(weights, {_KEY: encode_json(header).decode()})
    replace_files(path.parent, {path.name: content})


def read_policy(path: Path) -> PolicyFile:
    if not path.exists():
        raise ValueError(f"There is no {path}; name a run's folder, or a policy file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_KEY])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT:
            raise NewerFormatError(
                f"{path} has format {header['format']}, newer than {FORMAT}; upgrade asyncrl."
            )
        declared = sum(_count_numbers(header[name]) for name in Spaces._fields)
        if declared > _MOST_INPUTS_A_WEIGHT * sum(x.numel() for x in weights.values()):
            raise ValueError("Its spaces are too large for its weights.")
        described = Spaces(*(_space_from_json(header[name]) for name in Spaces._fields))
        config = checked({**header["settings"], "format": header["format"]})
        if not all_finite(weights) or "algorithm" not in config:
            raise ValueError("It lacks a part.")
        found, metadata = header.get("deterministic"), dict(header.get("metadata", {}))
        return PolicyFile(config, described, bool(header["atari"]), weights, found, metadata)
    except NewerFormatError:
        raise
    except Exception as error:  # safetensors, JSON and Gymnasium report damage through many types.
        raise ValueError(
            f"Cannot read {path}: it is damaged, or is no file that Learner.save wrote."
        ) from error


def _space_to_json(space: Any) -> Any:
    match space:
        case spaces.Dict():
            return {"kind": "Dict", "spaces": [[k, _space_to_json(x)] for k, x in space.items()]}
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": list(map(_space_to_json, space))}
        case spaces.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.MultiDiscrete():
            arrays = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"kind": "MultiDiscrete", **arrays, "dtype": space.dtype.name}
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"kind": "Box", **bounds, "shape": space.shape, "dtype": space.dtype.name}


def _bound_to_json(bound: Any) -> list[Any]:
    """One number if all are alike. JSON has no infinity, so that is text."""
    numbers = bound.ravel()[: 1 if (bound == bound.flat[0]).all() else None].tolist()
    return [x if np.isfinite(x) else str(x) for x in numbers]


def _count_numbers(fields: Any) -> int:
    """In one member of a space that is yet to be built."""
    children = [x[1] if isinstance(x, list) else x for x in fields.get("spaces", [])]
    sizes = np.ravel(fields.get("shape", fields.get("n", []))).tolist()
    return abs(math.prod(sizes)) + sum(map(_count_numbers, children))


def _space_from_json(fields: Any) -> Any:
    match fields.pop("kind"):
        case "Dict":
            return spaces.Dict([(key, _space_from_json(x)) for key, x in fields["spaces"]])
        case "Tuple":
            return spaces.Tuple(list(map(_space_from_json, fields["spaces"])))
        case "Discrete" | "MultiBinary" | "MultiDiscrete" as kind:
            return getattr(spaces, kind)(**fields)
    shape, dtype = tuple(fields["shape"]), fields["dtype"]
    low, high = (np.resize(np.array(fields[name], dtype), shape) for name in ("low", "high"))
    return spaces.Box(low, high, shape, dtype)
