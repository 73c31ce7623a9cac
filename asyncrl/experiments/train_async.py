"""The entry point for asynchronous training."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.agents import DQN, Agent
from asyncrl.agents.dqn_progress import LearnerPlan
from asyncrl.callbacks import Callback
from asyncrl.checks import MAX_ACTORS, MAX_WORKERS, whole_number
from asyncrl.experiments.job import Job, Settings, default_start_method
from asyncrl.experiments.launch import launch
from asyncrl.experiments.shared.signals import pass_on
from asyncrl.experiments.supervisor.processes import Supervisor
from asyncrl.storage.folders import PathLike
from asyncrl.utils import available_cores
from asyncrl.utils.seeds import last_seed

_RESTARTS_ON_RAY = 3


def train_agent_async(
    outdir: PathLike,
    processes: int | None = None,
    make_env: Callable[[int, bool], Any] | None = None,
    profile: bool = False,
    steps: int = 8 * 10**7,
    eval_interval: int | None = 10**6,
    eval_n_steps: int | None = None,
    eval_n_episodes: int | None = 10,
    eval_success_threshold: float = 0.0,
    max_episode_len: int | None = None,
    step_offset: int = 0,
    successful_score: float | None = None,
    agent: Agent | None = None,
    make_agent: Callable[[int], Agent] | None = None,
    global_step_hooks: Sequence[Callable[[Any, Any, int], None]] = (),
    evaluation_hooks: Sequence[Callable[..., None]] = (),
    save_best_so_far_agent: bool = True,
    use_tensorboard: bool = False,
    logger: logging.Logger | None = None,
    random_seeds: Sequence[int] | None = None,
    stop_event: Any = None,
    exception_event: Any = None,
    use_shared_memory: bool = True,
    *,
    callbacks: Sequence[Callback] = (),
    eval_seconds: float | None = None,
    envs_per_worker: int = 1,
    max_updates: int | None = None,
    synchronous: bool = False,
    resume: bool = False,
    resume_command: str | None = None,
    checkpoint_freq: int | None = None,
    checkpoint_seconds: float | None = 300,
    keep_checkpoints: int = 3,
    stall_timeout: float | None = 600,
    max_restarts: int | None = None,
    ray: str | None = None,
    start_method: str | None = None,
    mirror: str | None = None,
    mirror_options: Mapping[str, Any] | None = None,
) -> Agent:
    """Train one shared agent in several worker processes, and return it.

    With DQN or IMPALA, and on Ray, the workers are actors, and one more process learns.

    Args:
        outdir: Gets scores.txt, episodes.csv, progress.csv and the saved agents.
        processes: How many workers. None: one for each core that this job may use.
        make_env: Called in the workers as (index, test), to make a Gymnasium env.
        profile: Print where a step's time goes, and write cProfile's profile-<worker>.out.
        steps: The global step to end at.
        eval_interval: Evaluate at each multiple of this step. None: never.
        eval_n_steps, eval_n_episodes: The length of an evaluation. Exactly one is None.
        eval_success_threshold: Has no effect, as in PFRL.
        max_episode_len: Cut episodes off at this many steps.
        step_offset: The number of steps already taken.
        successful_score: Stop when an evaluation's mean reaches this.
        agent: The agent to train. When the call ends, it holds the trained weights.
        make_agent: Called as (index) to give each worker an agent of its own. Its
            model and optimizer are replaced by the shared ones.
        global_step_hooks: Called as (env, agent, step) after each step. They may read
            `agent.last_step`, and raise `StopRun`.
        evaluation_hooks: See `EvaluationHook`.
        save_best_so_far_agent: Keep the weights with the highest mean in best/.
        use_tensorboard: Log evaluations, returns and training figures for TensorBoard too.
        logger: Gets all messages. Progress is shown if it is enabled for INFO.
        random_seeds: One for each worker. The default follows `set_random_seed`.
        stop_event: Set it to end the run early. It is set when the run ends.
        exception_event: Set it to end the run as failed. It is set if the run fails.
        use_shared_memory: Must be True.
        callbacks: They stay in this process; see `asyncrl.callbacks`.
        eval_seconds: Evaluate this often too, in seconds of training.
        envs_per_worker: Each worker plays this many envs in turn, a rollout at a time.
            Training envs get the indices 0 to processes * envs_per_worker - 1.
        max_updates: For DQN: end after this many updates, if `steps` has not come first.
        synchronous: Make one update from the mean gradient of all workers, after each has taken
            `t_max` steps. For A3C this is A2C. A seed then repeats a run bit for bit.
        resume: Go on from the newest whole checkpoint in `outdir`, if there is one.
        resume_command: Shown as the way to go on, if the run is cut short.
        checkpoint_freq, checkpoint_seconds: Save this often, in steps and in time.
        keep_checkpoints: How many of those saves to keep.
        stall_timeout: A worker that takes no step for this many seconds has crashed.
        max_restarts: How many crashed workers to replace, in all, before giving up. None: 0, or
            3 on Ray, where a lost process or node is replaced without counting.
        ray: Play on a Ray cluster: "host:port" of its head, "auto", or "local" to start one here.
            `processes=None` is then one actor for each of its CPUs, as nodes come and go.
        start_method: "fork" (the default on Linux), "spawn" (elsewhere) or "forkserver".
        mirror: An fsspec URL, such as "s3://bucket/run", that gets a copy of each save.
        mirror_options: For fsspec, such as an endpoint and keys. They are never saved.

    Raises:
        ValueError: An argument is wrong, or the agent does not fit the env.
        asyncrl.WorkerError: A worker raised, died or stalled.
    """
    actors = None
    if ray is not None:
        actors = None if processes is None else whole_number("processes", processes, 1, MAX_ACTORS)
        processes = 1
    elif processes is None:
        processes = min(available_cores(), MAX_WORKERS)
    processes = whole_number("processes", processes, 1, MAX_WORKERS)
    if max_restarts is None:
        max_restarts = 0 if ray is None else _RESTARTS_ON_RAY
    if agent is None and make_agent:
        agent = make_agent(0)
    plan = agent._next_plan if isinstance(agent, DQN) else LearnerPlan()
    settings = Settings(
        max_updates=plan.max_updates if max_updates is None else max_updates,
        processes=processes,
        envs_per_worker=envs_per_worker,
        ray=ray,
        actors=actors,
        synchronous=bool(synchronous),
        steps=steps,
        step_offset=step_offset,
        eval_interval=eval_interval,
        eval_seconds=eval_seconds,
        eval_n_steps=eval_n_steps,
        eval_n_episodes=eval_n_episodes,
        max_episode_len=max_episode_len,
        successful_score=successful_score,
        save_best_so_far_agent=bool(save_best_so_far_agent),
        use_tensorboard=use_tensorboard,
        profile=profile,
        random_seeds=[last_seed()] * (actors or processes)
        if random_seeds is None
        else random_seeds,
        checkpoint_freq=checkpoint_freq,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
        stall_timeout=stall_timeout,
        max_restarts=max_restarts,
        start_method=start_method or default_start_method(),
    )
    if not use_shared_memory:
        raise ValueError("use_shared_memory is False, but workers learn through it; leave it on.")
    job = Job(
        settings=settings,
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
            supervise,
            job,
            callbacks,
            outdir,
            logger,
            resume,
            resume_command,
            mirror,
            mirror_options,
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
