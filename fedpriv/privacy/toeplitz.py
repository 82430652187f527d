"""How much noise a model gathers when the rounds' noise is C^-1 g, for a Toeplitz matrix C.

The fits here use only the size of a run. They decide how useful a mechanism is, never how private.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

_MOST_FITTED_ROUNDS = 10_000  # longer runs gain next to nothing from a fit of their own
_DECIMALS = 6  # of stored parameters


def summed_noise(numerator: ArrayLike, denominator: ArrayLike, rounds: int) -> float:
    """Return the root mean square, over the rounds, of the running sum of C^-1 g for unit g.

    C's first column is the power series of `numerator` / `denominator`.
    """
    from scipy.signal import lfilter

    response = lfilter(denominator, numerator, np.ones(rounds))
    return math.sqrt(_later_share(rounds) @ response**2)


def _later_share(rounds: int) -> NDArray[np.float64]:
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
    def column(log_ratios: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.exp(np.concatenate([[0.0], np.cumsum(log_ratios)]))

    def loss(log_ratios: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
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
    return tuple(np.round(best / np.linalg.norm(best), _DECIMALS).tolist())
