"""Optimizers whose state exists from construction, in shared memory."""

from asyncrl.optimizers.shared import SharedAdam, SharedRMSprop, SharedRMSpropEpsInsideSqrt

__all__ = ["SharedAdam", "SharedRMSprop", "SharedRMSpropEpsInsideSqrt"]
