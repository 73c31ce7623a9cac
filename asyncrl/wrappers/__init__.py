"""Gymnasium wrappers."""

from asyncrl.wrappers import atari_wrappers
from asyncrl.wrappers._monitor import Monitor
from asyncrl.wrappers._render import Render

__all__ = ["Monitor", "Render", "atari_wrappers"]
