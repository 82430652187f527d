"""What the accountant needs to know about one published quantity."""

from dataclasses import dataclass
from typing import Any

# The neighbouring relations. What holds for the first also holds for the second, but not the
# other way round, so releases of both kinds compose under the second.
ADD_OR_REMOVE = "add_or_remove"  # one user, with all of their data, is added or removed
ZERO_OUT = "zero_out"  # one user's updates become zeros; who takes part when stays the same


@dataclass(frozen=True, kw_only=True)
class Release:
    """One Poisson-sampled Gaussian release. It holds public constants and no user data.

    The first three fields decide its privacy cost; the others record how it was made.
    """

    sampling_rate: float
    noise_multiplier: float
    extra_delta: float = 0.0  # the chance that it reveals a user whatever the noise hides
    kind: str = "round"  # or "vocabulary", or "basis"
    noise_std: float
    clip_norm: float
    clipping: str
    estimator: str
    seeded: bool
    ftrl: dict[str, Any] | None = None  # for a step of DP-FTRL: its mechanism, number and limits

    @property
    def cost(self) -> tuple[float, ...]:
        """The sampling rate, the noise multiplier and any extra delta, for the accountants."""
        extra = [self.extra_delta] if self.extra_delta else []
        return (self.sampling_rate, self.noise_multiplier, *extra)

    @property
    def neighbours(self) -> str:
        """The neighbouring relation under which the cost is true."""
        return ADD_OR_REMOVE if self.ftrl is None else ZERO_OUT
