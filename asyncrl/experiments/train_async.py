"""The entry point for asynchronous training."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.agents.actor_learner import LearnerPlan
from asyncrl.callbacks import Callback
from asyncrl.checks import MAX_WORKERS
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import declared, documents
from asyncrl.experiments.job import Job
from asyncrl.experiments.launch import launch, make_config
from asyncrl.experiments.shared.signals import pass_on
from asyncrl.experiments.supervisor.processes import Supervisor
from asyncrl.storage.folders import PathLike
from asyncrl.utils import available_cores


@documents(declared(RunConfig))
def train_agent_async(
    outdir: PathLike,
    processes: int | None = None,
    make_env: Callable[[int, bool], Any] | None = None,
    *,
    agent: Agent | None = None,
    make_agent: Callable[[int], Agent] | None = None,
    global_step_hooks: Sequence[Callable[[Any, Any, int], None]] = (),
    evaluation_hooks: Sequence[Callable[..., None]] = (),
    callbacks: Sequence[Callback] = (),
    logger: logging.Logger | None = None,
    stop_event: Any = None,
    exception_event: Any = None,
    use_shared_memory: bool = True,
    resume: bool = False,
    resume_command: str | None = None,
    mirror_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Agent:
    """Train one shared agent in several worker processes, and return it.

    With DQN or IMPALA, and on Ray, the workers are actors, and one more process learns.

    Args:
        outdir: Gets scores.txt, episodes.csv, progress.csv and the saved agents.
        make_env: Called in the workers as (index, test), to make a Gymnasium env.
            Training envs get the indices 0 to processes * envs_per_worker - 1.
        agent: The agent to train. When the call ends, it holds the trained weights.
        make_agent: Called as (index) to give each worker an agent of its own. Its
            model and optimizer are replaced by the shared ones.
        global_step_hooks: Called as (env, agent, step) after each step. They may read
            `agent.last_step`, and raise `StopRun`.
        evaluation_hooks: See `EvaluationHook`.
        callbacks: They stay in this process; see `asyncrl.callbacks`.
        logger: Gets all messages. Progress is shown if it is enabled for INFO.
        stop_event: Set it to end the run early. It is set when the run ends.
        exception_event: Set it to end the run as failed. It is set if the run fails.
        use_shared_memory: Must be True.
        resume: Go on from the newest whole checkpoint in `outdir`, if there is one.
        resume_command: Shown as the way to go on, if the run is cut short.
        mirror_options: For fsspec, such as an endpoint and keys. They are never saved.
        settings: The fields of `asyncrl.config.RunConfig`. None turns an interval or a limit off.

    Raises:
        ValueError: An argument is wrong, or the agent does not fit the env.
        asyncrl.WorkerError: A worker raised, died or stalled.
    """
    if processes is None and settings.get("ray") is None:
        processes = min(available_cores(), MAX_WORKERS)
    config = make_config(settings | {"processes": processes})
    if not use_shared_memory:
        raise ValueError("use_shared_memory is False, but workers learn through it; leave it on.")
    if agent is None and make_agent:
        agent = make_agent(0)
    plan = agent.learner_plan if isinstance(agent, Agent) else LearnerPlan()
    job = Job(
        settings=dataclasses.replace(config, max_updates=config.max_updates or plan.max_updates),
        agent=agent,  # type: ignore[arg-type]
        make_agent=make_agent,
        make_env=make_env,  # type: ignore[arg-type]
        step_hooks=list(global_step_hooks),
        evaluation_hooks=list(evaluation_hooks),
        learner_plan=plan.for_workers(),
    )
    supervise = functools.partial(
        Supervisor, stop_event=stop_event, exception_event=exception_event, plan=plan
    )
    try:
        _, stop_signal = launch(
            supervise, job, callbacks, outdir, logger, resume, resume_command, mirror_options
        )
    except Exception:
        if exception_event is not None:
            exception_event.set()
        raise
    if stop_event is not None:
        stop_event.set()
    if stop_signal is not None:
        pass_on(stop_signal)
    return job.agent
