"""A policy as a product of independent parts: its actions, log-probabilities and entropies.

A row of a `table` holds a head's inputs. `parts` has a row for each number of an action, with the
fields below. A choice among SIZE actions reads that many logits from COLUMN on, and a switch reads
one. A Gaussian's mean is CENTRE + UNIT * x, or tanh(x) if BOUNDED. In those units its variance is
FLOOR plus a function of the input SIZE columns further on: exp(RATE * x), or softplus if RATE is 0.
With a SIZE of 0 it is FLOOR alone.
"""

import math

import numpy as np
from numpy.typing import NDArray

from asyncrl.kernels.jit import Floats, helper, kernel

Doubles = NDArray[np.float64]
CHOICE, SWITCH, GAUSSIAN = range(3)
KIND, COLUMN, SIZE, CENTRE, UNIT, BOUNDED, FLOOR, RATE = range(8)
NEVER = -1e9  # The logit of an illegal action, as in `masks`.
MODE = -1.0  # The draw that takes the likeliest action.


@kernel
def choose(table: Floats, t: int, start: int, stop: int, draw: float) -> int:
    """From softmax(table[t, start:stop]), by a `draw` in [0, 1). Legal, even among NaNs."""
    log_total, best = log_sum_exp(table, t, start, stop) if draw >= 0 else 0.0, start
    for j in range(start, stop):
        if table[t, j] == NEVER:
            continue
        if draw >= 0:
            best, draw = j, draw - math.exp(table[t, j] - log_total)
            if draw < 0:
                break
        elif table[t, best] == NEVER or table[t, j] > table[t, best]:
            best = j
    return best - start


@kernel
def draw_actions(
    table: Floats, first: int, parts: Doubles, noise: Doubles, actions: Floats
) -> None:
    """Fill `actions` [B, P] for the rows from `first` on. The env never gets a NaN.

    `noise` is standard normal, [B, P]. If it is empty, they are the likeliest actions.
    """
    for i in range(len(actions)):
        for p in range(len(parts)):
            t, j, z = first + i, int(parts[p, COLUMN]), noise[i, p] if len(noise) else 0.0
            if parts[p, KIND] == GAUSSIAN:
                mean, variance, _, _ = _gaussian(table, t, parts, p)
                x = parts[p, CENTRE] + parts[p, UNIT] * (mean + math.sqrt(variance) * z)
                actions[i, p] = x if abs(x) < 1e38 else 0  # Reordering can erase `isfinite`.
                continue
            draw = 0.5 * math.erfc(-z / math.sqrt(2))
            if parts[p, KIND] == SWITCH:
                actions[i, p] = draw < _sigmoid(1.0 * table[t, j])
            else:
                stop = j + int(parts[p, SIZE])
                actions[i, p] = choose(table, t, j, stop, draw if len(noise) else MODE)


@helper
def score(
    table: Floats, t: int, parts: Doubles, actions: Floats, i: int, slopes: Doubles
) -> tuple[float, float]:
    """The log-probability of actions[i] in row t, and the entropy there.

    Their derivatives by each column go into `slopes`, [2, columns].
    """
    log_prob = entropy = 0.0
    for p in range(len(parts)):
        j, size, action = int(parts[p, COLUMN]), int(parts[p, SIZE]), actions[i, p]
        if parts[p, KIND] == CHOICE:
            top, total, own = _largest(table, t, j, j + size), 0.0, 0.0
            for k in range(j, j + size):
                slopes[1, k] = math.exp(table[t, k] - top)
                total += slopes[1, k]
            log_total = top + math.log(total)
            for k in range(j, j + size):
                log_p = table[t, k] - log_total
                slopes[1, k] = prob = slopes[1, k] / total
                slopes[0, k] = (k - j == action) - prob
                log_prob += log_p if k - j == action else 0.0
                own -= prob * log_p if prob else 0.0
            for k in range(j, j + size):
                slopes[1, k] *= log_total - table[t, k] - own if slopes[1, k] else 0.0
            entropy += own
        elif parts[p, KIND] == SWITCH:
            logit = 1.0 * table[t, j]
            prob, log_total = _sigmoid(logit), _softplus(logit)
            log_prob += action * logit - log_total
            entropy += log_total - prob * logit
            slopes[0, j], slopes[1, j] = action - prob, -logit * prob * (1 - prob)
        else:
            mean, variance, mean_slope, variance_slope = _gaussian(table, t, parts, p)
            error = (action - parts[p, CENTRE]) / parts[p, UNIT] - mean
            log_volume = 0.5 * math.log(2 * math.pi * variance * parts[p, UNIT] ** 2)
            log_prob -= 0.5 * error * error / variance + log_volume
            entropy += 0.5 + log_volume
            slopes[0, j], slopes[1, j] = mean_slope * error / variance, 0.0
            if size:
                slopes[1, j + size] = variance_slope / (2 * variance)
                slopes[0, j + size] = slopes[1, j + size] * (error * error / variance - 1)
    return log_prob, entropy


@kernel
def score_rows(table: Floats, parts: Doubles, actions: Floats, scores: Floats) -> None:
    """Fill `scores` [2, T] with `score` of the first T rows."""
    slopes = np.zeros((2, table.shape[1]))
    for t in range(len(actions)):
        scores[0, t], scores[1, t] = score(table, t, parts, actions, t, slopes)


@helper
def chain(slopes: Doubles, by_log_prob: float, by_entropy: float, grads: Floats, t: int) -> None:
    """Fill row t of `grads`, from a loss's derivatives by the two results of `score`."""
    for j in range(grads.shape[1]):
        grads[t, j] = by_log_prob * slopes[0, j] + by_entropy * slopes[1, j]


@helper
def log_sum_exp(table: Floats, t: int, start: int, stop: int) -> float:
    top, total = _largest(table, t, start, stop), 0.0
    for j in range(start, stop):
        total += math.exp(table[t, j] - top)
    return top + math.log(total)


@helper
def _largest(table: Floats, t: int, start: int, stop: int) -> float:
    top = 1.0 * table[t, start]
    for j in range(start + 1, stop):
        top = table[t, j] if table[t, j] > top else top
    return top


@helper
def _gaussian(table: Floats, t: int, parts: Doubles, p: int) -> tuple[float, float, float, float]:
    """The mean and the variance in the part's units, and their slopes."""
    j, size, rate = int(parts[p, COLUMN]), int(parts[p, SIZE]), parts[p, RATE]
    mean, mean_slope, x = 1.0 * table[t, j], 1.0, 1.0 * table[t, j + size]  # As doubles.
    if parts[p, BOUNDED]:
        mean = math.tanh(mean)
        mean_slope = 1 - mean * mean
    variance = slope = 0.0
    if size and rate:
        variance = math.exp(rate * x)
        slope = rate * variance
    elif size:
        variance, slope = _softplus(x), _sigmoid(x)
    return mean, variance + parts[p, FLOOR], mean_slope, slope


@helper
def _softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + math.log1p(math.exp(-abs(x)))


@helper
def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))
