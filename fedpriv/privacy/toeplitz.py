"""Choosing the Toeplitz matrix C that leaves a model the least noise, if rounds get C^-1 g.

The fits use only the size of a run. They decide how useful a mechanism is, and never what it is
charged: that is computed from the parameters that they return.
"""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_MOST_FITTED_ROUNDS = 10_000  # which bounds the time of a fit; longer runs get this one's
_DECIMALS = 6  # of stored parameters


def summed_noise(numerator: Vector, denominator: Vector, rounds: int) -> float:
    """Return the root mean square, over the rounds, of the running sum of C^-1 g for unit g.

    C's first column is the power series of `numerator` / `denominator`.
    """
    from scipy.signal import lfilter

    response = lfilter(denominator, numerator, np.ones(rounds))
    return math.sqrt(_later_share(rounds) @ response**2)


def _later_share(rounds: int) -> Vector:
    """Return, for each lag, the share of the rounds that have a draw so long before them."""
    return np.arange(rounds, 0, -1) / rounds


def fitted_rounds(rounds: int) -> int:
    """Return the length to fit a run at. It has two digits, so that a search meets few of them."""
    return min(max(int(float(f"{rounds:.2g}")), 1), _MOST_FITTED_ROUNDS)


@lru_cache(maxsize=1024)
def fit_bands(bands: int, rounds: int) -> tuple[float, ...]:
    """Return the first column, of norm about 1, with the least summed noise (McKenna 2024)."""
    from scipy.optimize import minimize
    from scipy.signal import lfilter

    rounds = max(rounds, bands)
    shares = _later_share(rounds)

    # The column is a running product of ratios below 1. It then falls, so C^-1 stays bounded.
    def column(log_ratios: Vector) -> Vector:
        return np.exp(np.insert(np.cumsum(log_ratios), 0, 0))

    def loss(log_ratios: Vector) -> tuple[float, Vector]:
        c = column(log_ratios)
        response = lfilter([1.0], c, np.ones(rounds))
        error, square = shares @ response**2, c @ c
        # The response's derivative by c_j is minus C^-1 of the response, delayed by j rounds.
        delayed = np.concatenate([np.zeros(bands - 1), lfilter([1.0], c, response)])
        slope = 2 * c / square - 2 * np.correlate(delayed, shares * response)[::-1] / error
        return math.log(error * square), np.cumsum((slope * c)[::-1])[::-1][1:]

    log_ratios = np.log1p(-0.5 / np.arange(1, bands))  # of the square root of the running sum
    if bands > 1:
        bounds = [(-5.0, -1e-4)] * (bands - 1)
        log_ratios = minimize(loss, log_ratios, jac=True, method="L-BFGS-B", bounds=bounds).x
    best = column(log_ratios)
    return _rounded(best / np.linalg.norm(best))


def as_fraction(decays: Iterable[float], scales: Iterable[float]) -> tuple[Vector, Vector]:
    """Return the numerator and denominator of 1 + x sum_j scales_j / (1 - decays_j x)."""
    numerator = denominator = np.ones(1)
    for decay, scale in zip(decays, scales, strict=True):
        numerator = np.convolve(numerator, [1, -decay]) + np.convolve(denominator, [0, scale])
        denominator = np.convolve(denominator, [1, -decay])
    return numerator, denominator


@lru_cache(maxsize=1024)
def fit_buffers(
    rounds: int, separation: int, turns: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the decays and the scales of two buffers, with the least noise for a given ε.

    That noise is the summed noise times the sensitivity (McMahan, Xu and Zhang 2024). A third
    buffer gains little.
    """
    from scipy.optimize import minimize
    from scipy.signal import lfilter

    earliest_turns = np.zeros(rounds)
    earliest_turns[: turns * separation : separation] = 1

    # Any point gives decays in (0, 1), and positive scales whose sum is below 1.
    def buffers(point: Vector) -> tuple[tuple[float, ...], tuple[float, ...]]:
        odds = np.exp(point[2:])
        return tuple(1 / (1 + np.exp(-point[:2]))), tuple(odds / (1 + odds.sum()))

    def loss(point: Vector) -> float:
        column = as_fraction(*buffers(point))
        sensitivity = float(np.linalg.norm(lfilter(*column, earliest_turns)))
        return math.log(summed_noise(*column, rounds) * sensitivity)

    start = [math.log(separation), 0.0, -1.0, -0.5]
    bounds = [(-6.0, 12.0)] * 2 + [(-12.0, 6.0)] * 2  # within which rounding keeps that true
    decays, scales = buffers(minimize(loss, start, method="L-BFGS-B", bounds=bounds).x)
    return _rounded(decays), _rounded(scales)


def _rounded(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(round(float(value), _DECIMALS) for value in values)
