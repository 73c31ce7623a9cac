"""Ready-made recipes: a network, an optimizer and settings that work together."""

from asyncrl.config.algorithms import ALGORITHMS
from asyncrl.presets.algorithms import make_agent
from asyncrl.presets.fast_a3c import FastA3C

__all__ = ["ALGORITHMS", "FastA3C", "make_agent"]
