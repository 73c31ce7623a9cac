"""Running agents: training, evaluation, hooks and output folders."""

from asyncrl.experiments.demonstrate import record_demonstrations
from asyncrl.experiments.evaluation import eval_performance, play_demo
from asyncrl.experiments.hooks import EvaluationHook, LinearInterpolationHook, StepHook
from asyncrl.experiments.store.output_dir import prepare_output_dir
from asyncrl.experiments.train_async import train_agent_async
from asyncrl.experiments.train_in_process import train_agent_with_evaluation
from asyncrl.storage.saved_agent import saved_metadata

__all__ = [
    "EvaluationHook",
    "LinearInterpolationHook",
    "StepHook",
    "eval_performance",
    "play_demo",
    "prepare_output_dir",
    "record_demonstrations",
    "saved_metadata",
    "train_agent_async",
    "train_agent_with_evaluation",
]
