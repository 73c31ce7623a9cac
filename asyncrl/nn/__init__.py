"""Network parts."""

from asyncrl.nn._branched import Branched
from asyncrl.nn._concat import ConcatObsAndAction
from asyncrl.nn._input_normalization import InputNormalization, RunningNormalization
from asyncrl.nn._recurrent import Recurrent, RecurrentSequential

__all__ = [
    "Branched",
    "ConcatObsAndAction",
    "InputNormalization",
    "Recurrent",
    "RecurrentSequential",
    "RunningNormalization",
]
