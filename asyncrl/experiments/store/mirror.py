"""A remote copy of a run's saves, on any store that fsspec can reach."""

import contextlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.checks import import_extra
from asyncrl.experiments.shared.messages import Files
from asyncrl.experiments.supervisor.signals import Signals
from asyncrl.storage.folders import locate_folder, replace_files, replace_folder
from asyncrl.storage.saved_agent import MANIFEST, numbered_saves, read_manifest

_T = TypeVar("_T")
# Stores cannot rename atomically. So each upload gets a new name, and its manifest goes last.
_SAVE = re.compile(r"(\d+)_(checkpoint|except|finish|best|successful)")
_SIDE_FILES = ("args.txt", "command.txt", "episodes.csv")
_SECONDS_TO_ANSWER = 20
_SECONDS_AT_END = 120
_SECONDS_AFTER_SIGNAL = 4
_TRIES = 3


class Mirror:
    """Uploads in a background thread. Nothing that the store does can stop training."""

    def __init__(
        self, url: str, options: Mapping[str, Any], outdir: Path, keep: int, logger: logging.Logger
    ) -> None:
        fsspec = import_extra("fsspec", "s3")
        try:
            self._store, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
        except ImportError as error:
            raise ImportError(
                f'{error}. For S3, run pip install ".[s3]" in the checkout.'
            ) from error
        except ValueError as error:
            raise ValueError(
                f"mirror cannot be used: {error}. Give a URL such as s3://a/b."
            ) from error
        self._root, self._outdir, self._keep, self._logger = root.rstrip("/"), outdir, keep, logger
        self._waiting: dict[str, tuple[str, Files]] = {}  # The newest save of each kind.
        self._ours: list[str] = []  # Only this run's own saves are ever deleted.
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closing = self._abandoned = False

    def holds_run(self) -> bool:
        return bool(self._list_saves())

    def fetch(self) -> None:
        """Take over the store's saves, and download whichever are ahead of the local ones."""
        self._ours = self._list_saves()
        for kind in ("best", "successful"):
            scores = {name: self._score(name) for name in self._ours if _kind(name) == kind}
            local = read_manifest(locate_folder(self._outdir / kind)).get("score")
            if scores and (local is None or max(scores.values()) > local):
                self._fetch_folder(max(scores, key=scores.__getitem__), kind)
        reached = max((step for step, _ in numbered_saves(self._outdir)), default=-1)
        resumable = [name for name in self._ours if _kind(name) not in ("best", "successful")]
        if ahead := [name for name in resumable if _step(name) > reached][-self._keep :]:
            side_files = self._retry(self._download, self._root, _SIDE_FILES)
            replace_files(self._outdir, side_files)
            for name in ahead:
                self._fetch_folder(name, name)
            self._logger.info("Fetched %s from the mirror.", ahead[-1])

    def _score(self, name: str) -> float:
        manifest = self._retry(self._store.cat_file, f"{self._root}/{name}/{MANIFEST}")
        return json.loads(manifest)["score"]

    def _fetch_folder(self, name: str, local_name: str) -> None:
        files = self._retry(self._download, f"{self._root}/{name}")
        replace_folder(self._outdir / local_name, files)

    def upload(self, name: str, step: int, files: Files) -> None:
        remote_name = name if _SAVE.fullmatch(name) else f"{step}_{name}"
        with self._changed:
            self._waiting[_kind(remote_name)] = remote_name, files
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="asyncrl-mirror", daemon=True)
            self._thread.start()

    @contextlib.contextmanager
    def uploading(self, signals: Signals) -> Iterator[None]:
        """At the end, wait a while for the last uploads: only briefly once a signal has come."""
        try:
            yield
        except KeyboardInterrupt:
            self._abandoned = True
            raise
        finally:
            self._close(signals)

    def _close(self, signals: Signals) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        start = time.monotonic()
        while self._thread and self._thread.is_alive() and not self._abandoned:
            patience = _SECONDS_AFTER_SIGNAL if signals.stop else _SECONDS_AT_END
            if time.monotonic() - start > patience:
                break
            self._thread.join(0.1)
        with self._changed:
            self._abandoned = True
            if self._waiting:
                names = ", ".join(name for name, _ in self._waiting.values())
                self._logger.warning("The mirror lacks %s, which stay in %s.", names, self._outdir)

    def _run(self) -> None:
        failures = tries_while_closing = 0
        while not self._abandoned and tries_while_closing < _TRIES:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                kind, save = next(iter(self._waiting.items()))
            try:
                self._put(*save)
            except Exception as error:  # Each store has exception types of its own.
                if not failures:
                    self._logger.warning("Cannot upload to the mirror: %s. Will retry.", error)
                failures, tries_while_closing = failures + 1, tries_while_closing + self._closing
                with self._changed:
                    self._changed.wait_for(lambda: self._closing, min(2**failures / 4, 60))
                continue
            failures = 0
            with self._changed:
                if (newest := self._waiting.pop(kind)) is not save:
                    self._waiting[kind] = newest  # To the back, so that other kinds get a turn.

    def _put(self, name: str, files: Files) -> None:
        folder = f"{self._root}/{name}"
        self._store.makedirs(folder, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self._store.rm_file(f"{folder}/{MANIFEST}")
        for file in sorted(files, key=lambda file: file == MANIFEST):
            self._store.pipe_file(f"{folder}/{file}", files[file])
        for file in _SIDE_FILES:
            if (self._outdir / file).exists():
                self._store.pipe_file(f"{self._root}/{file}", (self._outdir / file).read_bytes())
        self._ours = [*(other for other in self._ours if other != name), name]
        same_kind = [other for other in self._ours if _kind(other) == _kind(name)]
        keep = {"checkpoint": self._keep, "best": 1}.get(_kind(name), len(same_kind))
        for old in same_kind[:-keep]:
            self._ours.remove(old)
            with contextlib.suppress(FileNotFoundError):
                self._store.rm_file(f"{self._root}/{old}/{MANIFEST}")
                self._store.rm(f"{self._root}/{old}", recursive=True)

    def _list_saves(self) -> list[str]:
        """The whole saves on the store, oldest first. Empty if the store does not answer."""
        outcome: list[Any] = [TimeoutError(f"no answer in {_SECONDS_TO_ANSWER} s")]

        def look() -> None:
            try:
                outcome.append(self._retry(self._store.glob, f"{self._root}/*/{MANIFEST}"))
            except OSError as error:
                outcome.append(error)

        thread = threading.Thread(target=look, daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_ANSWER)
        if isinstance(found := outcome[-1], OSError):
            self._logger.warning("Going on without what the mirror may hold: %s", found)
            return []
        return sorted(filter(_SAVE.fullmatch, (path.split("/")[-2] for path in found)), key=_step)

    def _download(self, folder: str, only: tuple[str, ...] | None = None) -> Files:
        entries = self._store.ls(folder, detail=True)
        paths = {Path(x["name"]).name: x["name"] for x in entries if x["type"] == "file"}
        return {k: self._store.cat_file(x) for k, x in paths.items() if only is None or k in only}

    def _retry(self, action: Callable[..., _T], *args: Any) -> _T:
        for attempt in range(_TRIES):
            try:
                return action(*args)
            except Exception as error:
                failure = error
                time.sleep(0.2 * attempt)
        raise OSError(f"The mirror cannot be read: {failure}") from failure


def _kind(name: str) -> str:
    return name.partition("_")[2]


def _step(name: str) -> int:
    return int(name.partition("_")[0])
