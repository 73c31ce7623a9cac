"""Errors that callers may want to catch, and the words for any error."""

import os
import re
import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    f"{Path(__file__).parent}{os.sep}",
    "<",
)
_EXPLAINED = (ValueError, TypeError, ImportError, OSError, FloatingPointError)
_FRAME = re.compile(r'^  File "(.*)", line \d+, in .*\n(?:    .*\n)*', re.M)


class WorkerError(RuntimeError):
    """A worker raised or died. The message names it, with its traceback or signal."""


class MisfitError(ValueError):
    """An agent does not go with an env, or with a save."""


def explain(error: Exception, otherwise: str = "Add --traceback to see where.") -> str:
    """With the lines of the user's own code that led to it, if any did."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    named = "".join(traceback.format_exception_only(error)).rstrip()
    if own or isinstance(error, SyntaxError):
        return f"Your code failed:\n{''.join(traceback.format_list(own))}{named}"
    if isinstance(error, WorkerError):  # Its message holds the worker's traceback.
        shown = _FRAME.sub(lambda x: "" if x[1].startswith(_LIBRARIES) else x[0], str(error))
        return shown.replace("\nTraceback (most recent call last):\n", "")
    if isinstance(error, _EXPLAINED) or type(error).__module__ == "gymnasium.error":
        return str(error)
    return f"{named}\n{otherwise}"
