"""Optimizers whose state exists from construction, in shared memory."""

from asyncrl.optimizers.shared import (
    SharedAdam,
    SharedRMSprop,
    SharedRMSpropDebiased,
    SharedRMSpropEpsInsideSqrt,
)

__all__ = ["SharedAdam", "SharedRMSprop", "SharedRMSpropDebiased", "SharedRMSpropEpsInsideSqrt"]
