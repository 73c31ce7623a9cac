"""Gymnasium wrappers. Three of the transforms are Gymnasium's own."""

from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward

from asyncrl.wrappers import atari_wrappers
from asyncrl.wrappers.monitor import Monitor
from asyncrl.wrappers.render import Render
from asyncrl.wrappers.repeat import ActionRepeat
from asyncrl.wrappers.saved_starts import SavedStarts
from asyncrl.wrappers.shaping import PotentialShaping
from asyncrl.wrappers.shield import Shield
from asyncrl.wrappers.simple import CastObservationToFloat32, ScaleReward, TransformInfo
from asyncrl.wrappers.start_steps import StartSteps
from asyncrl.wrappers.state_file import save_start_states

__all__ = [
    "ActionRepeat",
    "CastObservationToFloat32",
    "Monitor",
    "PotentialShaping",
    "Render",
    "SavedStarts",
    "ScaleReward",
    "Shield",
    "StartSteps",
    "TransformAction",
    "TransformInfo",
    "TransformObservation",
    "TransformReward",
    "atari_wrappers",
    "save_start_states",
]
