"""95% confidence intervals for a mean score, and for the difference between two.

A measured score is uncertain for two reasons: the runs are random, and the test users are a sample
of all users. Each reason adds a variance, with its own degrees of freedom. The interval is
Student's, with the degrees that Welch and Satterthwaite give for the sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.runs.output.held_out_counts import HeldOutCounts

_Values = NDArray[np.float64]
_SAME_SCORE = 1e-3  # counts are of a score if they pool to it; ties may fall differently


@dataclass(frozen=True)
class Estimate:
    """A value with its interval, whose ends are NaN if there are too few runs for one."""

    value: float
    low: float = math.nan
    high: float = math.nan
    includes_users: bool = False  # the sampling of the test users, as well as the runs' randomness

    @property
    def has_interval(self) -> bool:
        """Whether the ends are known."""
        return math.isfinite(self.high - self.low)


@dataclass(frozen=True)
class Sample:
    """The final scores of some runs that differ only in their randomness."""

    scores: _Values
    # How much each test user pulls on the mean score, if that is known. These average to zero.
    influences: _Values | None = None
    test_set: str | None = None

    @classmethod
    def of(cls, scores: Sequence[float], counts: Sequence[HeldOutCounts | None]) -> Self:
        """Gather each run's score, and its users' counts if they are what that score counted."""
        values = np.array(scores, np.float64)
        known = [one for one in counts if one is not None]
        if len(known) < len(values) or len({one.test_set for one in known}) != 1:
            return cls(values)
        right, total = np.array([one.right for one in known]), np.array(known[0].total)
        pooled = right.sum(axis=1) / total.sum()
        if len(total) < 2 or not np.allclose(pooled, values, rtol=0, atol=_SAME_SCORE):
            return cls(values)
        # The score is a ratio of two sums over users, which this linearises.
        influences = (right.mean(axis=0) - pooled.mean() * total) / total.mean()
        return cls(values, influences, known[0].test_set)

    def mean(self) -> Estimate:
        """Return the score to expect of a new run on new users."""
        users = [] if self.influences is None else [self.influences]
        return _estimate(float(self.scores.mean()), [self.scores], users)

    def minus(self, other: "Sample") -> Estimate:
        """Return the difference to expect. Users who are hard for both sides cancel out of it."""
        users = []
        if self.influences is not None and other.influences is not None:
            is_paired = self.test_set == other.test_set
            both = [self.influences, other.influences]
            users = [self.influences - other.influences] if is_paired else both
        difference = float(self.scores.mean()) - float(other.scores.mean())
        return _estimate(difference, [self.scores, other.scores], users)


def _estimate(value: float, runs: list[_Values], users: list[_Values]) -> Estimate:
    from scipy.special import stdtrit

    if min(map(len, runs)) < 2 or not math.isfinite(value):
        return Estimate(value)
    variances = np.array([part.var(ddof=1) / len(part) for part in (*runs, *users)])
    freedoms = np.array([len(part) - 1 for part in (*runs, *users)])
    margin, total = 0.0, variances.sum()
    if total > 0:
        freedom = 1 / ((variances / total) ** 2 / freedoms).sum()
        margin = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return Estimate(value, value - margin, value + margin, includes_users=bool(users))
