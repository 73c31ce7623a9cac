"""Ways for DQN to stray from its greedy action while it trains."""

from asyncrl.explorers.epsilon_greedy import (
    ConstantEpsilonGreedy,
    LinearDecayEpsilonGreedy,
    PerActorEpsilonGreedy,
)
from asyncrl.explorers.explorer import AdditiveOU, Boltzmann, Explorer, Greedy
from asyncrl.explorers.parameter_noise import ParameterNoise

__all__ = [
    "AdditiveOU",
    "Boltzmann",
    "ConstantEpsilonGreedy",
    "Explorer",
    "Greedy",
    "LinearDecayEpsilonGreedy",
    "ParameterNoise",
    "PerActorEpsilonGreedy",
]
