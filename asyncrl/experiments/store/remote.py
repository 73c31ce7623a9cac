"""A run's folder on any store that fsspec can reach. docs/formats.md describes its layout."""

import contextlib
import functools
import json
import multiprocessing
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar

from asyncrl.checks import import_extra
from asyncrl.credentials import HIDDEN, hide, secrets_in
from asyncrl.experiments.shared.messages import Files
from asyncrl.experiments.shared.signals import exit_with_parent
from asyncrl.storage.saved_agent import MANIFEST

_T = TypeVar("_T")
SECONDS_TO_ANSWER = 20
_TRIES = 3
_SAVE = re.compile(r"(\d+)_(checkpoint|except|finish|best|successful)")


class Save(NamedTuple):
    step: int
    kind: str
    manifest: dict[str, Any]

    @property
    def name(self) -> str:
        """Stores cannot rename atomically, so each best gets a name of its own."""
        return f"{self.step}_{self.kind}"


class Listing(NamedTuple):
    saves: dict[str, Save]  # The whole ones by name, oldest first.
    replay: dict[str, int]  # The size of each file, by its path within the run's folder.


class _NoSuchBucketError(ValueError):
    pass


class Remote:
    """It connects at its first use, since the client of a store may start threads.

    Args:
        forks: Whether this process will fork workers.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], forks: bool = sys.platform == "linux"
    ) -> None:
        if HIDDEN in url:
            raise ValueError(f"The password in {url} was not saved; give the whole URL again.")
        self._url, self._options, self._forks = url, dict(options), forks
        self._secrets = secrets_in([url, options])
        self.name: str = hide(url)
        self._fsspec = import_extra("fsspec", "s3")
        try:
            for link in url.split("::") if "://" in url else ():
                self._fsspec.get_filesystem_class(link.partition("://")[0])
        except ImportError as error:
            raise ImportError(
                f'{error}. For S3, run pip install ".[s3]" in the checkout.'
            ) from error
        except ValueError as error:
            raise ValueError(
                f"mirror cannot be used: {self.describe(error)}. Give a URL such as s3://a/b."
            ) from None

    def describe(self, error: BaseException) -> str:
        """The error's message, without the credentials that a client may have put in it."""
        return hide(str(error) or type(error).__name__, self._secrets).rstrip(".")

    def ask(self, action: Callable[[], _T], seconds: float | None) -> _T:
        """Call `action` with retries, in a process or a thread that can be given up on.

        A process also takes the client's threads with it, which would be unsafe beside the forks
        that start the workers.
        """
        receiver, sender = multiprocessing.Pipe(duplex=False)

        def answer() -> None:
            if self._forks:
                exit_with_parent()
            with contextlib.suppress(OSError, KeyboardInterrupt):  # The caller has given up.
                sender.send(self._attempt(action))

        kind = multiprocessing.get_context("fork").Process if self._forks else threading.Thread
        helper: Any = kind(target=answer, daemon=True)
        helper.start()
        try:
            if self._forks:
                sender.close()
            outcome = receiver.recv() if receiver.poll(seconds) else f"no answer in {seconds} s"
        except EOFError:
            outcome = "the process that read it was killed"
        finally:
            receiver.close()
            if self._forks:
                helper.kill()
                helper.join()
        if isinstance(outcome, str):
            raise OSError(f"The mirror {self.name} cannot be read: {outcome}")
        if isinstance(outcome, _NoSuchBucketError):
            raise outcome
        return outcome

    def _attempt(self, action: Callable[[], _T]) -> _T | _NoSuchBucketError | str:
        for attempt in range(_TRIES):
            time.sleep(0.2 * attempt)
            try:
                return action()
            except _NoSuchBucketError as error:
                return error
            except Exception as error:  # Each store has exception types of its own.
                failure = self.describe(error)
        return failure

    def list(self) -> Listing:
        """Raises unless the store answers. fsspec's `glob` and `find` would hide that."""
        self._store.invalidate_cache()
        self._require_bucket()
        saves, entries = [], self._entries("")
        for match in filter(None, map(_SAVE.fullmatch, entries)):
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # Cut short.
                manifest = json.loads(self.read(f"{match[0]}/{MANIFEST}"))
                saves.append(Save(int(match[1]), match[2], manifest))
        members = self._entries("members") if "members" in entries else {}
        replay = {
            f"{folder}/{name}": entry["size"]
            for folder in ["replay", *(f"members/{member}/replay" for member in members)]
            for name, entry in self._entries(folder).items()
            if name.endswith(".npz")
        }
        return Listing({x.name: x for x in sorted(saves, key=lambda x: x.step)}, replay)

    def read(self, path: str) -> bytes:
        return self._store.cat_file(self._path(path))

    def read_if_present(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def read_save(self, name: str) -> Files:
        files = [file for file, entry in self._entries(name).items() if entry["type"] == "file"]
        return {file: self.read(f"{name}/{file}") for file in files}

    def write(self, path: str, content: bytes) -> None:
        self._require_bucket()  # Otherwise `makedirs` would create it.
        self._store.makedirs(self._path(path).rpartition("/")[0], exist_ok=True)
        self._store.pipe_file(self._path(path), content)

    def write_save(self, name: str, files: Files) -> None:
        """The manifest goes last, and shows that the save is whole."""
        self.remove(f"{name}/{MANIFEST}")
        for file in sorted(files, key=lambda file: file == MANIFEST):
            self.write(f"{name}/{file}", files[file])

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._store.rm_file(self._path(path))

    def remove_save(self, name: str) -> None:
        self.remove(f"{name}/{MANIFEST}")
        with contextlib.suppress(FileNotFoundError):
            self._store.rm(self._path(name), recursive=True)

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        return self._fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **self._options)

    @property
    def _store(self) -> Any:
        return self._connection[0]

    def _path(self, path: str) -> str:
        return f"{self._connection[1].rstrip('/')}/{path}".rstrip("/")

    def _entries(self, folder: str) -> dict[str, dict[str, Any]]:
        try:
            entries = self._store.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        named = {PurePosixPath(entry["name"]).name: entry for entry in entries}
        return {name: x for name, x in named.items() if re.fullmatch(r"[^.\\:][^\\:]*", name)}

    def _require_bucket(self) -> None:
        bucket = self._path("").partition("/")[0]  # Empty where paths start with a slash.
        try:
            if bucket and ":" not in bucket:
                with contextlib.suppress(PermissionError):  # A key may cover one prefix only.
                    self._store.info(bucket)
        except FileNotFoundError:
            raise _NoSuchBucketError(
                f"mirror is {self.name}, but there is no bucket {bucket!r}. Correct its name, or "
                "create it."
            ) from None
