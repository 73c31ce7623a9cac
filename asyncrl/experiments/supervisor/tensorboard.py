"""A run's log for TensorBoard, which may fail without harm to the run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.checks import import_extra


class TensorBoard:
    """Does nothing until it is opened."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._writer: Any = None

    def open(self, folder: Path, first_new_step: int) -> None:
        writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._writer = writer(str(folder), purge_step=first_new_step)

    def write(self, step: int, **groups: Mapping[str, float]) -> None:
        for group, values in groups.items():
            for name, value in values.items():
                self._use("add_scalar", f"{group}/{name}", value, step)
        self._use("flush")

    def close(self) -> None:
        self._use("close")
        self._writer = None

    def _use(self, method: str, *args: Any) -> None:
        if self._writer is not None:
            try:
                getattr(self._writer, method)(*args)
            except OSError as error:
                self._logger.warning("TensorBoard logging has stopped: %s", error)
                self._writer = None
