"""A saved agent: a folder of torch state dicts and a JSON manifest."""

import contextlib
import io
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from asyncrl.credentials import hide
from asyncrl.storage.folders import PathLike, locate_folder

FORMAT = 1
MANIFEST = "manifest.json"
_MANIFEST_TYPES: dict[str, tuple[Any, str]] = {
    "format": (int, "a whole number"),
    "score": (int | float | None, "a number or null"),
    "metadata": (dict, "an object"),
}
_LAST_SAVE = re.compile(r"(\d+)_(finish|except|checkpoint)")


class NewerFormatError(ValueError):
    """A later release wrote this."""


def encode_state(name: str, state: Mapping[str, Any]) -> bytes:
    """Serialise a state dict so that `torch.load(weights_only=True)` reads it."""
    buffer = io.BytesIO()
    torch.save(_plain(state, name), buffer)
    return buffer.getvalue()


def read_state(path: Path) -> dict[str, Any]:
    """Read a state dict without running any code from the file."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch reports damage through many exception types.
        cause: object = "it is truncated or damaged"
        if isinstance(error, OSError):
            cause = error.strerror
        elif isinstance(error, pickle.UnpicklingError):
            cause = "it is damaged, or holds more than tensors and plain values"
        raise ValueError(f"Cannot read {path}: {cause}. Load another save.") from error
    if not isinstance(state, dict):
        raise ValueError(f"Cannot read {path}: it holds no state dict. Load another save.")
    return state


def read_weights(folder: Path) -> dict[str, Any]:
    """The state dict of a saved agent's model."""
    if (folder / "model.pt").exists():
        return read_state(folder / "model.pt")
    try:
        return safetensors.torch.load_file(path := folder / "model.safetensors")
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Load another save.") from error


def encode_json(fields: Mapping[str, Any]) -> bytes:
    """JSON without any credentials."""

    def convert(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    plain = json.loads(json.dumps(fields, default=convert))
    return json.dumps(hide(plain), indent=2).encode() + b"\n"


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest. PFRL's saves have none, which reads as empty."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Restore or delete it.") from error
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT:
        raise NewerFormatError(
            f"{path} has format {version}, newer than {FORMAT}; upgrade asyncrl."
        )
    for key, (kind, wanted) in _MANIFEST_TYPES.items():
        value = manifest.get(key) if isinstance(manifest, dict) else manifest
        if not isinstance(manifest, dict) or not isinstance(value, kind):
            raise ValueError(f"{path} has {key} {value!r}, not {wanted}. Restore or delete it.")
    return manifest


def find_saved_agent(dirname: PathLike) -> Path:
    """`dirname` if it is a saved agent. For a run's folder: its best, or else its last save."""
    folder = locate_folder(Path(dirname).expanduser())
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; name a saved agent or a run's folder.")
    candidates = [folder, locate_folder(folder / "best"), folder / "successful"]
    for candidate in candidates + [path for _, path in numbered_saves(folder)]:
        if (candidate / "model.pt").exists() or (candidate / "model.safetensors").exists():
            return candidate
    runs = sorted(folder.glob("*/scores.txt"))
    example = f", such as {runs[-1].parent}" if runs else ""
    raise ValueError(f"{folder} holds no model.pt; name a saved agent or a run's folder{example}.")


def saved_metadata(dirname: PathLike) -> dict[str, Any]:
    """The `metadata` of a saved agent, or of a run's latest save, without loading an agent."""
    folder = find_saved_agent(dirname)
    for _, latest in numbered_saves(Path(dirname).expanduser()):
        with contextlib.suppress(ValueError):
            return read_manifest(latest).get("metadata", {})
    return read_manifest(folder).get("metadata", {})


def was_deterministic(manifest: Mapping[str, Any]) -> bool | None:
    """Whether these weights were evaluated on their likeliest actions. None: it is not known."""
    setting = manifest.get("settings", {}).get("act_deterministically")
    return manifest.get("deterministic") if setting is None else bool(setting)


def numbered_saves(outdir: Path) -> list[tuple[int, Path]]:
    """A run's `<step>_checkpoint`, `_except` and `_finish` folders, the latest step first."""
    matches = [(_LAST_SAVE.fullmatch(path.name), path) for path in outdir.glob("*_*")]
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def all_finite(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(all_finite, value))
    return not isinstance(value, torch.Tensor) or bool(value.isfinite().all())


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        copy = value.detach().clone(memory_format=torch.contiguous_format)
        if not all_finite(copy):
            raise FloatingPointError(f"{name} holds NaN or infinity, so it was not saved.")
        return copy
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"Cannot save {name}, a {type(value).__name__}; use tensors or plain values.")
