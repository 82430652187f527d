"""Empirical lower bounds and estimates of epsilon, from a membership attack on canaries."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom, t

from fedpriv.accounting.gaussian import gaussian_epsilon

CONFIDENCE = 0.95


def one_run_bound(
    canaries: int, guesses: int, correct: int, delta: float, confidence: float = CONFIDENCE
) -> float:
    """Return a lower bound on epsilon from `correct` of `guesses` (Steinke et al. 2023).

    Assumes: each canary was included by a fair coin, and `guesses` was fixed beforehand.
    """

    def excess(epsilon: float) -> float:
        """Return the p-value of this epsilon, minus the significance level."""
        accuracy = float(expit(epsilon))
        just_below = np.cumsum(binom.pmf(np.arange(correct - 1, -1, -1), guesses, accuracy))
        slack = (just_below / np.arange(1, correct + 1)).max(initial=0)
        tail = binom.sf(correct - 1, guesses, accuracy)
        return float(tail + 2 * canaries * delta * slack) - (1 - confidence)

    # The p-value need not rise monotonically with epsilon, so take its first crossing.
    for high in np.arange(0, 40, 0.1):
        if excess(high) > 0:
            return float(brentq(excess, high - 0.1, high)) if high else 0.0
    raise ValueError("there are more correct guesses than guesses")


def one_shot_estimate(
    shifts: NDArray[np.float64], delta: float, level: float
) -> tuple[float, float]:
    """Estimate epsilon from the inserted canaries' `shifts` (Andrew et al. 2024).

    The first value is the epsilon of a Gaussian mechanism with their mean shift; it is not a
    bound. The second uses the mean's lower confidence limit at the significance `level` instead.
    """
    mean, error = float(shifts.mean()), float(shifts.std()) / math.sqrt(len(shifts))
    estimate, lower = (
        gaussian_epsilon(mu, delta) if mu > 1e-6 else 0.0
        for mu in (mean, mean - float(t.isf(level, len(shifts) - 1)) * error)
    )
    return estimate, lower
