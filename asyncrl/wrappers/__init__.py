"""Gymnasium wrappers."""

from asyncrl.wrappers import atari_wrappers
from asyncrl.wrappers._monitor import Monitor
from asyncrl.wrappers._render import Render
from asyncrl.wrappers._simple import CastObservationToFloat32, ScaleReward

__all__ = ["CastObservationToFloat32", "Monitor", "Render", "ScaleReward", "atari_wrappers"]
