"""A NumPy .npz archive with a JSON header, and without pickles."""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.storage.saved_agent import NewerFormatError


def encode_archive(header: Mapping[str, Any], arrays: Iterable[tuple[str, NDArray[Any]]]) -> bytes:
    """Unlike `np.savez_compressed`, this holds one array at a time, and compresses quickly."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.json", json.dumps(header))
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return stream.getvalue()


@contextlib.contextmanager
def open_archive(source: Path | bytes, version: int, kind: str) -> Iterator[tuple[Any, Any]]:
    """A file's header and arrays. Any error in the block counts as damage to the file."""
    refusal = None
    try:
        opened = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with opened as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header.json"])
            if (found := header.get("kind", "episodes")) != kind:
                refusal = ValueError(f"{source!s} holds {found}, not {kind}; name another file.")
            elif header["format"] > version:
                refusal = NewerFormatError(
                    f"{source!s} has format {header['format']}, newer than {version}; "
                    "upgrade asyncrl."
                )
            else:
                yield header, archive
    except OSError as error:
        raise ValueError(f"Cannot read {source!s}: {error.strerror or error}.") from error
    except Exception as error:  # zipfile, zlib and NumPy report damage through many types.
        raise ValueError(f"Cannot read {source!s}: it is damaged, or holds no {kind}.") from error
    if refusal:
        raise refusal
