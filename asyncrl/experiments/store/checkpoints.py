"""A checkpoint: a saved agent, plus what its run needs in order to go on."""

import dataclasses
import hashlib
import logging
import math
from pathlib import Path
from typing import Any

from asyncrl.experiments.shared.messages import Files
from asyncrl.experiments.store.scoreboard import Evaluation
from asyncrl.storage.folders import locate_folder
from asyncrl.storage.saved_agent import (
    MANIFEST,
    NewerFormatError,
    encode_json,
    numbered_saves,
    read_manifest,
)

SCORES = "scores.txt"
_CALLBACKS = "callbacks.pt"


@dataclasses.dataclass(kw_only=True)
class RunState:
    step: int = 0
    episodes: int = 0
    elapsed: float = 0.0
    cpu_seconds: float = 0.0  # NaN if any part of the run did not count them.
    best_score: float | None = None
    scores: str = ""
    callbacks: bytes = b""
    set_by_hooks: dict[str, Any] = dataclasses.field(default_factory=dict)
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # Before any hook ran.
    pending: list[Evaluation] = dataclasses.field(default_factory=list)


def encode_checkpoint(agent_files: Files, manifest: dict[str, Any], state: RunState) -> Files:
    """The folder's files. `manifest` is the agent's, and may hold a "run" section already."""
    files = {**agent_files, SCORES: state.scores.encode()}
    if state.callbacks:
        files[_CALLBACKS] = state.callbacks
    for evaluation in state.pending:
        files |= {_prefix(evaluation.step) + name: x for name, x in evaluation.files.items()}
    run = {
        **manifest.get("run", {}),
        "episodes": state.episodes,
        "elapsed": state.elapsed,
        "cpu_seconds": None if math.isnan(state.cpu_seconds) else state.cpu_seconds,
        "best_score": state.best_score,
        "set_by_hooks": state.set_by_hooks,
        "given": state.given,
        "pending": [[x.step, x.episodes, x.elapsed] for x in state.pending],
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    return {**files, MANIFEST: encode_json({**manifest, "step": state.step, "run": run})}


def read_save(folder: Path) -> Files:
    """The files of a save. Raises ValueError unless each is as it was written."""
    manifest = read_manifest(folder)
    try:
        names = [MANIFEST, *manifest["run"]["sha256"]]
        files = {name: (folder / Path(name).name).read_bytes() for name in names}
    except (KeyError, TypeError) as error:
        raise ValueError(f"{folder} has no {MANIFEST} that describes a run.") from error
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}.") from error
    verify_save(manifest, files, folder)
    return files


def verify_save(manifest: dict[str, Any], files: Files, folder: Path) -> None:
    for name, digest in manifest["run"]["sha256"].items():
        if name not in files or hashlib.sha256(files[name]).hexdigest() != digest:
            raise ValueError(f"{folder / name} is damaged.")


def read_checkpoint(folder: Path) -> RunState:
    """Raises ValueError unless every file is as it was written."""
    files, manifest = read_save(folder), read_manifest(folder)
    try:
        run = manifest["run"]
        pending = [
            Evaluation(step, episodes, elapsed, _without_prefix(files, _prefix(step)))
            for step, episodes, elapsed in run["pending"]
        ]
        return RunState(
            step=int(manifest["step"]),
            episodes=int(run["episodes"]),
            elapsed=float(run["elapsed"]),
            cpu_seconds=math.nan if run.get("cpu_seconds") is None else float(run["cpu_seconds"]),
            best_score=run["best_score"],
            scores=files[SCORES].decode(),
            callbacks=files.get(_CALLBACKS, b""),
            set_by_hooks=dict(run["set_by_hooks"]),
            given=dict(run.get("given", {})),
            pending=pending,
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{folder} has no {MANIFEST} that describes a run.") from error


def newest_checkpoint(outdir: Path, logger: logging.Logger) -> tuple[Path, RunState] | None:
    """The newest whole checkpoint, or None if none was ever written."""
    folders = [path for _, path in numbered_saves(outdir)]
    if (successful := locate_folder(outdir / "successful")).exists():
        folders.append(successful)
    problems = []
    for folder in sorted(folders, key=_age, reverse=True):
        try:
            return folder, read_checkpoint(folder)
        except NewerFormatError:
            raise
        except ValueError as problem:
            logger.warning("Skipping a checkpoint: %s", problem)
            problems.append(problem)
    if problems:
        raise ValueError(
            f"No checkpoint in {outdir} is whole. {problems[0]} "
            "Load what can be loaded with agent.load, and pass step_offset instead of resume."
        )
    return None


def _age(folder: Path) -> tuple[int, float]:
    """Sorts checkpoints from old to new. Unreadable ones come last, so that they are reported."""
    try:
        manifest = read_manifest(folder)
        return int(manifest["step"]), float(manifest["run"]["elapsed"])
    except (ValueError, KeyError, TypeError):
        return 2**63, 0.0


def _prefix(step: int) -> str:
    return f"pending-{step}-"


def _without_prefix(files: Files, prefix: str) -> Files:
    return {name.removeprefix(prefix): x for name, x in files.items() if name.startswith(prefix)}
