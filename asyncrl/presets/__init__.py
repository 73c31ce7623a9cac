"""Ready-made recipes: a network, an optimizer and settings that work together."""

from asyncrl.presets._fast_a3c import FastA3C
from asyncrl.presets._make_agent import ALGORITHMS, make_agent

__all__ = ["ALGORITHMS", "FastA3C", "make_agent"]
