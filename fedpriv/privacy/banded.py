"""Banded noise, amplified by sampling (Choquette-Choo et al. 2023).

Each user belongs to one of b = `bands` groups, and step t samples only group t mod b. The rounds'
sums N are released as N + C^-1 g, for independent Gaussians g and a lower-triangular Toeplitz
matrix C whose columns have b entries and norm 1. That is a function of C N + g, in which a user's
turn moves only the b rows that start at it. Their turns are a multiple of b apart, so each has
rows of its own: every cycle of b steps is one Poisson-sampled Gaussian release.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, require_count
from fedpriv.privacy.mechanism import Candidates, Mechanism, NoiseModel, RunSize, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream, keyed_hash
from fedpriv.privacy.release import ADD_OR_REMOVE, Release
from fedpriv.privacy.sampling import poisson_sample
from fedpriv.privacy.toeplitz import fit_bands, fitted_rounds, summed_noise

MOST_BANDS = 256
_MOST_BYTES = 8 * 2**30  # of remembered noise, which is both in memory and on disk
_TRIED_BANDS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32)
_BLOCK = 1 << 14  # coordinates at a time, so that the temporaries stay in cache


@dataclass(frozen=True, kw_only=True)
class BandedNoise(Mechanism):
    """A secret sample of one group in each round, with noise that the next rounds partly cancel.

    Its secrets are the `group_key`, and the noise of the last b - 1 steps as `vectors`.

    Assumes: the parameters are the same at every step, with a fixed denominator; a user keeps
    their key; and nobody learns who was sampled.
    Guarantees: the first T steps are as private as ceil(T / b) Poisson-sampled Gaussians with rate
    b q and multiplier z, for one user added or removed. That holds whichever group the user is in.
    The first step of each cycle is charged for all of it.
    """

    name = "banded"
    title = "Banded noise"
    neighbours = ADD_OR_REMOVE
    assumptions = (
        "The noise that the server remembers between rounds stays secret, and each user keeps "
        "their id, and so their group, for the whole run.",
    )
    keeps_secrets = True
    samples_by_key = True
    prepays_steps = True
    correlated_noise = True
    amplified_only_by_sampling = True

    bands: int
    coefficients: Sequence[float]  # C's first column, up to a factor

    def __post_init__(self) -> None:
        require_count("bands", self.bands)
        column = tuple(map(float, self.coefficients))
        if len(column) != self.bands or not all(0 <= c <= column[0] <= 1 for c in column):
            raise InputError(
                f"Banded noise needs {self.bands} coefficients from 0 to 1, the largest first."
            )
        if column[0] < 1e-3:
            raise InputError("The first coefficient of banded noise is too small to divide by.")
        object.__setattr__(self, "coefficients", column)

    @property
    def column(self) -> NDArray[np.float64]:
        """C's first column. It is normalised here, so no stored value can raise the sensitivity."""
        return np.asarray(np.divide(self.coefficients, math.hypot(*self.coefficients)))

    def group_rate(self, sampling_rate: float) -> float:
        """Return the chance that a member of a step's group is sampled."""
        return min(self.bands * sampling_rate, 1.0)

    @classmethod
    def alternatives(cls, size: RunSize, options: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return the numbers of bands that are worth trying, unless the user gave one."""
        if "bands" in options or size.rounds == 0:
            return [options]
        tried = {min(bands, _most_bands(size)) for bands in _TRIED_BANDS}
        # Of the numbers that take as many cycles, the least has the lowest sampling rate.
        least = {math.ceil(size.rounds / math.ceil(size.rounds / bands)) for bands in tried}
        return [{"bands": bands} for bands in sorted(least)]

    @classmethod
    def for_run(cls, size: RunSize, options: Mapping[str, Any]) -> Self:
        """Fit the coefficients to the run's length."""
        bands = options.get("bands", 1)
        require_count("bands", bands)
        if bands > MOST_BANDS:
            raise InputError(f"`bands` is {bands:,}, and the limit is {MOST_BANDS}; lower it.")
        if bands > _most_bands(size):
            raise InputError(
                f"`bands` is {bands:,}, but {size.users:,} users make only {_most_bands(size):,} "
                f"groups that can each fill a round of {size.users_per_round:,g}. Lower `bands` or "
                "`users_per_round`, or leave `bands` out."
            )
        return cls(bands=bands, coefficients=fit_bands(bands, fitted_rounds(size.rounds)))

    def scaled_down(self, size: RunSize) -> Self:
        """Return the same bands, if the smaller population has enough users for them."""
        if self.bands > _most_bands(size):
            raise InputError(
                f"The projected run has {self.bands} bands, but {size.users:,} users make only "
                f"{_most_bands(size):,} groups that can each fill a round of "
                f"{size.users_per_round:,g}. Simulate a smaller cohort, or give more users."
            )
        return self

    def summed_noise(self, rounds: int) -> float:
        """Return what is left of the noise once later rounds have cancelled their part."""
        return summed_noise(self.column, np.ones(1), fitted_rounds(rounds))

    def round_costs(
        self, sampling_rate: float, noise_multiplier: float, first_step: int, rounds: int
    ) -> Counter[tuple[float, ...]]:
        """Return one release for each of these steps that begins a cycle."""
        cycles = (first_step + rounds - 1) // self.bands - (first_step - 1) // self.bands
        if cycles == 0:
            return Counter()
        return Counter({(self.group_rate(sampling_rate), noise_multiplier): cycles})

    @classmethod
    def largest_cohort(cls, users: int, options: Mapping[str, Any]) -> int:
        """Return the expected size of a group."""
        bands = options.get("bands", 1)
        require_count("bands", bands)
        return max(users // int(bands), 1)

    def choose_cohort(
        self, parameters: RoundParameters, candidates: Candidates, secrets: Secrets, stream: Stream
    ) -> NDArray[np.intp]:
        """Sample each member of the step's group independently."""
        if candidates.keys is None:
            raise ValueError("Banded noise needs the candidates' keys, to find their groups.")
        if secrets.step == 0:
            secrets.arrays["group_key"] = stream.words(4)
        # No user's group depends on another user, so the groups' sizes vary.
        groups = keyed_hash(secrets.arrays["group_key"], candidates.keys) % np.uint64(self.bands)
        members = np.flatnonzero(groups == secrets.step % self.bands)
        rate = self.group_rate(parameters.sampling_rate)
        return members[poisson_sample(len(members), rate, stream)]

    def correlate(self, noise: NDArray[np.float64], secrets: Secrets) -> NDArray[np.float64]:
        """Return this step's row of C^-1 g, given its row of g."""
        column, step = self.column, secrets.step
        lags = range(1, min(step + 1, self.bands))
        earlier = [(column[lag], secrets.vectors[step - lag]) for lag in lags]
        correlated = noise.copy()
        for start in range(0, len(noise), _BLOCK):
            block = correlated[start : start + _BLOCK]
            for coefficient, vector in earlier:
                block -= coefficient * vector[start : start + _BLOCK]
            block /= column[0]
        secrets.vectors[step] = correlated
        secrets.vectors.pop(step + 1 - self.bands, None)
        return correlated

    def require_model_fits(self, coordinates: int) -> None:
        """Refuse to remember more noise than the limit."""
        if (most := _MOST_BYTES // (8 * coordinates) + 1) < self.bands:
            raise InputError(
                f"With {self.bands} bands the server would keep {self.bands - 1} noise vectors of "
                f"{coordinates:,} parameters each, and the limit is {_MOST_BYTES // 2**30} GiB. "
                f"Set `bands` to at most {most}, or train fewer parameters."
            )

    def secret_bytes(self, coordinates: int, users: int) -> int:
        """Return the size of b - 1 vectors, and of the next one, which is written beside them."""
        return 8 * coordinates * self.bands if self.bands > 1 else 0

    def release(self, parameters: RoundParameters, secrets: Secrets) -> Release:
        """Return the next step's charge. Its details have the group's rate even if it is free."""
        release = super().release(parameters, secrets)
        rate = {"sampling_rate": self.group_rate(parameters.sampling_rate)}
        return replace(release, details={**rate, **(release.details or {})})

    @classmethod
    def could_have_made(cls, release: Release) -> bool:
        """Say whether the release has a step's details, and is charged if it begins a cycle."""
        details = dict(release.details or {})
        rate = details.pop("sampling_rate", None)
        if not rate or not super().could_have_made(replace(release, details=details)):
            return False
        is_prepaid = details["step"] % details["bands"] > 0
        return release.cost == (0 if is_prepaid else rate, details["noise_multiplier"])

    def describe(self) -> str:
        """Return the number of bands."""
        if self.bands == 1:
            return "1 band (the same as Poisson sampling)"
        return f"{self.bands} bands ({self.bands} groups of users take turns)"

    def noise_model(self) -> NoiseModel:
        """Return the audit's own account of the correlation."""
        return _BandedNoiseModel()


def _most_bands(size: RunSize) -> int:
    return max(int(size.users / size.users_per_round), 1)


class _BandedNoiseModel(NoiseModel):
    """For audits only: multiplies by the C in the charge, where the mechanism has its inverse."""

    def __init__(self) -> None:
        self._latest: deque[NDArray[np.float64]] = deque()

    def cohort_rate(self, release: Release, parameters: RoundParameters) -> float:
        return float(release.constants["sampling_rate"] / release.constants["bands"])

    def least_separation(self, release: Release) -> int:
        return int(release.constants["bands"])

    def decorrelate(
        self, release: Release, noise: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], float]:
        # Scaled to begin with 1, so that a fault in this round's signal shows at its own size.
        column = np.array(release.constants["coefficients"]) / release.constants["coefficients"][0]
        self._latest.appendleft(noise)
        row = np.zeros(len(noise))
        for coefficient, vector in zip(column, self._latest, strict=False):
            row += coefficient * vector
        if len(self._latest) == len(column):
            self._latest.pop()
        return row, release.noise_multiplier * float(np.linalg.norm(column))
