"""Errors that callers may want to catch."""


class WorkerError(RuntimeError):
    """A worker raised or died. The message names it, with its traceback or signal."""


class MisfitError(ValueError):
    """An agent does not go with an env, or with a save."""
