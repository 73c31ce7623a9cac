"""Network parts that the compiled backend understands."""

from asyncrl.nn._branched import Branched
from asyncrl.nn._input_normalization import InputNormalization

__all__ = ["Branched", "InputNormalization"]
