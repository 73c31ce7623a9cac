"""Run a command, and turn whatever goes wrong into a message."""

import importlib
import logging
import os
import shlex
import sys
from collections.abc import Sequence

from asyncrl.cli.flags import read_flags
from asyncrl.credentials import hide, hide_in_command, secrets_in
from asyncrl.errors import explain
from asyncrl.trust import UNNAMED, UntrustedError

_MODULES = {"train": "train", "resume": "train", "eval": "evaluate", "tune": "study"}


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
        secrets = secrets_in(dict(vars(args).get("env_args", ())))
        sys.exit(f"error: {hide(explain(error), secrets)}")
