"""The guarantee that remains against someone who knows who was in every cohort."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri
from scipy.stats import binom

from fedpriv.privacy.release import Costs

Distribution = tuple[NDArray[np.float64], NDArray[np.float64]]  # values of mu^2, and their chances

_MOST_VALUES = 2000
_TAIL = 1e-6  # the share of delta that pays for the counts that are too unlikely to list


def known_cohorts_epsilon(costs: Costs, delta: float) -> float:
    """Return epsilon without credit for sampling being secret.

    A user who is sampled k times at multiplier z meets a Gaussian mechanism with mu^2 = k / z^2.
    Delta is the mean of those mechanisms' deltas over the binomial k.
    """
    steps = +Counter(costs)
    delta = delta * (1 - _TAIL) - sum(rounds * sum(step[2:]) for step, rounds in steps.items())
    if not steps:
        return 0.0
    if delta <= 0 or min(step[1] for step in steps) < 1e-6:
        return math.inf
    values, chances = np.zeros(1), np.ones(1)
    for (rate, noise, *_), rounds in steps.items():
        # By Bernstein's inequality, no count beyond this is as likely as the smallest float.
        most = min(rounds, math.ceil(rounds * rate + 40 * math.sqrt(rounds * rate) + 500))
        counts = np.arange(rounds if rate == 1 else 0, most + 1)
        counts = counts[binom.sf(counts - 1, rounds, rate) > delta * _TAIL / len(steps)]
        own = _coarsen(counts / noise**2, binom.pmf(counts, rounds, rate))
        values, chances = _coarsen(np.add.outer(values, own[0]), np.outer(chances, own[1]))
    mu, chances = np.sqrt(values[values > 0]), chances[values > 0]

    def excess(epsilon: float) -> float:
        subtracted = np.exp(np.minimum(epsilon + log_ndtr(-mu / 2 - epsilon / mu), 0))
        return float(chances @ (ndtr(mu / 2 - epsilon / mu) - subtracted)) - delta

    if excess(0.0) <= 0:
        return 0.0
    enough = mu.max() * (mu.max() / 2 - float(ndtri(delta)) + 1)
    return float(brentq(excess, 0.0, enough, xtol=1e-7)) + 1e-6


def _coarsen(values: NDArray[np.float64], chances: NDArray[np.float64]) -> Distribution:
    """Round the values up to a grid if there are too many, which keeps the bound true."""
    values, chances = values.ravel(), chances.ravel()
    if len(values) <= _MOST_VALUES:
        return values, chances
    step = values.max() / (_MOST_VALUES - 1)
    merged = np.bincount(np.ceil(values / step).astype(np.intp), chances)
    return np.arange(len(merged)) * step, merged.astype(np.float64)
