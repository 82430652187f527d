"""The public constants of one round: its sampling rate, its clipping and its noise."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

from fedpriv.errors import InputError, require_choice, require_count, require_number
from fedpriv.privacy.adaptive import QuantileTracker
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import Estimator, ExactAverage, FixedDenominator
from fedpriv.privacy.exact import bits_for
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Release
from fedpriv.privacy.sampling import SAMPLERS


def require_accountable(sampling: str, estimator: str, clipping: str) -> None:
    """Refuse the choices that no accountant here covers, which therefore never get noise."""
    if sampling != "poisson":
        choice = "`sampling` fixed"
    elif estimator == ExactAverage.name:
        choice = "`estimator` exact"
    elif clipping == "none":
        choice = "`clipping` none"
    else:
        return
    raise InputError(
        f"{choice} is for non-private baselines only, since no ε would be true of it. "
        "Set `noise_multiplier` to 0, or leave it out."
    )


def require_fixed_denominator(estimator: str) -> None:
    """Refuse exact noise for a divisor that depends on the cohort."""
    if estimator != FixedDenominator.name:
        raise InputError("Exact `noise` needs the fixed `estimator`; leave one of the two out.")


@dataclass(frozen=True, kw_only=True)
class RoundParameters:
    """The public constants of a round. The noise and the accounting both derive from it."""

    sampling_rate: float
    noise_multiplier: float
    clipping: Clipping
    estimator: Estimator
    sampling: str = "poisson"
    tracker: QuantileTracker | None = None  # for adaptive clipping
    arrivals: ArrivalCount | None = None  # on devices
    exact_noise: bool = False  # integer sums and a discrete Gaussian; it sets `clipping.bits`
    noising_servers: int = 1  # with a helper 2, each of which adds all the noise that is charged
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
        if self.exact_noise:
            require_fixed_denominator(self.estimator.name)
            if self.arrivals is not None:
                bits_for(self.squared_count_multiplier(self.arrivals))  # refuses before a charge
            on_steps = replace(self.clipping, bits=bits_for(self.squared_sum_multiplier))
            object.__setattr__(self, "clipping", on_steps)

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each coordinate of the averaged update."""
        if self.noise_multiplier == 0 or isinstance(self.estimator, ExactAverage):
            return 0.0
        sensitivity = self.estimator.sensitivity(self.sampling_rate, self.clipping.clip_norm)
        return self.update_multiplier * sensitivity

    @property
    def noise_excess(self) -> float:
        """The size of all the servers' noise together, over that of the noise that is charged."""
        return math.sqrt(self.noising_servers)

    @property
    def update_multiplier(self) -> float:
        """That noise over the sensitivity. It leaves room for adaptive clipping's count."""
        if self.tracker is None:
            return self.noise_multiplier
        return self.tracker.update_multiplier(self.noise_multiplier)

    @property
    def squared_sum_multiplier(self) -> Fraction:
        """Its square as the sum of the updates has it, once any count has taken its share."""
        share = Fraction(0 if self.arrivals is None else self.arrivals.share)
        return Fraction(self.update_multiplier) ** 2 / (1 - share**2)

    def squared_count_multiplier(self, count: ArrivalCount) -> Fraction:
        """Return its square as that count has it."""
        return (Fraction(self.update_multiplier) / Fraction(count.share)) ** 2

    def with_clip_norm(self, clip_norm: float) -> "RoundParameters":
        """Return these parameters with another clip norm, and so with noise in proportion."""
        return replace(self, clipping=replace(self.clipping, clip_norm=clip_norm))

    @property
    def release(self) -> Release:
        """The description of such a round as a Poisson-sampled Gaussian release."""
        return Release(
            sampling_rate=float(self.sampling_rate),
            noise_multiplier=float(self.noise_multiplier),
            noise_std=float(self.noise_std),
            clip_norm=float(self.clipping.clip_norm),
            clipping=self.clipping.mode,
            estimator=self.estimator.name,
            seeded=self.randomness.seed is not None,
            # Adaptive clipping's count has floating-point noise.
            exact_noise=self.exact_noise and self.noise_multiplier > 0 and self.tracker is None,
        )


def round_parameters(
    *,
    users: int,
    users_per_round: float,
    noise_multiplier: float,
    clipping: Clipping,
    clip_quantile: float,
    clip_count_noise: float | None,
    estimator: Estimator,
    sampling: str,
    seed: int | None,
) -> RoundParameters:
    """Return the parameters that these settings describe."""
    require_count("users", users)
    require_number("users_per_round", users_per_round, most=users)
    tracker = QuantileTracker(
        quantile=clip_quantile,
        count_noise_std=users_per_round / 20 if clip_count_noise is None else clip_count_noise,
        users_per_round=users_per_round,
    )
    return RoundParameters(
        sampling_rate=users_per_round / users,
        noise_multiplier=noise_multiplier,
        clipping=clipping,
        estimator=estimator,
        sampling=sampling,
        tracker=tracker if clipping.mode == "adaptive" else None,
        randomness=Randomness(seed),
    )
