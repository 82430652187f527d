"""One-sided tests of a measurement against its due, each with the smallest fault that it catches.

A sound run fails any one test with a chance of at most `LEVEL`. A fault of the stated size, or a
worse one, fails it with a chance of about `POWER` or more.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import beta, binom, chi2, norm

FALSE_ALARM_RATE = 1e-6  # of a whole audit
LEVEL = FALSE_ALARM_RATE / 11  # the meter has nine tests, and the attack has two
POWER = 0.99
_LEAST_NOISE = 1e-3  # a smaller share of the noise can hide behind float32's rounding


@dataclass(frozen=True, kw_only=True)
class Check:
    """A test's outcome. `smallest_fault` is None if the run is too small to show any fault."""

    measured: float
    smallest_fault: float | None
    passed: bool


def enough_noise(energies: ArrayLike, counts: ArrayLike) -> Check:
    """Test groups of standard normal draws, given each group's sum of squares and its size.

    It measures the standard deviation of the group that is hardest to explain by chance.
    """
    squares, sizes = np.broadcast_arrays(np.ravel(energies), np.ravel(counts))
    level, chances = LEVEL / squares.size, np.asarray(chi2.cdf(squares, sizes))
    worst = np.lexsort((squares / sizes, chances))[0]
    fewest = np.min(counts)
    smallest = math.sqrt(chi2.ppf(level, fewest) / chi2.ppf(POWER, fewest))
    return Check(
        measured=math.sqrt(squares[worst] / sizes[worst]),
        smallest_fault=smallest if smallest >= _LEAST_NOISE else None,
        passed=bool(chances[worst] >= level),
    )


def fresh_noise(agreement: float, signs: int, comparisons: int) -> Check:
    """Test the largest of so many sums, each of `signs` products of two draws' signs.

    Divided by `signs`, such a sum estimates the share of the noise that was used twice.
    """
    limit = _hoeffding(LEVEL / (2 * comparisons)) / math.sqrt(signs)
    smallest = limit + float(norm.ppf(POWER)) / math.sqrt(signs)
    return Check(
        measured=agreement / signs,
        smallest_fault=min(smallest, 1) if limit < 1 else None,
        passed=agreement / signs <= limit,
    )


def bounded_shift(excess: float, error: float, error_per_excess: float) -> Check:
    """Test a shift of 1 + `excess` times its due, whose standard error grows with any excess."""
    limit = _hoeffding(LEVEL)
    needed = limit + float(norm.ppf(POWER))
    room = 1 - (needed * error_per_excess) ** 2
    return Check(
        measured=1 + excess,
        smallest_fault=1 + needed * error / math.sqrt(room) if room > 0 else None,
        passed=excess <= limit * error,
    )


def rare_sampling(sampled: int, chances: int, rate: float) -> Check:
    """Test how often users were sampled, as a multiple of what `rate` allows."""
    most = int(binom.isf(LEVEL, chances, rate))
    # The rate at which the count exceeds `most` with the wanted power.
    caught = float(beta.ppf(POWER, most + 1, chances - most)) if most < chances else None
    return Check(
        measured=sampled / (chances * rate),
        smallest_fault=None if caught is None else caught / rate,
        passed=sampled <= most,
    )


def _hoeffding(level: float) -> float:
    """Return the standard deviations that a sum of random signs exceeds at most this often."""
    return math.sqrt(-2 * math.log(level))
