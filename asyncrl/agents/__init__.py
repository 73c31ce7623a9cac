"""Learning algorithms, one to a file."""

from asyncrl.agents import a3c
from asyncrl.agents._agent import Agent
from asyncrl.agents.a3c import A3C

__all__ = ["A3C", "Agent", "a3c"]
