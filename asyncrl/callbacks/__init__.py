"""Callbacks, which watch a run from the caller's process and may stop it."""

from asyncrl.callbacks.budget import Budget
from asyncrl.callbacks.callback import Callback, StopRun
from asyncrl.callbacks.early_stopping import EarlyStopping
from asyncrl.callbacks.history import History
from asyncrl.callbacks.records import Episode, EpisodeStart, Evaluation, Run
from asyncrl.callbacks.restore_best import RestoreBest

__all__ = [
    "Budget",
    "Callback",
    "EarlyStopping",
    "Episode",
    "EpisodeStart",
    "Evaluation",
    "History",
    "RestoreBest",
    "Run",
    "StopRun",
]
