"""Learning algorithms, one to a file."""

from asyncrl.agents import a3c, acer, async_q
from asyncrl.agents._agent import Agent
from asyncrl.agents.a3c import A3C
from asyncrl.agents.acer import ACER
from asyncrl.agents.async_q import NStepQ, OneStepQ, OneStepSarsa

__all__ = ["A3C", "ACER", "Agent", "NStepQ", "OneStepQ", "OneStepSarsa", "a3c", "acer", "async_q"]
