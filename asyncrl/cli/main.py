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
    args.words = ["asyncrl", *(sys.argv[1:] if argv is None else argv)]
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
            command = shlex.join(hide_in_command([*args.words, *error.flags]))
            sys.exit(f"error: {error.wish} {UNNAMED} If you trust it, name it:\n  {command}")
        secrets = secrets_in(dict(vars(args).get("env_args", ())))
        sys.exit(f"error: {hide(explain(error), secrets)}")
