"""Write folders so that a crash leaves the old contents or the new, never a mixture."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_writable(folder: Path) -> None:
    """Raise if `folder` could not be created and written to. Creates nothing."""
    existing = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir():
        raise ValueError(f"Cannot write to {folder}: {existing} is no folder. Choose another path.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"Cannot write to {folder}: {existing} is read-only. Choose another path.")


def replace_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly `files`."""
    staged, old = _sibling(folder, "new"), _sibling(folder, "old")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        for name, content in files.items():
            _write_flushed(staged / name, content)
        _flush_folder(staged)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    _flush_folder(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def locate_folder(folder: Path) -> Path:
    """`folder`, or its old contents if a crash fell between `replace_folder`'s two renames."""
    if folder.exists() or not _sibling(folder, "old").exists():
        return folder
    return _sibling(folder, "old")


def remove_folder(folder: Path) -> None:
    """Remove a folder, so that it is never seen half gone."""
    hidden = _sibling(folder, "new")
    shutil.rmtree(hidden, ignore_errors=True)
    shutil.rmtree(folder.rename(hidden), ignore_errors=True)


def tidy(parent: Path) -> None:
    """Undo what a crash left of `replace_folder` calls inside `parent`."""
    for old in parent.glob(".*.asyncrl-old"):
        if not (folder := old.with_name(old.stem[1:])).exists():
            old.rename(folder)
    for leftover in [*parent.glob(".*.asyncrl-old"), *parent.glob(".*.asyncrl-new")]:
        shutil.rmtree(leftover, ignore_errors=True)


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put `files` into `folder`, each one whole, and leave its other contents alone."""
    if not folder.exists():
        replace_folder(folder, files)
        return
    staged = {folder / name: _sibling(folder / name, "new") for name in files}
    try:
        for path, temporary in staged.items():
            _write_flushed(temporary, files[path.name])
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)
    _flush_folder(folder)


def replace_file(path: PathLike, content: bytes) -> None:
    """Write one file, whole or not at all."""
    file = Path(path).expanduser().absolute()
    replace_files(file.parent, {file.name: content})


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.asyncrl-{suffix}")


def _write_flushed(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
