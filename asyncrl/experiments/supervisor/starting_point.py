"""Work out where a call starts: afresh, at an offset, or from a checkpoint."""

import logging
import math

from asyncrl.experiments.job import Job
from asyncrl.experiments.store.checkpoints import RunState, newest_checkpoint
from asyncrl.experiments.store.mirror import Mirror
from asyncrl.experiments.store.replay_files import load_transitions
from asyncrl.experiments.store.run_folder import RunFolder
from asyncrl.experiments.supervisor.resumed_settings import load_for_resume
from asyncrl.storage.folders import locate_folder
from asyncrl.storage.saved_agent import read_manifest


def find_starting_point(
    job: Job, folder: RunFolder, mirror: Mirror | None, resume: bool, logger: logging.Logger
) -> tuple[RunState, bool]:
    """Load the agent if there is a checkpoint. Also returns whether the run is already complete."""
    settings = job.settings
    goes_on = resume or settings.step_offset > 0
    if "run" in read_manifest(folder.path):
        raise ValueError(f"{folder.path} is one save; name its run's folder, {folder.path.parent}.")
    if folder.path.exists() or (mirror and resume):
        folder.lock()
    if not goes_on:
        folder.require_no_run()
    if mirror and mirror.open(resume) and not goes_on:
        raise ValueError("The mirror already holds a run. Resume that, or name another URL.")

    found = newest_checkpoint(folder.path, logger) if resume else None
    best_score = folder.saved_score("best")
    if found is None:
        state = RunState(step=settings.step_offset, scores=folder.read_scores())
        if resume and not state.step and state.scores:
            logger.warning("%s has no checkpoint yet, so the run starts again.", folder.path)
    else:
        path, state = found
        if settings.save_best_so_far_agent and best_score is None and state.best_score is not None:
            logger.warning("%s has lost best/. The next evaluation writes a new one.", folder.path)
        score = folder.saved_score("successful")
        has_succeeded = score is not None and settings.is_success(score)
        save = locate_folder(folder.path / "successful") if has_succeeded else path
        load_for_resume(job.agent, save, state)
        updates = job.agent.update_count()
        is_spent = state.step >= settings.steps or updates >= (settings.max_updates or math.inf)
        is_finished = is_spent and not state.pending
        if has_succeeded or (is_finished and (folder.path / f"{state.step}_finish").exists()):
            is_by_updates = not has_succeeded and state.step < settings.steps
            limit = f" Its limit is max_updates, {settings.max_updates}." * is_by_updates
            logger.info("The run in %s is already complete.%s", folder.path, limit)
            return state, True
        if state.step > settings.steps:
            raise ValueError(f"steps is {settings.steps}, but {path} is past that; raise steps.")
        logger.info("Resuming at step %s.", f"{state.step:,}")
    if not _restore_replay(job, folder, logger) and state.step:
        logger.warning("%s holds no replay, so the buffers are refilled.", folder.path)
    if (buffer := job.agent.shared_replay()) is not None:
        to_come = len(buffer) + settings.steps - state.step
        if to_come < (wanted := job.agent.replay_start()):
            logger.warning(
                "The run will end before replay_start_size, %s, and learn nothing.", wanted
            )
    groups = [
        x for part in job.agent.saved_parts().values() for x in getattr(part, "param_groups", [])
    ]
    if groups and not job.step_hooks and all(group.get("lr") == 0 for group in groups):
        logger.warning("The learning rate is 0, and no hook sets it. Was it loaded from a save?")
    if settings.save_best_so_far_agent or state.best_score is None:
        state.best_score = best_score  # The score to beat is that of weights which still exist.
    return state, False


def _restore_replay(job: Job, folder: RunFolder, logger: logging.Logger) -> bool:
    """Returns False if the agent has replay, and nothing to fill it with."""
    if (buffer := job.agent.shared_replay()) is not None:
        return load_transitions(buffer, folder.replay, logger) or len(buffer) > 0
    return job.agent.own_replay() is None or folder.replay.redistribute(job.settings.workers)
