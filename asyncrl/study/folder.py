"""A study's folder: study.json, and a run's folder for each ENV/VARIANT/seedN."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from asyncrl.config.toml_file import RUN_FILE, Config, decoded, encoded
from asyncrl.credentials import hide
from asyncrl.storage.folders import check_writable, replace_files
from asyncrl.study.plan import Combination, Settings, describe, nested, short

FORMAT = 1
STUDY_FILE, ERROR_FILE = "study.json", "failed.txt"
# These cannot change a result, so a study may go on with others.
FREE = {"checkpoint_seconds", "checkpoint_freq", "keep_checkpoints", "stall_timeout"}
FREE |= {"max_restarts", "tensorboard", "track", "mirror", "profile"}
_LONGEST_NAME = 80
_SAFE_PATH = re.compile(r"\w[^/\\]*/\w[^/\\]*")


@dataclasses.dataclass
class Entry:
    """A combination, as study.json has it. Its settings hold no credential."""

    folder: str
    name: str
    label: str
    varied: list[str]
    settings: Settings
    seeds: list[int]

    @property
    def family(self) -> tuple[str, str, str]:
        """Entries of one family may differ only in what their labels show."""
        return self.name, self.settings["algorithm"], self.settings["env"]


class PlannedRun(NamedTuple):
    """Attributes:
    variant: The label of its combination, such as "a3c lr=0.001".
    error: Why it failed, if it did.
    config: The settings that the user chose, with no defaults filled in.
    """

    folder: Path
    env: str
    variant: str
    seed: int
    error: str | None
    config: Config


def planned_runs(folder: Path) -> list[PlannedRun]:
    """Every run that was ever planned there. Its folder may not exist yet."""
    runs = []
    for entry in read_entries(folder):
        config = nested({key: decoded(key, x) for key, x in entry.settings.items()})
        for seed in entry.seeds:
            path = run_folder(folder, entry, seed) / ERROR_FILE
            error = path.read_text("utf-8", "replace").strip() if path.is_file() else None
            whole = config | {"seed": seed}
            runs.append(PlannedRun(path.parent, config["env"], entry.label, seed, error, whole))
    return runs


def run_folder(study: Path, entry: Entry, seed: int) -> Path:
    return study / entry.folder / f"seed{seed}"


def read_entries(folder: Path) -> list[Entry]:
    if not (path := folder / STUDY_FILE).is_file():
        return []
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) <= FORMAT:
            entries = [Entry(**x) for x in fields["combinations"]]
            for entry in entries:
                is_whole = entry.family and all(type(x) is int for x in entry.seeds)
                if not (is_whole and _SAFE_PATH.fullmatch(entry.folder)):
                    raise ValueError(entry.folder)
            return entries
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged. Restore it, or choose another folder.") from error
    raise ValueError(f"{path} has format {version}, newer than {FORMAT}; upgrade asyncrl.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when the study's last process has ended."""
    check_writable(folder)
    if (folder / RUN_FILE).exists():
        raise ValueError(f"{folder} holds a run of its own; choose another outdir.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise ValueError(
            f"Another study is using {folder}. Wait for it, or choose another outdir."
        ) from None
    try:
        yield
    finally:
        lock.release()


class Ledger:
    """Gives each combination a folder: the one that it had before, or else a new one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries = {_identity(x): x for x in read_entries(folder)}
        self._taken = {x.folder.lower() for x in self._entries.values()}
        self._envs = {x.settings["env"]: x.folder.split("/")[0] for x in self._entries.values()}
        self._older: dict[Any, dict[Any, list[Entry]]] = {}
        for entry in self._entries.values():
            self._older.setdefault(entry.family, {}).setdefault(tuple(entry.varied), []).append(
                entry
            )

    def add(self, combination: Combination, seeds: Sequence[int]) -> list[Path]:
        """Returns the folders of its runs. Nothing is written yet."""
        settings = storable_settings(combination.settings)
        new = Entry("", *combination[:3], settings, [])
        entry = self._entries.get(identity := _identity(new))
        if entry is None:
            self._require_no_change(new)
            new.folder = self._new_folder(new)
            entry = self._entries[identity] = new
        elif len(new.varied) > len(entry.varied):
            entry.label, entry.varied = new.label, new.varied
        known = set(entry.seeds)
        entry.seeds = sorted({*known, *seeds})
        folders = [run_folder(self.folder, entry, seed) for seed in seeds]
        for seed, folder in zip(seeds, folders, strict=True):
            if seed not in known and (folder / RUN_FILE).exists():
                raise ValueError(f"{folder} is no run of this study; move it, or change outdir.")
        return folders

    def write(self) -> None:
        fields = {"format": FORMAT, "combinations": list(map(vars, self._entries.values()))}
        replace_files(self.folder, {STUDY_FILE: json.dumps(fields, indent=1).encode() + b"\n"})

    def _require_no_change(self, new: Entry) -> None:
        """Entries that it would clash with are dropped, if none of their runs has begun."""
        older = self._older.get(new.family, {})
        for varied, entries in list(older.items()):
            shown = {*varied, *new.varied}
            if not (change := describe_change(entries[0].settings, new.settings, shown)):
                continue
            folders = (run_folder(self.folder, x, seed) for x in entries for seed in x.seeds)
            if any((folder / RUN_FILE).exists() for folder in folders):
                raise ValueError(
                    f"The runs in {self.folder / entries[0].folder} had {change}. Choose another "
                    "outdir or, to compare the two, vary that setting."
                )
            for entry in older.pop(varied):
                del self._entries[_identity(entry)]
                self._taken.remove(entry.folder.lower())

    def _new_folder(self, entry: Entry) -> str:
        if (env := entry.settings["env"]) not in self._envs:
            self._envs[env] = folder_name(env, {x.lower() for x in self._envs.values()})
        prefix = f"{self._envs[env]}/"
        name = prefix + folder_name(entry.label, self._taken, prefix, _identity(entry))
        self._taken.add(name.lower())
        return name


def folder_name(text: str, taken: Any = (), prefix: str = "", identity: str = "") -> str:
    """Safe on any system, and unlike those `taken` even where case is ignored."""
    name = re.sub(r"[^\w.,=+-]+", "-", text.replace(" ", ","), flags=re.ASCII)
    name = name[:_LONGEST_NAME].strip("-.,=+")
    is_reserved = re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.(json|toml)|", name, re.I)
    if is_reserved or (prefix + name).lower() in taken:
        digest = hashlib.sha256(ascii([text, identity]).encode()).hexdigest()[:10]
        return f"{digest}-{name}".rstrip("-")
    return name


def storable_settings(settings: Settings) -> Settings:
    """Those that decide a result, as JSON gives them back."""
    kept = {k: x for k, x in settings.items() if k not in FREE and (x is not None or "." in k)}
    hidden = {k: hide(x, name=k.rpartition(".")[2]) for k, x in kept.items()}
    return {key: encoded(value) for key, value in hidden.items()}


def describe_change(old: Settings, new: Settings, ignored: Any = ()) -> str:
    """As in "steps=1000, and now it is 2000". Empty if there is none."""
    for key in sorted({*old, *new} - set(ignored)):
        if _canonical([key in old, old.get(key)]) != _canonical([key in new, new.get(key)]):
            then, now = (
                describe(key, decoded(key, x[key])) if key in x else f"the default {short(key)}"
                for x in (old, new)
            )
            return f"{then}, not {now}"
    return ""


def _identity(entry: Entry) -> str:
    return _canonical([entry.name, entry.settings])


def _canonical(value: Any) -> str:
    """1e5 and 100000 are one value."""

    def number(text: str) -> float:
        return int(x) if (x := float(text)).is_integer() else x

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)
