"""The moments accountant as McMahan et al. (2018) used it."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

_LAMBDAS = np.arange(1, 33)  # the paper's tables come out with exactly these orders


def moments_epsilon(costs: Mapping[tuple[float, float], int], delta: float) -> float:
    """Return the minimum over lambda of (sum of the rounds' log moments - ln delta) / lambda."""
    total = sum(rounds * _log_moments(*step) for step, rounds in costs.items())
    return float(np.min((total - math.log(delta)) / _LAMBDAS))


@lru_cache(maxsize=256)
def _log_moments(sampling_rate: float, noise_multiplier: float) -> NDArray[np.float64]:
    return np.array(
        [_log_moment(sampling_rate, noise_multiplier, int(order)) for order in _LAMBDAS + 1]
    )


def _log_moment(sampling_rate: float, noise_multiplier: float, order: int) -> float:
    """Return ln E[exp(i (i - 1) / (2 z^2))] for i ~ Binomial(order, q)."""
    scale = 1 / (2 * noise_multiplier**2)
    if sampling_rate == 1:
        return order * (order - 1) * scale
    terms = [
        math.log(math.comb(order, i))
        + (order - i) * math.log1p(-sampling_rate)
        + i * math.log(sampling_rate)
        + i * (i - 1) * scale
        for i in range(order + 1)
    ]
    return max(float(logsumexp(terms)), 0.0)
