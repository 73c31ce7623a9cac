"""`asyncrl plot`."""

import argparse
from pathlib import Path

from asyncrl.storage.folders import check_writable, replace_file
from asyncrl.study.reporting.figures import render, usual_measures
from asyncrl.study.reporting.groups import group_runs
from asyncrl.study.reporting.logs import explain_absence, read_curve
from asyncrl.study.reporting.runs import find_runs


def run_plot(args: argparse.Namespace) -> None:
    out = Path(args.out or "curve.png").expanduser()
    if out.suffix.lower() not in (".png", ".svg", ".pdf") or out.is_dir():
        raise ValueError(f"--out is {out}; name a file that ends in .png, .svg or .pdf.")
    check_writable(out.parent)
    groups, x = group_runs(runs := find_runs(args.runs)), args.x or "steps"
    measures = [name.replace("-", "_") for name in args.y or usual_measures(groups) or ["score"]]
    for y in measures:
        if not any(read_curve(run.folder, x, y) for run in runs):
            raise ValueError(explain_absence([run.folder for run in runs], y))
    replace_file(out, render(groups, [(x, y) for y in measures], out.suffix[1:].lower()))
    repeats = len(runs) - sum(len(group.counted) for group in groups)
    print(f"Wrote {out}." + f" Runs left out, as they repeat a seed: {repeats}." * bool(repeats))
