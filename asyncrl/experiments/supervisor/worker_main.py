"""A worker process, from its start to its exit."""

import faulthandler
import functools
import gc
import io
import multiprocessing
import os
import pickle
import socket
import threading
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch

from asyncrl.experiments.cluster.gateway import Gateway
from asyncrl.experiments.job import Job
from asyncrl.experiments.shared import messages
from asyncrl.experiments.shared.signals import (
    STACK_SIGNAL,
    exit_with_parent,
    leave_signals_to_supervisor,
)
from asyncrl.experiments.workers.cpu import use_one_core
from asyncrl.experiments.workers.learner import LearnerLoop
from asyncrl.experiments.workers.rollout_learner import RolloutLearner
from asyncrl.experiments.workers.synchronous import SynchronousWorker
from asyncrl.experiments.workers.worker import Worker
from asyncrl.optimizers.shared import has_step_hooks


class WorkerArguments:
    """Carries closures and shared tensors to a worker, under any start method."""

    def __init__(self, *contents: Any) -> None:
        self.contents = contents

    def __getstate__(self) -> tuple[bytes, list[torch.Tensor]]:
        # cloudpickle would copy shared tensors, so torch.multiprocessing sends those.
        shared: dict[int, tuple[int, torch.Tensor]] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if _would_lose_hooks(value):
                    raise TypeError(
                        f"pickling drops the hooks or scheduler of its {type(value).__name__}"
                    )
                if isinstance(value, torch.Tensor) and value.is_shared():
                    return shared.setdefault(id(value), (len(shared), value))[0]
                return None

        stream = io.BytesIO()
        try:
            Pickler(stream).dump(self.contents)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"The agent, make_env or a hook cannot be sent to a worker: {error}. "
                "Create such objects inside make_env, or use start_method='fork'."
            ) from error
        return stream.getvalue(), [tensor for _, tensor in shared.values()]

    def __setstate__(self, state: tuple[bytes, list[torch.Tensor]]) -> None:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return state[1][index]

        self.contents = Unpickler(io.BytesIO(state[0])).load()


def _would_lose_hooks(value: Any) -> bool:
    if isinstance(value, torch.optim.Optimizer):
        return has_step_hooks(value)
    return isinstance(value, torch.Tensor) and bool(value._backward_hooks)


def worker_main(
    arguments: WorkerArguments,
    outbox: socket.socket,
    stacks: socket.socket,
    inherited: Sequence[socket.socket],
) -> None:
    torch.set_num_threads(1)  # First: after a fork, any multithreaded op would hang.
    gc.freeze()  # Collections would touch, and so copy, every page that the parent shares.
    for connection in inherited:
        connection.close()
    send = functools.partial(messages.send, outbox)
    try:
        _exit_with_supervisor()
        leave_signals_to_supervisor()
        if STACK_SIGNAL is not None:
            faulthandler.enable(stacks.fileno())
            faulthandler.register(STACK_SIGNAL, stacks.fileno(), all_threads=True)
        job, counters, assignment = arguments.contents
        use_one_core(job.process_count)
        # A stray NaN should drop one update, not raise in the middle of the model.
        torch.distributions.Distribution.set_default_validate_args(False)
        messages.forward_logs(send)
        _role(job, assignment.number)(job, counters, assignment, send).run()
    except BaseException as error:
        send(messages.Failed.of(error))


def _role(job: Job, index: int) -> Any:
    if index == job.settings.workers:
        return RolloutLearner if job.sends_rollouts else LearnerLoop
    if job.settings.ray is not None:
        return Gateway
    return SynchronousWorker if job.settings.synchronous else Worker


def _exit_with_supervisor() -> None:
    exit_with_parent()

    def watch(supervisor: Any) -> None:
        supervisor.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()
