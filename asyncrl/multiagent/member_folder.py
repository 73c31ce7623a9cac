"""One member's folder in a run: its own scores and saves, laid out as a single agent's run is.

All of it but best/ is derived from the run's own files, so a crash loses nothing for good.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.agents import Agent
from asyncrl.experiments.store.checkpoints import SCORES, read_checkpoint
from asyncrl.experiments.store.scoreboard import COUNTS, STATISTICS
from asyncrl.multiagent.bundle import unbundle
from asyncrl.storage import folders
from asyncrl.storage.saved_agent import (
    MANIFEST,
    encode_json,
    numbered_saves,
    read_manifest,
    read_state,
)

_CANDIDATE = ".evaluated-"


class MemberFolder:
    """`score_prefix` starts the names of the run's columns that hold this member's scores."""

    def __init__(self, outdir: Path, label: str, score_prefix: str) -> None:
        self.path = outdir / "members" / label
        self._outdir, self._label, self._score_prefix = outdir, label, score_prefix
        self._means: dict[int, float] = {}  # By step, for the rows that are written.

    def offer(
        self, frozen: Agent, manifest: dict[str, Any], step: int, columns: Mapping[str, float]
    ) -> None:
        """In a worker, which alone has the evaluated weights: keep them if they may be the best."""
        if self._is_better(score := columns[f"{self._score_prefix}mean"]):
            files = frozen.encode_state()
            files[MANIFEST] = encode_json({**manifest, "step": step, "score": score})
            folders.replace_folder(self.path / f"{_CANDIDATE}{step}", files)

    def follow_scores(self, text: str) -> None:
        """Write scores.txt from the run's, and settle the offers that now have a row."""
        header, *rows = [line.split("\t") for line in text.splitlines()] or [[]]
        own = f"{self._label}/"
        extra = [x for x in header if x.startswith(own) and x.removeprefix(own) not in STATISTICS]
        wanted = [*COUNTS, *(self._score_prefix + name for name in STATISTICS), *extra]
        cells = [dict(zip(header, row, strict=False)) for row in rows]
        table = [[row.get(name, "nan") for name in wanted] for row in cells]
        names = [*COUNTS, *STATISTICS, *(name.removeprefix(own) for name in extra)]
        lines = "".join("\t".join(row) + "\n" for row in [names, *table])
        folders.replace_files(self.path, {SCORES: lines.encode()})
        self._means = {int(row[0]): float(row[len(COUNTS)]) for row in table}
        for step, offer in self._offers():
            if step in self._means:
                if self._is_better(read_manifest(offer)["score"]):
                    files = {path.name: path.read_bytes() for path in offer.iterdir()}
                    folders.replace_folder(self.path / "best", files)
                folders.remove_folder(offer)

    def follow_saves(self) -> None:
        """Take this member's share of each of the run's saves, and drop those that are gone."""
        for save in [path for _, path in numbered_saves(self._outdir)]:
            self._take_share(save)
        if (successful := self._outdir / "successful").exists():
            self._take_share(successful)
        for _, own in numbered_saves(self.path):
            if own.name.endswith("_checkpoint") and not (self._outdir / own.name).exists():
                folders.remove_folder(own)

    def drop_offers(self) -> None:
        """While no worker is evaluating. An evaluation that is played again offers again."""
        folders.tidy(self.path)
        for _, offer in self._offers():
            folders.remove_folder(offer)

    def _offers(self) -> list[tuple[int, Path]]:
        paths = self.path.glob(f"{_CANDIDATE}*")
        return sorted((int(path.name.removeprefix(_CANDIDATE)), path) for path in paths)

    def _is_better(self, score: float) -> bool:
        folder = folders.locate_folder(self.path / "best")
        best = _manifest_if_whole(folder).get("score")
        try:
            for path in {folder / "model.pt", *folder.glob("*.pt")}:
                read_state(path)
        except ValueError:  # Any score beats weights that are lost.
            best = None
        return math.isfinite(score) and (best is None or score > best)

    def _take_share(self, save: Path) -> None:
        whole, own = _manifest_if_whole(save), self.path / save.name
        manifest = whole.get("multiagent", {}).get("members", {}).get(self._label)
        if manifest is None or "run" not in whole:
            return
        source = whole["run"]["sha256"]["model.pt"]
        if _manifest_if_whole(own).get("source") == source:
            return
        try:
            read_checkpoint(save)
        except ValueError:  # The trainer reports a damaged save, if it has need of it.
            return
        parts = {name: (save / name).read_bytes() for name in whole["multiagent"]["files"]}
        score = None if whole["score"] is None else self._means.get(whole["step"])
        manifest |= {"step": whole["step"], "score": score, "source": source}
        files = {**unbundle(parts, self._label), MANIFEST: encode_json(manifest)}
        folders.replace_folder(own, files)


def _manifest_if_whole(folder: Path) -> dict[str, Any]:
    try:
        return read_manifest(folder)
    except ValueError:
        return {}
