"""Network parts."""

from asyncrl.nn._branched import Branched
from asyncrl.nn._concat import ConcatObsAndAction
from asyncrl.nn._input_normalization import InputNormalization, RunningNormalization
from asyncrl.nn._noisy import FactorizedNoisyLinear, to_factorized_noisy
from asyncrl.nn._recurrent import Recurrent, RecurrentSequential

__all__ = [
    "Branched",
    "ConcatObsAndAction",
    "FactorizedNoisyLinear",
    "InputNormalization",
    "Recurrent",
    "RecurrentSequential",
    "RunningNormalization",
    "to_factorized_noisy",
]
