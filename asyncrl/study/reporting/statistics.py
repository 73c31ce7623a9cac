"""Estimates over seeds, with 95% intervals, after Agarwal et al. 2021 (arXiv:2108.13264).

A list of `strata` has, for each env, the scores of its seeds.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95
_NORMAL_QUANTILE = 1.959964
_RESAMPLES = 4000
Array = NDArray[np.float64]


class Estimate(NamedTuple):
    """The interval is NaN if there is one seed."""

    value: float
    low: float = math.nan
    high: float = math.nan


@functools.lru_cache(1000)
def student_quantile(freedom: float) -> float:
    """Student's t lies within this of 0, with the chance `CONFIDENCE`."""
    # With t = sqrt(freedom) tan(angle), the density is in proportion to cos(angle)^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return freedom**0.5 * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges))


def mean_interval(values: ArrayLike) -> Estimate:
    """By Student's t."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return Estimate(float(x[0]) if len(x) else math.nan)
    with np.errstate(invalid="ignore"):
        mean, error = float(x.mean()), float(x.std(ddof=1)) / len(x) ** 0.5
    reach = student_quantile(len(x) - 1) * error
    return Estimate(mean, mean - reach, mean + reach)


def interquartile_mean(strata: Sequence[Array]) -> Any:
    """The mean of the middle half of all scores, which are along the last axis.

    Each env weighs the same, however many seeds it has.
    """
    scores = np.concatenate(strata, -1)
    shares = np.concatenate([np.full(x.shape, 1 / x.shape[-1] / len(strata)) for x in strata], -1)
    order = scores.argsort(-1)
    cut = scores.shape[-1] // 4 / scores.shape[-1]
    reached = np.take_along_axis(shares, order, -1).cumsum(-1).clip(cut, 1 - cut)
    weights = np.diff(reached, prepend=cut)
    return (weights * np.take_along_axis(scores, order, -1)).sum(-1) / (1 - 2 * cut)


def bootstrap_iqm(strata: Sequence[Array]) -> Estimate:
    """The stratified bootstrap's percentiles, which are too narrow for few seeds."""
    random = np.random.default_rng(0)
    draws = interquartile_mean([random.choice(x, (_RESAMPLES, len(x))) for x in strata])
    ends = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(interquartile_mean(strata)), *ends.tolist())


def iqm_interval(strata: Sequence[Array]) -> Estimate:
    """The bootstrap's interval, widened as Student's t widens a normal one."""
    value, low, high = bootstrap_iqm(strata)
    seeds = np.array([len(x) for x in strata])
    if seeds.min() < 2:
        return Estimate(value)
    # Satterthwaite's degrees of freedom. Scores beyond the quartiles add no variance to an IQM.
    quartiles = np.quantile(np.concatenate(strata), [0.25, 0.75])
    parts = np.array([x.clip(*quartiles).var(ddof=1) for x in strata]) / seeds
    parts = parts / parts.sum() if parts.any() else np.full(len(seeds), 1 / len(seeds))
    freedom = round(1 / (parts**2 / (seeds - 1)).sum(), 1)
    # A resample of n scores has (n - 1) / n of the true variance.
    factor = student_quantile(freedom) / _NORMAL_QUANTILE / (parts @ (1 - 1 / seeds)) ** 0.5
    reach = float(factor * (high - low) / 2)  # Few seeds show little of any skew.
    return Estimate(value, value - reach, value + reach)


def improvement_interval(first: Sequence[Array], second: Sequence[Array]) -> Estimate:
    """The chance that a run of `first` beats one of `second`, on a random env. A tie is half.

    The interval is Newcombe's (2006, method 5), with a continuity correction. A bootstrap's
    would have no width whenever a few seeds all happen to win.
    """
    wins = [np.sign(x[:, None] - y).mean() / 2 + 0.5 for x, y in zip(first, second, strict=True)]
    value, p = float(np.mean(wins)), np.linspace(0, 1, 2001)
    m, n = (np.array([[len(x)] for x in strata]) for strata in (first, second))
    if min(m.min(), n.min()) < 2:
        return Estimate(value)
    shape = (1 - p) / (2 - p) + p / (1 + p)
    variance = (p * (1 - p) * (1 + ((m + n) / 2 - 1) * shape) / (m * n)).mean(0) / len(wins)
    half_step = max(0.5 / (m * n).min() / len(wins), p[1])
    plausible = p[abs(p - value) <= _NORMAL_QUANTILE * variance**0.5 + half_step]
    return Estimate(value, float(plausible[0]), float(plausible[-1]))
