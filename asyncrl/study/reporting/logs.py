"""A run's logs as curves, and the curves of several seeds as a band."""

import csv
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.config.options import did_you_mean
from asyncrl.study.reporting.statistics import mean_interval

_SCORES, _EPISODES, _PROGRESS = "scores.txt", "episodes.csv", "progress.csv"
_POINTS, _GAMES_IN_A_MEAN = 400, 100
_BLOCK_BYTES = 1 << 20
Table = dict[str, NDArray[np.float64]]


class Curve(NamedTuple):
    x: NDArray[np.float64]
    y: NDArray[np.float64]


class Band(NamedTuple):
    x: NDArray[np.float64]
    mean: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def read_curve(run: Path, x: str, y: str) -> Curve | None:
    """None if the run has no such figure."""
    if y == "training":
        table = _read_table(run / _EPISODES)
        curve = _finite(table, x, "score")
        return None if curve is None else _running_mean(curve)
    if y == "score":
        return _finite(_read_table(run / _SCORES), x, "mean")
    for name in (_PROGRESS, _SCORES):
        if (curve := _finite(_read_table(run / name), x, y)) is not None:
            return curve
    return None


def explain_absence(runs: list[Path], y: str) -> str:
    if kind := {"score": "evaluation", "training": "episode"}.get(y):
        return f"There is no {kind} to draw: none has ended yet, or none has a finite score."
    tables = [_read_table(run / name) for run in runs for name in (_PROGRESS, _SCORES)]
    logged = {name for table in tables for name, x in table.items() if np.isfinite(x).any()}
    known = {"score", "training", *logged}
    advice = did_you_mean(y, known, "Name another.")
    return f"No run has logged {y!r}. {advice} There are {', '.join(sorted(known))}."


def band_of(curves: list[Curve]) -> Band:
    """The mean and its interval, for as long as half of the runs go on."""
    ends = sorted(curve.x[-1] for curve in curves)
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(x >= min(max(curve.x[0] for curve in curves), ends[0])) & (x <= ends[len(ends) // 2])]
    x = x if len(x) <= _POINTS else np.linspace(x[0], x[-1], _POINTS)
    ys = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves])
    return Band(x, *np.array([mean_interval(y[~np.isnan(y)]) for y in ys.T]).T)


def _read_table(path: Path) -> Table:
    """Rows that are not whole, as while a run is writing, are left out."""
    if not path.exists():
        return {}
    delimiter = "," if path.suffix == ".csv" else "\t"
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader([file.readline()], delimiter=delimiter)) or [""]
        blocks = [np.empty((0, len(header)))]
        while lines := file.readlines(_BLOCK_BYTES):
            blocks.append(_read_rows(lines, delimiter, len(header)))
    names = ["steps" if name == "step" else name for name in header]
    return dict(zip(names, np.concatenate(blocks).T, strict=True))


def _read_rows(lines: list[str], delimiter: str, width: int) -> NDArray[np.float64]:
    whole = [line for line in lines if line.count(delimiter) == width - 1 and line.strip()]
    if not whole:
        return np.empty((0, width))
    options: dict[str, Any] = {"delimiter": delimiter, "ndmin": 2, "comments": None}
    try:
        return np.loadtxt(whole, **options)
    except ValueError:  # A cell is no number, which takes the slower way.
        return np.loadtxt(whole, converters=_number, **options)


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _finite(table: Table, x: str, y: str) -> Curve | None:
    x = "elapsed" if x == "time" else x
    if not {x, y} <= table.keys() or not (is_known := np.isfinite(table[x] + table[y])).any():
        return None
    order = np.argsort(table[x][is_known], kind="stable")
    return Curve(table[x][is_known][order], table[y][is_known][order])


def _running_mean(curve: Curve) -> Curve:
    """From the first full window on, since the first games to end are the shortest."""
    width = min(max(len(curve.y) // 20, 1), _GAMES_IN_A_MEAN)
    sums = np.append(0, curve.y.cumsum())
    return Curve(curve.x[width - 1 :], (sums[width:] - sums[:-width]) / width)
