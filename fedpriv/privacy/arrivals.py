"""A noised count of the updates that arrived, which rides along as one more coordinate.

The count comes from the same cohort as the update, so a sampled charge of its own would understate
ε. Instead each user's vector is (sqrt(1 - c^2) u, c S), for their clipped update u, the clip norm S
and the `share` c. Its norm is at most S, so the round's one charge covers both.
"""

import math
from dataclasses import dataclass

from fedpriv.errors import require_number

_WANTED_ERROR = 0.04  # of the count, as a share of the expected cohort
_LEAST_SHARE, _LARGEST_SHARE = 0.01, 0.2  # the largest shortens the update by 2%


@dataclass(frozen=True)
class ArrivalCount:
    """How much of a round's sensitivity the count takes."""

    share: float

    def __post_init__(self) -> None:
        require_number("count_share", self.share, most=_LARGEST_SHARE)

    @classmethod
    def for_run(cls, users_per_round: float, noise_multiplier: float) -> "ArrivalCount":
        """Return the least share that gives a useful count, from public numbers."""
        share = noise_multiplier / (_WANTED_ERROR * users_per_round)
        return cls(float(f"{min(max(share, _LEAST_SHARE), _LARGEST_SHARE):.3g}"))

    @property
    def update_factor(self) -> float:
        """What the sum of the updates is multiplied by, to leave room for the count."""
        return math.sqrt(1 - self.share**2)

    def noised(self, count: int, noise: float) -> int:
        """Return the count with the last coordinate's noise, given in units of the sensitivity.

        Assumes: one user moves `count` by at most 1, and the estimate of the update, before
        `update_factor`, by at most one unit.
        Guarantees: they move (update_factor * estimate, share * count) by at most one unit.
        """
        return round(count + noise / self.share)
