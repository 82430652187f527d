"""The audit's one-sided hypothesis tests, each with the smallest fault that it can detect.

A correct run fails any one test with probability at most `LEVEL`. A run with a fault of the stated
size, or a worse one, fails it with probability about `POWER` or more.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import beta, binom, chi2, norm

FALSE_ALARM_RATE = 1e-6  # of a whole audit
LEVEL = FALSE_ALARM_RATE / 11  # Bonferroni: nine tests of the mechanism, two of the attack
POWER = 0.99
_MIN_NOISE = 1e-3  # a smaller share of the noise can hide behind float32's rounding


@dataclass(frozen=True, kw_only=True)
class Check:
    """A test's outcome. `smallest_fault` is None if the run is too small to show any fault."""

    measured: float
    smallest_fault: float | None
    passed: bool


def enough_noise(energies: ArrayLike, counts: ArrayLike) -> Check:
    """Chi-squared test that no group of noise draws has a standard deviation below 1.

    `energies` are the groups' sums of squares, and `counts` their sizes. The measured value is the
    standard deviation of the group with the lowest p-value.
    """
    squares, sizes = np.broadcast_arrays(np.ravel(energies), np.ravel(counts))
    level, p_values = LEVEL / squares.size, np.asarray(chi2.cdf(squares, sizes))
    worst = np.lexsort((squares / sizes, p_values))[0]
    fewest = np.min(counts)
    smallest = math.sqrt(chi2.ppf(level, fewest) / chi2.ppf(POWER, fewest))
    return Check(
        measured=math.sqrt(squares[worst] / sizes[worst]),
        smallest_fault=smallest if smallest >= _MIN_NOISE else None,
        passed=bool(p_values[worst] >= level),
    )


def fresh_noise(agreement: float, signs: int, comparisons: int) -> Check:
    """Sign-correlation test that no two noise vectors share draws.

    For a pair of vectors, sum the products of their signs over `signs` coordinates. `agreement` is
    the largest such sum among `comparisons` pairs. Divided by `signs`, it estimates the share of
    the noise that was used twice.
    """
    limit = _hoeffding(LEVEL / (2 * comparisons)) / math.sqrt(signs)
    smallest = limit + float(norm.ppf(POWER)) / math.sqrt(signs)
    return Check(
        measured=agreement / signs,
        smallest_fault=min(smallest, 1) if limit < 1 else None,
        passed=agreement / signs <= limit,
    )


def bounded_shift(excess: float, error: float, error_per_excess: float) -> Check:
    """Test that a user moved the model no further than the sensitivity allows.

    The measured shift is 1 + `excess` times that bound, with the standard error `error`. A true
    excess of x would add `error_per_excess` times x to that error, in quadrature.
    """
    limit = _hoeffding(LEVEL)
    needed = limit + float(norm.ppf(POWER))
    room = 1 - (needed * error_per_excess) ** 2
    return Check(
        measured=1 + excess,
        smallest_fault=1 + needed * error / math.sqrt(room) if room > 0 else None,
        passed=excess <= limit * error,
    )


def rare_sampling(sampled: int, chances: int, rate: float) -> Check:
    """Binomial test that `sampled` out of `chances` trials is not too many for the `rate`."""
    most = int(binom.isf(LEVEL, chances, rate))
    # The rate at which the count exceeds `most` with the wanted power.
    caught = float(beta.ppf(POWER, most + 1, chances - most)) if most < chances else None
    return Check(
        measured=sampled / (chances * rate),
        smallest_fault=None if caught is None else caught / rate,
        passed=sampled <= most,
    )


def spaced_turns(least_gap: float, separation: int) -> Check:
    """Test that no two turns of a user were closer than claimed. It raises no false alarm."""
    return Check(
        measured=least_gap / separation,
        smallest_fault=(separation - 1) / separation,
        passed=least_gap >= separation,
    )


def _hoeffding(level: float) -> float:
    """Return the z-score that a sum of random signs exceeds with probability at most `level`."""
    return math.sqrt(-2 * math.log(level))
