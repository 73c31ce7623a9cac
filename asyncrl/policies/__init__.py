"""Heads that turn a network's output into an action distribution."""

from asyncrl.policies.acer import ACERContinuousActionHead, ACERDiscreteActionHead
from asyncrl.policies.gaussian import (
    BoundedGaussianHead,
    GaussianHeadWithDiagonalCovariance,
    GaussianHeadWithFixedCovariance,
    GaussianHeadWithStateIndependentCovariance,
)
from asyncrl.policies.hybrid import HybridHead
from asyncrl.policies.softmax import BernoulliHead, MultiCategoricalHead, SoftmaxCategoricalHead

__all__ = [
    "ACERContinuousActionHead",
    "ACERDiscreteActionHead",
    "BernoulliHead",
    "BoundedGaussianHead",
    "GaussianHeadWithDiagonalCovariance",
    "GaussianHeadWithFixedCovariance",
    "GaussianHeadWithStateIndependentCovariance",
    "HybridHead",
    "MultiCategoricalHead",
    "SoftmaxCategoricalHead",
]
