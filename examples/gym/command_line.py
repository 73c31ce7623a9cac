"""What the command lines of the Gymnasium scripts share."""

import sys
from collections.abc import Callable

import gymnasium as gym

from asyncrl import WorkerError


def exit_cleanly(main: Callable[[], None]) -> None:
    """Show bad input and failures as a message, not as a traceback."""
    try:
        main()
    except (ValueError, TypeError, ImportError, OSError, WorkerError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
