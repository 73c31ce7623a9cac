"""What every way of training does around its run."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from asyncrl.callbacks import Callback
from asyncrl.checks import import_extra, require_extra
from asyncrl.config.options import did_you_mean
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import declared
from asyncrl.credentials import hide, secrets_in
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared.signals import Signals
from asyncrl.experiments.store.mirror import Mirror
from asyncrl.experiments.store.remote import Remote
from asyncrl.experiments.store.run_folder import RunFolder
from asyncrl.experiments.supervisor.dispatcher import Dispatcher
from asyncrl.experiments.supervisor.run import Context, Run
from asyncrl.experiments.supervisor.starting_point import find_starting_point
from asyncrl.experiments.supervisor.tracker import import_mlflow
from asyncrl.storage.folders import PathLike
from asyncrl.utils.seeds import last_seed


def make_config(settings: dict[str, Any]) -> RunConfig:
    """From a trainer's keywords, with the seeds filled in."""
    known = declared(RunConfig)
    for name in settings.keys() - known.keys():
        advice = did_you_mean(name, known, "help(train_agent_async) lists them.")
        raise TypeError(f"{name} is no argument of the trainer. {advice}")
    if settings.get("start_method") is None:
        settings = {name: value for name, value in settings.items() if name != "start_method"}
    config = RunConfig(**settings)
    seeds = config.random_seeds or [last_seed()] * (config.processes or 1)
    return dataclasses.replace(config, random_seeds=seeds)


def launch(
    make_run: Callable[[Context], Run],
    job: Job,
    callbacks: Iterable[Callback],
    outdir: PathLike,
    logger: logging.Logger | None,
    resume: bool,
    resume_command: str | None,
    mirror_options: Mapping[str, Any] | None,
) -> tuple[list[dict[str, float]], int | None]:
    """Returns each evaluation's statistics, and the signal that stopped the run, if one did."""
    logger, settings = logger or logging.getLogger("asyncrl.experiments"), job.settings
    if settings.use_tensorboard:
        import_extra("torch.utils.tensorboard", "tensorboard")
    if settings.track:
        import_mlflow()
    if settings.ray is not None:
        require_extra("ray", "ray")  # Only the gateway's process imports it.
    path, remote = Path(outdir).expanduser().absolute(), None
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else callbacks
    dispatcher = Dispatcher(callbacks, job, path, logger)
    if (mirror := settings.mirror) is not None:
        store = Remote(mirror, mirror_options or {}, job.forks)
        remote = Mirror(store, path, settings.keep_checkpoints, logger)
    folder, signals = RunFolder(path, remote, logger), Signals()
    hint = "To go on, pass resume=True."
    if resume_command:
        hint = f"To go on: {hide(resume_command, secrets_in([mirror, mirror_options]))}"
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(folder.unlock)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # Idle threads spin, on cores that the workers need.
        state, is_complete = find_starting_point(job, folder, remote, resume, logger)
        for callback in callbacks if resume or settings.step_offset else ():
            callback.prepare_resume()
        if is_complete:
            with signals, remote.uploading(signals) if remote else contextlib.nullcontext():
                dispatcher.replay_end(state)
            return [], signals.stop
        job = _for_workers(job, dispatcher, state.step)
        cleanup.callback(job.agent.forget_rollout)
        plan = dataclasses.replace(job.learner_plan, max_updates=settings.max_updates)
        job.agent.begin_run(state.step, plan, settings.workers if job.has_learner else None)
        cleanup.callback(job.agent.end_run)
        if note := job.agent.prepare_for_workers(not job.in_process, settings.synchronous):
            logger.info("%s", note)
        with signals, remote.uploading(signals) if remote else contextlib.nullcontext():
            history = make_run(Context(job, folder, state, signals, hint, logger, dispatcher)).run()
    return history, signals.stop


def _for_workers(job: Job, dispatcher: Dispatcher, first_step: int) -> Job:
    """The mirror's URL may hold a password, and workers have no use for it."""
    steps = max(dispatcher.last_step, first_step)
    settings = dataclasses.replace(job.settings, steps=steps, mirror=None)
    return dataclasses.replace(
        job,
        settings=settings,
        has_callbacks=len(dispatcher) > 0,
        reports_starts=dispatcher.wants_starts,
    )
