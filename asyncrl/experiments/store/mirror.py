"""Keep a remote copy of a run up to date, and fetch it to resume."""

import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from asyncrl.credentials import hide
from asyncrl.experiments.shared.signals import Signals
from asyncrl.experiments.store.checkpoints import read_save, verify_save
from asyncrl.experiments.store.remote import SECONDS_TO_ANSWER, Listing, Remote, Save
from asyncrl.storage.folders import locate_folder, replace_file, replace_folder
from asyncrl.storage.saved_agent import MANIFEST, encode_json, numbered_saves

_BY_SCORE = ("best", "successful")
_RECORDS = ("args.txt", "command.txt", "run.toml", "mlflow-run.txt")
_LOGS = ("episodes.csv", "progress.csv")
_SECONDS_AT_END = 120
_SECONDS_AFTER_SIGNAL = 4
_SECONDS_BETWEEN_LOOKS = 5  # For new replay files.
_TRIES = 3


class Mirror:
    """Uploads in a background thread, so that nothing the store does can stop training.

    Args:
        keep: How many checkpoints to keep on the store.
    """

    def __init__(self, remote: Remote, outdir: Path, keep: int, logger: logging.Logger) -> None:
        self._remote, self._outdir, self._keep, self._logger = remote, outdir, keep, logger
        self._listing: Listing | None = None  # Nothing is uploaded without one.
        self._foreign: list[Save] = []  # Saves that this run did not start from. They stay.
        self._replay_times: dict[str, int] = {}
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="asyncrl-mirror", daemon=True)
        self._closing = self._abandoned = self._is_current = False

    def open(self, resume: bool) -> bool:
        """List the store, and with `resume` fetch what is ahead. Returns whether it holds a run."""
        try:
            listing = self._remote.ask(self._remote.list, SECONDS_TO_ANSWER)
        except OSError as error:
            if _last_step(self._newest_local_saves()) < 0:
                raise OSError(
                    f"{error}. It may hold a run that {self._outdir} lacks, so training does not "
                    "start. Check the URL, the credentials and the network, and try again."
                ) from None
            self._logger.warning("%s. Going on from the saves in %s.", error, self._outdir)
            return False
        self._listing = listing
        if not resume:
            self._foreign = list(listing.saves.values())
        elif listing.saves:
            fetched, damaged = self._remote.ask(functools.partial(self._fetch, listing), None)
            for name in damaged:
                self._logger.warning("Skipping %s on the mirror: it is damaged.", name)
                del listing.saves[name]
            if damaged and _last_step(self._newest_local_saves()) < 0:
                raise ValueError(
                    f"No checkpoint on the mirror {self._remote.name} is whole. Restore one, or "
                    "give another URL to start again."
                )
            if fetched:
                self._logger.info("Fetched %s from the mirror.", ", ".join(fetched))
        return bool(listing.saves)

    def notify(self) -> None:
        """There is a new save. The first call starts the uploads."""
        self._changed.set()
        if self._thread.ident is None:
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
            self.close(signals)

    def close(self, signals: Signals) -> None:
        self._closing, start = True, time.monotonic()
        self.notify()
        while self._thread.is_alive() and not self._abandoned:
            timeout = _SECONDS_AFTER_SIGNAL if signals.stop else _SECONDS_AT_END
            if time.monotonic() - start > timeout:
                break
            self._thread.join(0.1)
        self._abandoned = True
        if not self._is_current:
            self._logger.warning(
                "The mirror lacks the latest files in %s. A resume uploads them.", self._outdir
            )

    def _fetch(self, listing: Listing) -> tuple[list[str], list[str]]:
        """Returns the names of the saves that were fetched, and of those that are damaged."""
        fetched: list[str] = []
        damaged: list[str] = []
        local = self._newest_local_saves()
        reached = _last_step(local)
        self._fetch_logs_and_replay(listing, _last_step(list(listing.saves.values())) > reached)
        for kinds in [("best",), ("successful",), ("checkpoint", "except", "finish")]:
            own = max((_rank(x) for x in local if x.kind in kinds), default=None)
            saves = [x for x in listing.saves.values() if x.kind in kinds]
            for save in sorted(saves, key=_rank, reverse=True):
                if own is not None and _rank(save) <= own:
                    break
                files = self._remote.read_save(save.name)
                try:
                    verify_save(save.manifest, files, Path(save.name))
                except ValueError:
                    damaged.append(save.name)
                    continue
                replace_folder(self._local_folder(save), files)
                fetched.append(save.name)
                break
        return fetched, damaged

    def _fetch_logs_and_replay(self, listing: Listing, is_ahead: bool) -> None:
        """These go before the saves, so that a fetch that is cut short is done again."""
        for name in (*_RECORDS, *_LOGS):
            is_wanted = is_ahead or not (self._outdir / name).exists()
            if is_wanted and (content := self._remote.read_if_present(name)):
                replace_file(self._outdir / name, content)
        local = self._local_replay()
        if listing.replay and (is_ahead or not local):
            for name in listing.replay:
                replace_file(self._outdir / name, self._remote.read(name))
            for name in local.keys() - listing.replay.keys():
                local[name].unlink()

    def _run(self) -> None:
        failures = tries_while_closing = 0
        local: list[Save] = []
        while not self._abandoned and tries_while_closing < _TRIES:
            is_last = self._closing
            try:
                if self._changed.is_set():
                    self._changed.clear()
                    local = self._newest_local_saves()
                is_done = not local or self._upload(local)
            except Exception as error:  # Each store has exception types of its own.
                if not failures:
                    cause = self._remote.describe(error)
                    self._logger.warning("Cannot upload to the mirror: %s. Will retry.", cause)
                failures, tries_while_closing = failures + 1, tries_while_closing + is_last
                retry_at = time.monotonic() + min(2**failures / 4, 60)
                while not self._closing and time.monotonic() < retry_at:
                    time.sleep(0.05)
                continue
            failures = 0
            if is_last and is_done:
                self._is_current = True
                return
            self._changed.wait(_SECONDS_BETWEEN_LOOKS)

    def _upload(self, local: list[Save]) -> bool:
        """Send what the store lacks. Returns False if a new save cut the replay's turn short."""
        if self._listing is None:
            self._listing = self._remote.list()
            # The run began without knowing of these. Those that it has itself are its own.
            listed = self._listing.saves.values()
            self._foreign = [x for x in listed if x != _read(self._local_folder(x))]
            if _last_step(self._foreign) >= _last_step(local):
                self._logger.warning(
                    "The mirror is further on than this run, at step %s. It gets no upload before "
                    "the run is past that, and a resume would go on from there.",
                    f"{_last_step(self._foreign):,}",
                )
        if self._foreign and _last_step(self._foreign) >= _last_step(local):
            return True
        if new := [x for x in local if self._is_wanted(x, self._listing)]:
            self._upload_logs()
        for save in sorted(new, key=lambda x: x.step, reverse=True):
            self._upload_save(save, self._listing.saves)
        return self._upload_replay(self._listing.replay)

    def _is_wanted(self, save: Save, listing: Listing) -> bool:
        rivals = [x for x in self._foreign if x.kind == save.kind]
        is_beaten = any(x.name == save.name or _rank(x) >= _rank(save) for x in rivals)
        return not is_beaten and listing.saves.get(save.name) != save

    def _upload_logs(self) -> None:
        for name in (*_RECORDS, *_LOGS):
            if (path := self._outdir / name).exists():
                content = path.read_bytes()
                if name in _RECORDS:  # Another program may have written them.
                    content = hide(content.decode(errors="replace")).encode()
                self._remote.write(name, content)

    def _upload_save(self, save: Save, saves: dict[str, Save]) -> None:
        try:
            files = read_save(self._local_folder(save))
            verify_save(save.manifest, files, Path(save.name))
        except ValueError:  # The run has replaced it since, and has called `notify`.
            return
        saves.pop(save.name, None)
        self._remote.write_save(save.name, files | {MANIFEST: encode_json(save.manifest)})
        saves[save.name] = save
        own = [x for x in saves.values() if x.kind == save.kind and x not in self._foreign]
        for old in own[: -{"checkpoint": self._keep, "best": 1}.get(save.kind, len(own))]:
            self._remote.remove_save(old.name)
            del saves[old.name]

    def _upload_replay(self, sizes: dict[str, int]) -> bool:
        local = self._local_replay()
        for name, path in local.items():
            if self._changed.is_set() or self._abandoned:
                return False
            try:
                status = path.stat()
                # Only state.npz is ever written again under its name.
                sent = self._replay_times.get(name, 0 if path.stem == "state" else None)
                if sizes.get(name) == status.st_size and sent in (None, status.st_mtime_ns):
                    continue
                content = path.read_bytes()
            except FileNotFoundError:  # It was evicted.
                continue
            self._remote.write(name, content)
            sizes[name], self._replay_times[name] = len(content), status.st_mtime_ns
        for name in sizes.keys() - local.keys() if local else ():
            self._remote.remove(name)
            del sizes[name]
            self._replay_times.pop(name, None)
        return True

    def _newest_local_saves(self) -> list[Save]:
        """The newest whole one of each kind."""
        newest: dict[str, Save] = {}
        numbered = [path for _, path in numbered_saves(self._outdir)]
        for folder in [*numbered, *(self._outdir / kind for kind in _BY_SCORE)]:
            if folder.name.rpartition("_")[2] not in newest and (save := _read(folder)):
                newest[save.kind] = save
        return list(newest.values())

    def _local_folder(self, save: Save) -> Path:
        return self._outdir / (save.kind if save.kind in _BY_SCORE else save.name)

    def _local_replay(self) -> dict[str, Path]:
        paths = [*self._outdir.glob("replay/*.npz"), *self._outdir.glob("members/*/replay/*.npz")]
        return {path.relative_to(self._outdir).as_posix(): path for path in paths}


def _read(folder: Path) -> Save | None:
    """None unless the folder holds a whole save."""
    try:
        manifest = hide(json.loads(read_save(locate_folder(folder))[MANIFEST]))
    except ValueError:
        return None
    return Save(manifest["step"], folder.name.rpartition("_")[2], manifest)


def _rank(save: Save) -> tuple[float, bool]:
    if save.kind in _BY_SCORE:
        return save.manifest["score"], False
    return save.step, save.kind == "finish"


def _last_step(saves: list[Save]) -> int:
    """The step that a resume from these saves would start at."""
    return max((save.step for save in saves if save.kind != "best"), default=-1)
