"""Observations from the emulator's last two screens, whose maximum hides flicker."""

import math
from typing import Any

import cv2
import numpy as np

from asyncrl.kernels.jit import Bytes, Floats, Ints
from asyncrl.kernels.screen import pool_and_shrink, update_grey

FRAME_SIZE = 84


class ColourScreen:
    """Full-size RGB."""

    def __init__(self, ale: Any) -> None:
        self.shape: tuple[int, ...] = (*ale.getScreenDims(), 3)
        self._ale, self._screens = ale, np.zeros((2, *self.shape), np.uint8)

    def grab(self, slot: int) -> None:
        self._ale.getScreenRGB(self._screens[slot])

    def observation(self) -> Bytes:
        return self._screens.max(axis=0)


class SmallGreyScreen:
    """84x84 grey, equal to Gymnasium's, at a cost that follows how much of the screen moved."""

    shape: tuple[int, ...] = (FRAME_SIZE, FRAME_SIZE)

    def __init__(self, ale: Any) -> None:
        height, width = ale.getScreenDims()
        self._ale = ale
        self._colours = np.zeros((height, width), np.uint8)
        self._known = np.zeros((2, height, width), np.uint8)  # Colour 0 is black.
        self._greys = np.zeros((2, height, width), np.uint8)
        self._palette = np.array([0] + [-1] * 255, np.int64)
        self._dirty = np.zeros(height, np.uint8)
        self._taps = (*_area_taps(height), *_area_taps(width))
        self._narrow = np.zeros((height, FRAME_SIZE), np.float32)
        self._frame = np.zeros(self.shape, np.uint8)

    def grab(self, slot: int) -> None:
        colours, grey = self._colours, self._greys[slot]
        self._ale.getScreen(colours)
        if not update_grey(colours, self._known[slot], self._palette, grey, self._dirty):
            # The emulator does not expose its palette, so learn new colours from its conversion.
            self._ale.getScreenGrayscale(grey)
            self._palette[colours] = grey

    def observation(self) -> Bytes:
        pool_and_shrink(self._greys, self._dirty, *self._taps, self._narrow, self._frame)
        return self._frame.copy()


def shrink(screen: Bytes) -> Any:
    """Any RGB screen as 84x84 grey."""
    grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, SmallGreyScreen.shape, interpolation=cv2.INTER_AREA)


def _area_taps(size: int) -> tuple[Ints, Floats]:
    """For each output pixel, the source pixels that it covers, and the share of each."""
    span = size / FRAME_SIZE
    starts = np.arange(FRAME_SIZE)[:, None] * span
    taps = np.floor(starts).astype(np.int64) + np.arange(math.ceil(span) + 1)
    covered = np.minimum(taps + 1, starts + span) - np.maximum(taps, starts)
    weights = np.where(covered > 1e-3, covered / span, 0).astype(np.float32)
    used = weights.any(axis=0)
    return np.minimum(taps, size - 1)[:, used].copy("C"), weights[:, used].copy("C")
