"""Learning algorithms, one to a file."""

from asyncrl.agents import a3c, acer, async_q, dqn, impala, ppo
from asyncrl.agents.a3c import A3C
from asyncrl.agents.acer import ACER
from asyncrl.agents.agent import Agent
from asyncrl.agents.async_q import NStepQ, OneStepQ, OneStepSarsa
from asyncrl.agents.dqn import DQN, CategoricalDoubleDQN, CategoricalDQN, DoubleDQN
from asyncrl.agents.imitation import Imitation
from asyncrl.agents.impala import IMPALA
from asyncrl.agents.ppo import PPO
from asyncrl.losses.extra import RolloutTensors

__all__ = [
    "A3C",
    "ACER",
    "DQN",
    "IMPALA",
    "PPO",
    "Agent",
    "CategoricalDQN",
    "CategoricalDoubleDQN",
    "DoubleDQN",
    "Imitation",
    "NStepQ",
    "OneStepQ",
    "OneStepSarsa",
    "RolloutTensors",
    "a3c",
    "acer",
    "async_q",
    "dqn",
    "impala",
    "ppo",
]
