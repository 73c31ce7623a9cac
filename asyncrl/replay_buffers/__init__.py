"""Stores of past experience."""

from asyncrl.replay_buffers.batch import Transitions
from asyncrl.replay_buffers.demonstrations import Demonstrations
from asyncrl.replay_buffers.episodic import EpisodicReplayBuffer
from asyncrl.replay_buffers.hindsight import Hindsight
from asyncrl.replay_buffers.prioritized import PrioritizedReplayBuffer
from asyncrl.replay_buffers.uniform import ReplayBuffer

__all__ = [
    "Demonstrations",
    "EpisodicReplayBuffer",
    "Hindsight",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "Transitions",
]
