"""Stores of past experience."""

from asyncrl.replay_buffers._episodic import EpisodicReplayBuffer
from asyncrl.replay_buffers._prioritized import PrioritizedReplayBuffer
from asyncrl.replay_buffers._uniform import ReplayBuffer, Transitions

__all__ = ["EpisodicReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer", "Transitions"]
