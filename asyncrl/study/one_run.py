"""One run of a study: check its settings beforehand, and train it in a process of its own."""

import contextlib
import gc
import importlib
import logging
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asyncrl.callbacks import Callback, Evaluation, Run
from asyncrl.config import RunConfig
from asyncrl.config.toml_file import RUN_FILE, Config, merged, read_config
from asyncrl.credentials import hide, secrets_in
from asyncrl.errors import explain
from asyncrl.experiments.shared.signals import (
    SAVE_SIGNAL,
    exit_with_parent,
    leave_signals_to_supervisor,
)
from asyncrl.experiments.store.remote import Remote
from asyncrl.experiments.workers.cpu import use_one_core
from asyncrl.learner.experiment import Experiment, Source
from asyncrl.learner.new_run import new_experiment
from asyncrl.study.folder import FREE
from asyncrl.study.reporting.runs import quietly
from asyncrl.study.reporting.scoring import is_finished, score_run, stored_score

# Autograd imports this when it is first given a gradient, which takes each process a second.
SLOW_IMPORT = "torch.fx.experimental.symbolic_shapes"
_CHOOSE_WORKERS = {"mode", "workers", "envs_per_worker"}


class Task(NamedTuple):
    folder: Path
    config: Config
    cores: int


class Progressed(NamedTuple):
    share: float


class Evaluated(NamedTuple):
    step: int
    mean: float
    share: float  # Of the run's steps.


class Warned(NamedTuple):
    text: str


class Ended(NamedTuple):
    """With neither a score nor an error, it was stopped, and can go on."""

    score: float | None = None
    error: str | None = None


Event = Progressed | Evaluated | Warned | Ended


def final_score(folder: Path) -> float | None:
    """None if there is work left."""
    with contextlib.suppress(ValueError):  # A damaged save is for its own run to report.
        return stored_score(folder) if is_finished(folder) else None
    return None


def check(config: Config, with_a_worker: bool) -> tuple[Config, int]:
    """Do all that a run does before its first step. So this process is then warm for forking.

    Returns the config with the workers chosen, and the cores that the run keeps busy.
    """
    importlib.import_module(SLOW_IMPORT)
    experiment = new_experiment(config)
    agent, chosen = experiment.agent, dict[str, Any]()
    # One process that trains: it makes the most of a core, and a seed repeats its run.
    if agent.needs_learner and not config.keys() & _CHOOSE_WORKERS:
        chosen = {"mode": "in-process"}
    if (mode := (config | chosen).get("mode")) != "in-process":
        chosen = {"workers": config.get("workers", 1)}
    experiment.config |= chosen
    _begin(experiment, _StopAtOnce())
    if "mirror" in config:
        Remote(config["mirror"], {})
    if with_a_worker and RunConfig.start_method == "fork":  # Only it finds if agent and env fit.
        kept = {name: x for name, x in experiment.config.items() if name not in FREE}
        way = "sync" if mode == "sync" else "async"
        experiment.config = kept | {"mode": way, "workers": 1, "envs_per_worker": 1}
        _begin(experiment, _StopWhenReady())
    return config | chosen, 1 if mode == "in-process" else chosen["workers"] + agent.needs_learner


def _begin(experiment: Experiment, stop: Callback) -> None:
    with tempfile.TemporaryDirectory() as outdir, contextlib.suppress(_Checked), quietly():
        experiment.train(Path(outdir), {}, [stop])


def main(task: Task, connection: Connection) -> None:
    """The run's process. SIGINT or SIGTERM makes it save and end."""
    exit_with_parent()
    torch.set_num_threads(1)
    gc.freeze()
    secrets, logger = secrets_in(task.config), logging.getLogger("asyncrl")

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            connection.send(Warned(hide(record.getMessage(), secrets)))

    logger.handlers, logger.propagate = [Handler(logging.WARNING)], False
    logger.setLevel(logging.WARNING)
    try:
        try:
            _take_signals()
            use_one_core(1)
            connection.send(Progressed(0.0))  # This fails if the study has died already.
            ended = Ended(score=_train(task, _Reporter(connection)))
        finally:
            leave_signals_to_supervisor()
    except KeyboardInterrupt:
        ended = Ended()
    except Exception as error:
        ended = Ended(error=hide(explain(error, traceback.format_exc()), secrets))
    with contextlib.suppress(OSError):
        connection.send(ended)


def _take_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if SAVE_SIGNAL:
        signal.signal(SAVE_SIGNAL, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _train(task: Task, reporter: "_Reporter") -> float:
    folder, config = task.folder, task.config
    experiment, options = new_experiment(config), {}  # This names its code, so that is trusted.
    if (folder / RUN_FILE).exists():  # It goes on with the recipe that it began with.
        saved = merged(read_config(folder / RUN_FILE), {"env_args": config["env_args"]})
        options = {name: config[name] for name in (*FREE, "hook") if name in config}
        saved = {name: x for name, x in saved.items() if name not in (*FREE, "hook")}
        experiment = Experiment(saved, None, Source(folder))
        experiment.go_on_with(folder)
    if not is_finished(folder):
        reporter.experiment = experiment
        experiment.train(folder, options, [reporter])
    return score_run(folder, env_args=config["env_args"])


class _Reporter(Callback):
    experiment: Experiment

    def __init__(self, connection: Connection) -> None:
        self._send = connection.send

    def on_progress(self, run: Run, row: dict[str, float]) -> None:
        self._send(Progressed(run.step / self.experiment.config["steps"]))

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        step = evaluation.step
        self._send(Evaluated(step, evaluation.mean, step / self.experiment.config["steps"]))


class _Checked(Exception):
    pass


class _StopAtOnce(Callback):
    def check_run(self, evaluates: bool, saves_best: bool) -> None:
        raise _Checked


class _StopWhenReady(Callback):
    def on_run_start(self, run: Run) -> None:
        raise _Checked
