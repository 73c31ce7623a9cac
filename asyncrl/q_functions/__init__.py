"""Action values, the heads that make them, and whole Q-functions."""

from asyncrl.q_functions.action_value import (
    ContinuousActionValue,
    DiscreteActionValue,
    DiscreteActionValueHead,
)
from asyncrl.q_functions.fully_connected import (
    DistributionalFCStateQFunctionWithDiscreteAction,
    FCQuadraticStateQFunction,
    FCStateQFunctionWithDiscreteAction,
)
from asyncrl.q_functions.heads import (
    DistributionalDiscreteActionValue,
    DistributionalHead,
    DuelingHead,
    QuadraticActionValue,
    QuadraticHead,
)
from asyncrl.q_functions.memory import MQN, RMQN

__all__ = [
    "MQN",
    "RMQN",
    "ContinuousActionValue",
    "DiscreteActionValue",
    "DiscreteActionValueHead",
    "DistributionalDiscreteActionValue",
    "DistributionalFCStateQFunctionWithDiscreteAction",
    "DistributionalHead",
    "DuelingHead",
    "FCQuadraticStateQFunction",
    "FCStateQFunctionWithDiscreteAction",
    "QuadraticActionValue",
    "QuadraticHead",
]
