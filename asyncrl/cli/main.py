"""Run a command, and turn whatever goes wrong into a message."""

import importlib
import logging
import os
import re
import shlex
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from asyncrl.cli.flags import read_flags
from asyncrl.credentials import hide, hide_in_command, secrets_in
from asyncrl.errors import WorkerError
from asyncrl.trust import UNNAMED, UntrustedError

_MODULES = {"train": "train", "resume": "train", "eval": "evaluate"}
_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<",
)
_EXPLAINED = (ValueError, TypeError, ImportError, OSError, FloatingPointError)
_FRAME = re.compile(r'^  File "(.*)", line \d+, in .*\n(?:    .*\n)*', re.M)


def main(argv: Sequence[str] | None = None) -> None:
    args = read_flags(argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    try:
        module = importlib.import_module(
            f"{__package__}.{_MODULES.get(args.command, args.command)}"
        )
        getattr(module, f"run_{args.command}")(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if args.traceback:
            raise
        if isinstance(error, UntrustedError):
            again = ["asyncrl", *(sys.argv[1:] if argv is None else argv), *error.flags]
            command = shlex.join(hide_in_command(again))
            sys.exit(f"error: {error.wish} {UNNAMED} If you trust it, name it:\n  {command}")
        sys.exit(hide(explain(error), secrets_in(dict(vars(args).get("env_args", ())))))


def explain(error: Exception) -> str:
    """With the lines of the user's own code that led to it, if any did."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    named = "".join(traceback.format_exception_only(error)).rstrip()
    if own or isinstance(error, SyntaxError):
        return f"error: Your code failed:\n{''.join(traceback.format_list(own))}{named}"
    if isinstance(error, WorkerError):  # Its message holds the worker's traceback.
        shown = _FRAME.sub(lambda x: "" if x[1].startswith(_LIBRARIES) else x[0], str(error))
        return "error: " + shown.replace("\nTraceback (most recent call last):\n", "")
    if isinstance(error, _EXPLAINED) or type(error).__module__ == "gymnasium.error":
        return f"error: {error}"
    return f"error: {named}\nAdd --traceback to see where."
