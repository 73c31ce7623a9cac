"""The callback that keeps the members' folders up to date with their run."""

import logging
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from asyncrl.callbacks import Callback, Run
from asyncrl.experiments.store.checkpoints import SCORES
from asyncrl.experiments.store.replay_files import ReplayFolder, TransitionJournal, load_transitions
from asyncrl.multiagent.member_folder import MemberFolder
from asyncrl.multiagent.players import Players

_logger = logging.getLogger("asyncrl.multiagent")


def folders_of(players: Players, outdir: Path) -> dict[Hashable, MemberFolder]:
    """A member that plays for everyone has the run's own scores."""
    is_team = len(players.members) == 1
    labels = players.member_labels.items()
    return {name: MemberFolder(outdir, x, "" if is_team else f"{x}/") for name, x in labels}


def offer_evaluated(
    folders: dict[Hashable, MemberFolder],
    *,
    evaluator: Players,
    step: int,
    eval_stats: dict[str, float],
    env_stats: list[tuple[str, float]],
    **_: Any,
) -> None:
    """An evaluation hook, once it has `folders`."""
    columns = {**eval_stats, **dict(env_stats)}
    for name, folder in folders.items():
        try:
            folder.offer(evaluator.members[name], evaluator.member_manifest(name), step, columns)
        except OSError as error:
            _logger.warning("%s misses the weights of step %d: %s.", folder.path, step, error)


class MemberSaver(Callback):
    """A write that fails is tried again, as the trainer's own are."""

    every_seconds = 0.5

    def __init__(
        self, players: Players, folders: dict[Hashable, MemberFolder], logger: logging.Logger
    ) -> None:
        self._players, self._folders, self._logger = players, folders, logger
        self._replays = [
            (buffer, ReplayFolder(folders[name].path / "replay", logger))
            for name, member in players.members.items()
            if (buffer := member.shared_replay()) is not None
        ]
        self._journals: list[TransitionJournal] = []
        self._scores: str | None = None
        self._has_new_saves = True
        self._error: OSError | None = None

    def prepare_resume(self) -> None:
        """Before the workers start, since they must map the same memory."""
        for buffer, folder in self._replays:
            load_transitions(buffer, folder, self._logger)

    def on_run_start(self, run: Run) -> None:
        self._follow(run, is_idle=True)
        for buffer, folder in self._replays:
            folder.tidy()
            self._journals.append(TransitionJournal(buffer, folder))
        for name, member in self._players.members.items():
            shared = member.shared_replay()
            lacks = member.own_replay() is not None if shared is None else not shared
            if lacks and run.step and not run.stop_reason:
                self._logger.warning("There is no saved replay for %r, so it is refilled.", name)

    def on_seconds(self, run: Run) -> None:
        self._follow(run)
        for journal in self._journals:
            journal.save_if_due()

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        self._save(run, is_idle=False)

    def on_run_end(self, run: Run) -> None:
        self._save(run, is_idle=True)
        if self._error and not run.cut_short:
            raise OSError(
                self._error.errno,
                f"Cannot write to {run.outdir / 'members'}: {self._error.strerror}. The run's own "
                "saves hold every member, and a resume fills their folders.",
            )

    def _save(self, run: Run, is_idle: bool) -> None:
        self._has_new_saves = True
        self._follow(run, is_idle)
        for journal in self._journals:
            journal.save()

    def _follow(self, run: Run, is_idle: bool = False) -> None:
        self._players.sync_settings()
        try:
            scores = (run.outdir / SCORES).read_text(encoding="utf-8-sig")
            for folder in self._folders.values():
                if scores != self._scores:
                    folder.follow_scores(scores)
                if self._has_new_saves:
                    folder.follow_saves()
                if is_idle:
                    folder.drop_offers()
        except OSError as error:
            if not self._error:
                self._logger.warning("Cannot write the members' folders: %s. Will retry.", error)
            self._error = error
        else:
            self._scores, self._has_new_saves, self._error = scores, False, None
