"""Action values, and the heads that make them."""

from asyncrl.q_functions._action_value import (
    ContinuousActionValue,
    DiscreteActionValue,
    DiscreteActionValueHead,
)

__all__ = ["ContinuousActionValue", "DiscreteActionValue", "DiscreteActionValueHead"]
