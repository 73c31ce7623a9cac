"""A new folder for a run, with a record of how it was started."""

import dataclasses
import datetime
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.credentials import hide, hide_in_command, secrets_in
from asyncrl.storage.folders import PathLike, check_writable, replace_files
from asyncrl.storage.saved_agent import encode_json
from asyncrl.typed import convert

# No diff, since uncommitted lines may hold a key in any form.
_GIT_RECORDS = {
    "git-head.txt": ["rev-parse", "HEAD"],
    "git-status.txt": ["status"],
    "git-log.txt": ["log", "--max-count=20"],
}


def prepare_output_dir(
    args: Any,
    basedir: PathLike | None = None,
    exp_id: str | None = None,
    argv: Sequence[str] | None = None,
    time_format: str = "%Y%m%dT%H%M%S.%f",
    make_backup: bool = True,
) -> str:
    """Make `basedir/<timestamp>`, or `basedir/exp_id`, and return its path.

    It gets args.txt, command.txt, start.txt and, inside a git checkout, git-*.txt.
    Passwords, tokens and keys are hidden, and environment variables are never recorded.

    Args:
        args: A dict, dataclass or argparse namespace.
        basedir: Defaults to the working directory.
        make_backup: If `basedir/exp_id` has contents, copy it aside first.
    """
    make_backup = convert("make_backup", make_backup, bool)
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        args = dataclasses.asdict(args)
    settings = args if isinstance(args, Mapping) else vars(args)
    now, base = datetime.datetime.now(), Path(basedir or ".").expanduser()
    stamp = now.strftime(time_format)
    check_writable(base / (exp_id or stamp))
    secrets = secrets_in(settings)
    command = hide_in_command(sys.argv if argv is None else argv, secrets)
    files = {
        "args.txt": encode_json(settings),
        "command.txt": shlex.join(command).encode(errors="replace"),
        "start.txt": now.isoformat().encode(),
        **{name: hide(text, secrets).encode() for name, text in _git_records().items()},
    }
    folder = base / exp_id if exp_id else _make_new_folder(base, stamp)
    if make_backup and folder.exists() and any(folder.iterdir()):
        backup = _make_new_folder(folder.parent, f"{folder.name}.{stamp}.backup")
        shutil.copytree(folder, backup, dirs_exist_ok=True)
    replace_files(folder, files)
    return str(folder)


def _make_new_folder(base: Path, name: str) -> Path:
    folder, copies = base / name, 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            copies += 1
            folder = base / f"{name}-{copies}"


def _git_records() -> dict[str, str]:
    try:
        return {
            name: subprocess.run(
                ["git", *words], capture_output=True, check=True, timeout=10
            ).stdout.decode(errors="replace")
            for name, words in _GIT_RECORDS.items()
        }
    except (OSError, subprocess.SubprocessError):
        return {}
