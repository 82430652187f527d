"""One private round: charge, sample, clip, average, add noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, require_choice, require_number
from fedpriv.privacy.adaptive import QuantileTracker
from fedpriv.privacy.clipping import ClippedSum, Clipping, Update
from fedpriv.privacy.estimators import Estimator, ExactAverage
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Release
from fedpriv.privacy.sampling import SAMPLERS

# Durably records a release, and returns a number that it has never returned before.
Charger = Callable[[Release], int]


def require_accountable(sampling: str, estimator: str, clipping: str) -> None:
    """Refuse the choices that no accountant here covers, which therefore never get noise."""
    unaccounted = {
        "`sampling` fixed": sampling != "poisson",
        "`estimator` exact": estimator == ExactAverage.name,
        "`clipping` none": clipping == "none",
    }
    for choice in filter(unaccounted.get, unaccounted):
        raise InputError(
            f"{choice} is for non-private baselines only, since no ε would be true of it. "
            "Set `noise_multiplier` to 0, or leave it out."
        )


@dataclass(frozen=True, kw_only=True)
class RoundParameters:
    """The public constants of a round. The noise and the accounting both derive from it."""

    sampling_rate: float
    noise_multiplier: float
    clipping: Clipping
    estimator: Estimator
    sampling: str = "poisson"
    tracker: QuantileTracker | None = None  # for adaptive clipping
    randomness: Randomness = field(default_factory=Randomness)

    def __post_init__(self) -> None:
        require_number("sampling_rate", self.sampling_rate, most=1)
        require_number("noise_multiplier", self.noise_multiplier, zero=True)
        require_choice("sampling", self.sampling, SAMPLERS)
        if self.noise_multiplier == 0:
            return
        require_accountable(self.sampling, self.estimator.name, self.clipping.mode)
        if not 1e-30 < self.noise_std < 1e30:
            raise InputError(
                f"Noise of size {self.noise_std:g} does not fit float32; "
                "bring `clip_norm` and `noise_multiplier` closer to 1."
            )

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each coordinate of the averaged update."""
        multiplier = self.noise_multiplier
        if multiplier == 0 or isinstance(self.estimator, ExactAverage):
            return 0.0
        if self.tracker is not None:
            multiplier = self.tracker.update_multiplier(multiplier)
        return multiplier * self.estimator.sensitivity(self.sampling_rate, self.clipping.clip_norm)

    def with_clip_norm(self, clip_norm: float) -> "RoundParameters":
        """Return the mechanism with another bound, and so with noise in proportion."""
        return replace(self, clipping=replace(self.clipping, clip_norm=clip_norm))

    @property
    def release(self) -> Release:
        """The description of what each round publishes."""
        return Release(
            sampling_rate=float(self.sampling_rate),
            noise_multiplier=float(self.noise_multiplier),
            noise_std=float(self.noise_std),
            clip_norm=float(self.clipping.clip_norm),
            clipping=self.clipping.mode,
            estimator=self.estimator.name,
            seeded=self.randomness.seed is not None,
        )


class Round:
    """One use of a mechanism. Creating it pays for it, and it yields one noised average.

    Assumes: only users in `cohort` are added to `sum`, and `cohort` and `sum` stay secret.
    Guarantees: `finish` and `successor` together are a Poisson-sampled Gaussian mechanism with
    the charged sampling rate and noise multiplier, for one user added or removed (the paper's
    Theorem 1).
    """

    def __init__(
        self, mechanism: RoundParameters, charge: Charger, population: int, sizes: Sequence[int]
    ) -> None:
        self.mechanism, self.release = mechanism, mechanism.release
        # The streams follow the charge, not the round number: a seeded round that is repeated
        # after a crash gets a fresh cohort and fresh noise too.
        index = charge(self.release)
        self._sampling, local, self._noise = (
            mechanism.randomness.stream(purpose, index) for purpose in ("cohort", "local", "noise")
        )
        sample = SAMPLERS[mechanism.sampling]
        self.cohort: NDArray[np.intp] = sample(population, mechanism.sampling_rate, self._sampling)
        self.local_seed = int(local.words(1)[0]) >> 1  # safe to show to users
        self.sum = ClippedSum(mechanism.clipping, sizes)
        self.successor = mechanism  # for the next round; `finish` may adapt its bound
        self._finished = False

    def finish(self) -> Update:
        """Return the noised average update, however few users took part."""
        if self._finished:
            raise RuntimeError("This round has released its average; another needs a new charge.")
        self._finished = True
        mechanism = self.mechanism
        if mechanism.tracker is not None:
            self.successor = mechanism.with_clip_norm(
                mechanism.tracker.next_clip_norm(
                    mechanism.clipping.clip_norm, self.sum.votes, self._noise.fork()
                )
            )
        divisor = mechanism.estimator.denominator(mechanism.sampling_rate, self.sum.weight)
        average = self.sum.total / divisor
        if mechanism.noise_multiplier == 0:
            return average
        average += self._draw_noise(average.size)
        # Rounding drops the low bits, which say the most about how the noise was drawn.
        return average.astype(np.float32)

    def _draw_noise(self, size: int) -> NDArray[np.float64]:
        return gaussian_noise(size, self.mechanism.noise_std, self._noise)
