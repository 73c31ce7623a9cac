"""Heads that turn a network's output into an action distribution."""

from asyncrl.policies._softmax import SoftmaxCategoricalHead

__all__ = ["SoftmaxCategoricalHead"]
