"""A run's score: the mean of fresh games of its last weights, played once and then stored."""

import contextlib
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.episodes import Game, Player
from asyncrl.experiments.evaluation import play_afresh
from asyncrl.learner.experiment import Experiment
from asyncrl.learner.stored_settings import find_run, gathered
from asyncrl.storage.folders import replace_files
from asyncrl.storage.saved_agent import MANIFEST, numbered_saves, read_manifest
from asyncrl.utils.seeds import derive_seed, last_seed, separate_stream, set_random_seed

SCORE_FILE, FORMAT = "final.json", 1
_GAMES, _ATARI_GAMES = 100, 10
_TEST_GAMES = 1  # Keeps their seeds apart from any that the run trained or evaluated on.


def score_run(
    folder: Path,
    episodes: int | None = None,
    env: Any = None,
    env_args: Mapping[str, Any] | None = None,
    model: Any = None,
) -> float:
    """Raises whatever keeps the run from playing.

    Args:
        env, model: Each counts only if the run has no name for its own, or has this one.
        env_args: Only those count that the run did not store, as they are credentials.
    """
    if (score := stored_score(folder, episodes)) is not None:
        return score
    if (save := last_save(folder)) is None:
        raise ValueError(f"The run in {folder} has no save yet; resume it.")
    digest, config = _digest(save), find_run(save)[1]
    env = env if config.get("env", env) == env else None
    hidden = {k: x for k, x in (env_args or {}).items() if k in config.get("hidden_env_args", ())}
    own = gathered(config)["agent"].get("model")
    is_wanted = model and (model == own or "model" in config.get("python_only", ()))
    with separate_stream(0), contextlib.ExitStack() as restore:
        restore.callback(set_random_seed, last_seed())
        trained = Experiment.load(save, env, {"model": model} if is_wanted else {}, hidden)
        games = play_fresh_games(trained, episodes or usual_games(trained), seed_of(config, save))
    scores = [float(game.score) for game in games]
    if not all(map(math.isfinite, scores)):
        raise ValueError("A game had no finite score; look for NaN in the env's rewards.")
    if "env" in config:  # Or the next caller may name another.
        content = json.dumps({"format": FORMAT, "sha256": digest, "scores": scores})
        with contextlib.suppress(OSError):  # A read-only run is played each time.
            replace_files(folder, {SCORE_FILE: f"{content}\n".encode()})
    return math.fsum(scores) / len(scores)


def stored_score(folder: Path, episodes: int | None = None) -> float | None:
    """None unless it was played with the weights that are now the last."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError):
        stored, save = json.loads((folder / SCORE_FILE).read_bytes()), last_save(folder)
        scores = stored["scores"]
        is_current = save and (stored["format"], stored["sha256"]) == (FORMAT, _digest(save))
        if is_current and episodes in (None, len(scores)):
            return math.fsum(scores) / len(scores)
    return None


def last_save(folder: Path) -> Path | None:
    """A checkpoint may be of a later step than the evaluation that ended the run."""
    saves = [path for _, path in numbered_saves(folder)[:1]]
    saves += [folder / "successful"] * (folder / "successful").exists()
    return max(saves, key=lambda x: read_manifest(x).get("run", {}).get("elapsed", 0), default=None)


def is_finished(folder: Path) -> bool:
    save = last_save(folder)
    return save is not None and save.name.endswith(("_finish", "successful"))


def seed_of(config: Mapping[str, Any], save: Path | None) -> int | None:
    """A program's run has its seed only in its saves."""
    settings = read_manifest(save).get("run", {}).get("settings", {}) if save else {}
    return config.get("seed", settings.get("random_seeds", [None])[0])


def usual_games(trained: Experiment) -> int:
    return _ATARI_GAMES if trained.is_atari else _GAMES


def play_fresh_games(trained: Experiment, count: int, seed: int | None) -> list[Game]:
    with trained.make_env(test=True) as env:
        player = Player(env, max_episode_len=None, agent=trained.agent)
        return play_afresh(player, trained.agent, None, count, seed_games(seed))


def seed_games(seed: int | None) -> int:
    """Seed the agent's draws, and return the env's seed."""
    set_random_seed(seed or 0)
    return derive_seed(_TEST_GAMES, seed or 0)


def _digest(save: Path) -> str:
    """The manifest has the digest of each other file."""
    return hashlib.sha256((save / MANIFEST).read_bytes()).hexdigest()
