"""Learning curves: a row of panels for each env, and in each a line and a band for each variant."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncrl.checks import import_extra
from asyncrl.study.reporting.groups import Group, split
from asyncrl.study.reporting.logs import Curve, band_of, read_curve
from asyncrl.study.reporting.runs import FINISHED

_TITLES = {
    "score": "Evaluation score",
    "training": "Training score, running mean",
    "mean_q": "Mean Q",
    "cpu_seconds": "CPU seconds",
}
_STYLE = {
    "text.parse_math": False,  # Labels are users' text.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_COLUMNS = 3
Panels = Sequence[tuple[str, str]]  # What each has on its x and y axes.


def printable(text: str) -> str:
    """With control characters, which a terminal would obey, spelled out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def usual_measures(groups: list[Group]) -> list[str]:
    runs = [run.folder for group in groups for run in group.counted]
    return [y for y in ("score", "training") if any(read_curve(x, "steps", y) for x in runs)]


def render(groups: list[Group], panels: Panels, kind: str, among: Sequence[Group] = ()) -> bytes:
    """As a png, svg or pdf. With `among`, it is one env's part of a page about all of those."""
    style = _STYLE | ({"svg.fonttype": "none", "font.family": "sans-serif"} if among else {})
    with import_extra("matplotlib", "plot").rc_context(style), warnings.catch_warnings():
        if among:  # The browser brings the fonts.
            warnings.filterwarnings("ignore", "Glyph")
        draw(groups, panels, among).savefig(file := io.BytesIO(), format=kind, dpi=120)
    return file.getvalue()


def pictures(groups: list[Group]) -> dict[str, str]:
    """By env, a data URL of its scores by steps and by time."""
    found = {}
    for env, same_env in split(groups, lambda x: x.env).items():
        for y in usual_measures(same_env)[:1]:
            svg = render(same_env, [("steps", y), ("time", y)], "svg", among=groups)
            found[env] = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return found


def draw(groups: list[Group], panels: Panels, among: Sequence[Group] = ()) -> Any:
    envs, variants = split(groups, lambda x: x.env), [*split(among or groups, lambda x: x.variant)]
    cells = [(env, *panel) for env in envs for panel in panels]
    columns = len(panels) if len(envs) > 1 and 1 < len(panels) <= 4 else min(len(cells), _COLUMNS)
    columns = 2 if len(cells) == 4 else columns
    rows, captions = math.ceil(len(cells) / columns), len({x.variant for x in groups}) + 1
    size = (7 if columns == 1 else 4.8 * columns, 3.3 * rows + 0.22 * captions + 0.2)
    figure = import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    lines, seeds = {}, {name: set[int]() for name in variants}
    for place, (env, x, y) in enumerate(cells, 1):
        axes, spans = figure.add_subplot(rows, columns, place), []
        for group in envs[env]:
            if curves := _curves(group, x, y):
                lines[group.variant] = _draw_band(axes, curves, variants.index(group.variant))
                seeds[group.variant].add(len(curves))
                spans += [end for curve in curves for end in (curve.y.min(), curve.y.max())]
        title = _TITLES.get(y, y.replace("_", " ").capitalize())
        _label_axes(axes, "" if among else env, x, title, spans)
    labels = [_caption(name, seeds[name]) for name in lines]
    has_bands = any(max(seeds[name]) > 2 for name in lines)
    key = "Means, with 95% intervals" if has_bands else None
    options = {"frameon": False, "title": key, "alignment": "left"}
    figure.legend(lines.values(), labels, loc="outside lower left", **options)
    return figure


def _curves(group: Group, x: str, y: str) -> list[Curve]:
    """A run that has finished keeps its last value, or the mean would jump as each one ends."""
    found = [(run, curve) for run in group.counted if (curve := read_curve(run.folder, x, y))]
    end = max((curve.x[-1] for _, curve in found), default=0)
    return [
        Curve(np.append(curve.x, end), np.append(curve.y, curve.y[-1]))
        if run.state == FINISHED
        else curve
        for run, curve in found
    ]


def _draw_band(axes: Any, curves: list[Curve], number: int) -> Any:
    band, colour = band_of(curves), f"C{number % _COLOURS}"
    if len(curves) > 2:
        axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.16, linewidth=0)
    for curve in curves if len(curves) == 2 else ():  # Their interval would fill the panel.
        axes.plot(*band_of([curve])[:2], color=colour, alpha=0.5, linewidth=0.6)
    marker, dashes = "o" if len(band.x) < 30 else "", _DASHES[number // _COLOURS % len(_DASHES)]
    return axes.plot(band.x, band.mean, dashes, color=colour, marker=marker, markersize=3)[0]


def _label_axes(axes: Any, env: str, x: str, y: str, spans: list[float]) -> None:
    axes.set_title(textwrap.fill(printable(env), 50), loc="left")
    axes.set(xlabel="Steps" if x == "steps" else "Seconds of training", ylabel=printable(y))
    axes.set_xlim(left=0)
    if x == "steps":
        axes.xaxis.set_major_formatter(
            import_extra("matplotlib.ticker", "plot").EngFormatter(sep="")
        )
    if not spans:
        axes.text(0.5, 0.5, "Not logged", ha="center", transform=axes.transAxes)
    elif margin := 0.08 * np.ptp(spans):  # The band of a few seeds may be many times as high.
        axes.set_ylim(np.clip(axes.get_ylim(), min(spans) - margin, max(spans) + margin))


def _caption(variant: str, seeds: set[int]) -> str:
    count = " to ".join(map(str, sorted({min(seeds), max(seeds)})))
    return textwrap.fill(printable(variant) + f" ({count} seeds)" * (seeds != {1}), 85)
