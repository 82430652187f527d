"""The paper's two estimators of the weighted average update, each beside its sensitivity."""

from dataclasses import dataclass
from typing import ClassVar

from fedpriv.errors import require_choice, require_number


@dataclass(frozen=True)
class FixedDenominator:
    """f_f: divide the sum by the cohort's expected weight, q * W."""

    name: ClassVar[str] = "fixed"
    total_weight: float

    def __post_init__(self) -> None:
        require_number("total_weight", self.total_weight)

    def denominator(self, sampling_rate: float, cohort_weight: float) -> float:
        """Return the divisor of the sum, which ignores who was sampled and who answered."""
        return sampling_rate * self.total_weight

    def sensitivity(self, sampling_rate: float, clip_norm: float) -> float:
        """Return how far one user can move the estimate.

        Assumes: weights are in [0, 1], updates are clipped, and W is public.
        Guarantees: S / (q W) in L2 norm, for one user added or removed (the paper's Lemma 1).
        """
        return clip_norm / (sampling_rate * self.total_weight)


@dataclass(frozen=True)
class ClippedDenominator:
    """f_c: divide the sum by the cohort's real weight, but by no less than q * W_min."""

    name: ClassVar[str] = "clipped"
    min_total_weight: float

    def __post_init__(self) -> None:
        require_number("min_total_weight", self.min_total_weight)

    def denominator(self, sampling_rate: float, cohort_weight: float) -> float:
        """Return the divisor of the sum."""
        return max(sampling_rate * self.min_total_weight, cohort_weight)

    def sensitivity(self, sampling_rate: float, clip_norm: float) -> float:
        """Return how far one user can move the estimate, through the sum and the divisor.

        Assumes: weights are in [0, 1], updates are clipped before they are weighted, and W_min
        is public.
        Guarantees: 2 S / (q W_min) in L2 norm, for one user added to or removed from any cohort
        (the paper's Lemma 2).
        """
        return 2 * clip_norm / (sampling_rate * self.min_total_weight)


@dataclass(frozen=True)
class ExactAverage:
    """Divide the sum by the cohort's real weight, as federated averaging without privacy does.

    It has no sensitivity to scale noise to, so it never gets any.
    """

    name: ClassVar[str] = "exact"

    def denominator(self, sampling_rate: float, cohort_weight: float) -> float:
        """Return the divisor of the sum."""
        return cohort_weight or 1.0


Estimator = FixedDenominator | ClippedDenominator | ExactAverage


def choose_estimator(name: str, total_weight: float, min_total_weight: float | None) -> Estimator:
    """Return the named estimator; W_min defaults to 0.9 W."""
    require_choice("estimator", name, ("fixed", "clipped", "exact"))
    if name == ExactAverage.name:
        return ExactAverage()
    fixed = FixedDenominator(total_weight)
    if name == fixed.name:
        return fixed
    return ClippedDenominator(0.9 * total_weight if min_total_weight is None else min_total_weight)
