"""The entry point for training in the caller's process."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.agents import Agent
from asyncrl.callbacks import Callback
from asyncrl.experiments.job import Job, Settings
from asyncrl.experiments.launch import launch
from asyncrl.experiments.shared.signals import pass_on
from asyncrl.experiments.supervisor.in_process import InProcess
from asyncrl.storage.folders import PathLike
from asyncrl.utils.seeds import last_seed


def train_agent_with_evaluation(
    agent: Agent,
    env: Any,
    steps: int,
    eval_n_steps: int | None,
    eval_n_episodes: int | None,
    eval_interval: int | None,
    outdir: PathLike,
    checkpoint_freq: int | None = None,
    train_max_episode_len: int | None = None,
    step_offset: int = 0,
    eval_max_episode_len: int | None = None,
    eval_env: Any = None,
    successful_score: float | None = None,
    step_hooks: Sequence[Callable[[Any, Any, int], None]] = (),
    evaluation_hooks: Sequence[Callable[..., None]] = (),
    save_best_so_far_agent: bool = True,
    use_tensorboard: bool = False,
    eval_during_episode: bool = False,
    logger: logging.Logger | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    eval_seconds: float | None = None,
    max_updates: int | None = None,
    resume: bool = False,
    resume_command: str | None = None,
    checkpoint_seconds: float | None = 300,
    keep_checkpoints: int = 3,
    mirror: str | None = None,
    mirror_options: Mapping[str, Any] | None = None,
) -> tuple[Agent, list[dict[str, float]]]:
    """Train in this process, where a debugger works and exceptions arrive as they are.

    It runs the same loop as `train_agent_async`, whose arguments it shares, and writes the
    same files. Any torch optimizer will do. The envs stay open.

    Args:
        eval_env: If None, frozen weights wait for the training game to end, and play on `env`.
        train_max_episode_len, eval_max_episode_len: The second defaults to the first.
        eval_during_episode: Has no effect: the weights are always frozen at the exact step.

    Returns:
        The agent, and for each evaluation a dict of its statistics and the `eval_score`.
    """
    settings = Settings(
        steps=steps,
        step_offset=step_offset,
        max_updates=max_updates,
        eval_interval=eval_interval,
        eval_seconds=eval_seconds,
        eval_n_steps=eval_n_steps,
        eval_n_episodes=eval_n_episodes,
        max_episode_len=train_max_episode_len,
        eval_max_episode_len=eval_max_episode_len,
        successful_score=successful_score,
        save_best_so_far_agent=bool(save_best_so_far_agent),
        use_tensorboard=use_tensorboard,
        random_seeds=[last_seed()],
        checkpoint_freq=checkpoint_freq,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
    )
    test_env = env if eval_env is None else eval_env
    for name, value in [("env", env), ("eval_env", test_env)]:
        if not hasattr(value, "step"):
            raise TypeError(f"{name} is {value!r}; pass a Gymnasium env.")
    job = Job(
        settings=settings,
        agent=agent,
        make_env=lambda _, test: test_env if test else env,
        step_hooks=list(step_hooks),
        evaluation_hooks=list(evaluation_hooks),
        in_process=True,
    )
    history, stop_signal = launch(
        InProcess, job, callbacks, outdir, logger, resume, resume_command, mirror, mirror_options
    )
    if stop_signal is not None:
        pass_on(stop_signal)
    return agent, history
