"""Several agents on a PettingZoo parallel env, through the one trainer."""

from asyncrl.multiagent.evaluation import evaluate
from asyncrl.multiagent.kinds import Independent, Team, ZeroSum
from asyncrl.multiagent.spaces import PlayerSpaces
from asyncrl.multiagent.train import train_async

__all__ = ["Independent", "PlayerSpaces", "Team", "ZeroSum", "evaluate", "train_async"]
