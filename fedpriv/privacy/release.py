"""What the accountant needs to know about one published quantity."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# The neighbouring relations. What holds for the first also holds for the second, but not the
# other way round, so releases of both kinds compose under the second.
ADD_OR_REMOVE = "add_or_remove"  # one user, with all of their data, is added or removed
ZERO_OUT = "zero_out"  # one user's updates become zeros; who takes part when stays the same

# How many releases are made at each (sampling_rate, noise_multiplier). A release that also has an
# extra delta carries it as a third number.
Costs = Mapping[tuple[float, ...], int]
POISSON = "poisson"  # the paper's mechanism, whose releases need no details


@dataclass(frozen=True, kw_only=True)
class Release:
    """One Poisson-sampled Gaussian release. It holds public constants and no user data.

    The first three fields decide its privacy cost; the others record how it was made. A sampling
    rate of 0 marks a step that an earlier one of its history has paid for.
    """

    sampling_rate: float
    noise_multiplier: float
    extra_delta: float = 0.0  # the chance that it reveals a user whatever the noise hides
    kind: str = "round"  # or "vocabulary", "word_pairs" or "basis"
    noise_std: float
    clip_norm: float
    clipping: str
    estimator: str
    seeded: bool
    exact_noise: bool = False  # whether all of it was made without floating-point noise
    mechanism: str = POISSON
    details: dict[str, Any] | None = None  # what any other mechanism records of its step

    @property
    def cost(self) -> tuple[float, ...]:
        """The sampling rate, the noise multiplier and any extra delta, for the accountants."""
        if self.extra_delta:
            return (self.sampling_rate, self.noise_multiplier, self.extra_delta)
        return (self.sampling_rate, self.noise_multiplier)

    @property
    def ftrl(self) -> dict[str, Any] | None:
        """The details of a step of DP-FTRL, under the name that they had in the first release."""
        return {self.mechanism: self.details}.get("ftrl")

    @property
    def history(self) -> tuple[str, int] | None:
        """The id of the secrets that it was made with, and its step among them, if it had any."""
        if self.details is None or "id" not in self.details:
            return None
        return self.details["id"], self.details["step"]

    @property
    def constants(self) -> dict[str, Any]:
        """Its details without those that tell it from the other steps of its run."""
        return {name: v for name, v in (self.details or {}).items() if name not in ("id", "step")}


# Durably records a release, and returns a number that it has never returned before.
# In a run it is `Ledger.charge`.
Charger = Callable[[Release], int]
