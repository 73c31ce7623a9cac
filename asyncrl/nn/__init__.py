"""Network parts."""

from asyncrl.nn.branched import Branched
from asyncrl.nn.concat import ConcatObsAndAction
from asyncrl.nn.input_normalization import (
    FrameNormalization,
    InputNormalization,
    RunningNormalization,
)
from asyncrl.nn.noisy import FactorizedNoisyLinear, to_factorized_noisy
from asyncrl.nn.recurrent import Recurrent, RecurrentSequential

__all__ = [
    "Branched",
    "ConcatObsAndAction",
    "FactorizedNoisyLinear",
    "FrameNormalization",
    "InputNormalization",
    "Recurrent",
    "RecurrentSequential",
    "RunningNormalization",
    "to_factorized_noisy",
]
