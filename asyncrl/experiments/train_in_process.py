"""The entry point for training in the caller's process."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.callbacks import Callback
from asyncrl.config.run import FOR_WORKERS, RunConfig
from asyncrl.config.settings import declared, documents
from asyncrl.experiments.job import Job
from asyncrl.experiments.launch import launch, make_config
from asyncrl.experiments.shared.signals import pass_on
from asyncrl.experiments.supervisor.in_process import InProcess
from asyncrl.storage.folders import PathLike


@documents(declared(RunConfig), *FOR_WORKERS, "max_episode_len")
def train_agent_with_evaluation(
    agent: Agent,
    env: Any,
    steps: int,
    eval_n_steps: int | None,
    eval_n_episodes: int | None,
    eval_interval: int | None,
    outdir: PathLike,
    *,
    eval_env: Any = None,
    train_max_episode_len: int | None = None,
    step_hooks: Sequence[Callable[[Any, Any, int], None]] = (),
    evaluation_hooks: Sequence[Callable[..., None]] = (),
    callbacks: Sequence[Callback] = (),
    eval_during_episode: bool = False,
    logger: logging.Logger | None = None,
    resume: bool = False,
    resume_command: str | None = None,
    mirror_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> tuple[Agent, list[dict[str, float]]]:
    """Train in this process, where a debugger works and exceptions arrive as they are.

    It runs the same loop as `train_agent_async`, whose arguments it shares, and writes the
    same files. Any torch optimizer will do. The envs stay open.

    Args:
        eval_env: If None, frozen weights wait for the training game to end, and play on `env`.
        train_max_episode_len: Cut episodes off at this many steps.
        eval_during_episode: Has no effect: the weights are always frozen at the exact step.

    Returns:
        The agent, and for each evaluation a dict of its statistics and the `eval_score`.
    """
    for name in settings.keys() & FOR_WORKERS:
        raise TypeError(f"{name} is for worker processes, and this run has none; leave it out.")
    length = {"eval_n_steps": eval_n_steps, "eval_n_episodes": eval_n_episodes}
    settings |= {"steps": steps, "eval_interval": eval_interval, "processes": 1, **length}
    if train_max_episode_len is not None:
        settings["max_episode_len"] = train_max_episode_len
    config = make_config(settings)
    test_env = env if eval_env is None else eval_env
    for name, value in [("env", env), ("eval_env", test_env)]:
        if not hasattr(value, "step"):
            raise TypeError(f"{name} is {value!r}; pass a Gymnasium env.")
    job = Job(
        settings=config,
        agent=agent,
        make_env=lambda _, test: test_env if test else env,
        step_hooks=list(step_hooks),
        evaluation_hooks=list(evaluation_hooks),
        in_process=True,
    )
    history, stop_signal = launch(
        InProcess, job, callbacks, outdir, logger, resume, resume_command, mirror_options
    )
    if stop_signal is not None:
        pass_on(stop_signal)
    return agent, history
