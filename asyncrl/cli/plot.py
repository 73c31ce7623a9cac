"""`asyncrl plot`."""

import argparse
import math
import textwrap
from pathlib import Path
from typing import Any

from asyncrl.checks import import_extra
from asyncrl.cli.curves import band_of, explain_absence, group_runs, read_curve
from asyncrl.storage.folders import check_writable

_TITLES = {
    "score": "Evaluation score",
    "training": "Training score, running mean",
    "mean_q": "Mean Q",
}
_STYLE = {
    "text.parse_math": False,  # Labels are users' text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


def run_plot(args: argparse.Namespace) -> None:
    out = Path(args.out or "curve.png").expanduser()
    if out.suffix.lower() not in (".png", ".svg", ".pdf") or out.is_dir():
        raise ValueError(f"--out is {out}; name a file that ends in .png, .svg or .pdf.")
    check_writable(out.parent)
    groups = group_runs([Path(run).expanduser() for run in args.runs])
    runs = [run for members in groups.values() for run in members]
    usual = [y for y in ("score", "training") if any(read_curve(run, "steps", y) for run in runs)]
    panels = [name.replace("-", "_") for name in args.y or usual or ["score"]]
    with import_extra("matplotlib", "plot").rc_context(_STYLE):
        figure = draw(groups, args.x or "steps", panels)
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120)
    print(f"Wrote {out}.")


def draw(groups: dict[str, list[Path]], x: str, panels: list[str]) -> Any:
    columns = 1 if len(panels) == 1 else 3 if len(panels) == 3 else 2
    rows = math.ceil(len(panels) / columns)
    size = (7 if columns == 1 else 4.6 * columns, 3.5 * rows + 0.22 * len(groups) + 0.2)
    figure = import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    lines = {}
    for place, y in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        for number, (label, runs) in enumerate(groups.items()):
            curves = [curve for run in runs if (curve := read_curve(run, x, y)) is not None]
            if curves:
                lines[label] = _draw_band(axes, curves, number)
        if not axes.lines:
            raise ValueError(explain_absence([run for runs in groups.values() for run in runs], y))
        axes.set_title(_TITLES.get(y, y.replace("_", " ").capitalize()), loc="left")
        axes.set_xlim(left=0)
        if x == "steps":
            axes.set_xlabel("Steps")
            axes.xaxis.set_major_formatter(
                import_extra("matplotlib.ticker", "plot").EngFormatter(sep="")
            )
        else:
            axes.set_xlabel("Seconds of training")
    labels = [_caption(label, len(groups[label])) for label in lines]
    figure.legend(lines.values(), labels, loc="outside lower left", frameon=False)
    return figure


def _draw_band(axes: Any, curves: list[Any], number: int) -> Any:
    band, colour = band_of(curves), f"C{number % _COLOURS}"
    if len(curves) > 1:
        axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.18, linewidth=0)
    marker, dashes = "o" if len(band.x) < 30 else "", _DASHES[number // _COLOURS % len(_DASHES)]
    return axes.plot(band.x, band.mean, dashes, color=colour, marker=marker, markersize=3)[0]


def _caption(label: str, runs: int) -> str:
    return textwrap.fill(label + f" (mean and range of {runs} runs)" * (runs > 1), 85)
