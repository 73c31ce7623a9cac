"""What the command lines of the Gymnasium scripts share."""

import argparse
import sys
from collections.abc import Callable

import gymnasium as gym

from asyncrl import WorkerError


def count(text: str) -> int:
    """Reads 1000000, 1_000_000 and 1e6 alike."""
    if not (float(text) >= 1 and float(text).is_integer()):
        raise argparse.ArgumentTypeError(f"got {text!r}; use a whole number of 1 or more")
    return int(float(text))


def exit_cleanly(main: Callable[[], None]) -> None:
    """Show bad input and failures as a message, not as a traceback."""
    try:
        main()
    except (ValueError, ImportError, OSError, WorkerError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
