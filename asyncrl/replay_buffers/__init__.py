"""Stores of past experience."""

from asyncrl.replay_buffers._episodic import EpisodicReplayBuffer

__all__ = ["EpisodicReplayBuffer"]
