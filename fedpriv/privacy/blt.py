"""DP-FTRL with buffered linear Toeplitz noise (McMahan, Xu and Zhang 2024). It needs no sampling.

The rounds' sums N are released as N + C^-1 g, for independent Gaussians g and the lower-triangular
Toeplitz matrix C with c_0 = 1 and c_i = sum_j scales_j * decays_j^(i - 1). That is a function of
C N + g, a single Gaussian mechanism. Two data sets are neighbours here when one user's updates are
replaced by zeros. The paper's b is `min_separation`, and its k is `max_participations`.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, require_count, require_number
from fedpriv.privacy.mechanism import Candidates, Mechanism, NoiseModel, RunSize, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.release import ZERO_OUT, Costs, Release
from fedpriv.privacy.toeplitz import as_fraction, fit_buffers, fitted_rounds, summed_noise

# The paper's parameters, which a run has if it stores none of its own.
DECAYS = np.array([0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778])
SCALES = np.array(
    [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734]
)
_MOST_STEPS = 10**6
_LEAST_INFLUENCE = 1e-12  # that a step is charged for, so that its multiplier stays finite


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A user takes part at most `max_participations` times, `min_separation` rounds apart."""

    min_separation: int
    max_participations: int

    def __post_init__(self) -> None:
        require_count("min_separation", self.min_separation)
        require_count("max_participations", self.max_participations)

    def allow(self, count: NDArray[np.int64], gap: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Say who may take part, from how often they have and how many rounds ago they last did."""
        rested = (count < self.max_participations) & (gap >= self.min_separation)
        return np.asarray((count == 0) | rested)


@dataclass(frozen=True, kw_only=True)
class DpFtrl(Mechanism):
    """Cohorts of a fixed size from whoever is online, with noise that later rounds partly cancel.

    Its secrets are the noise `buffers`, and for each user's key in `keys`, which ascend, the
    number of their turns in `counts` and the latest in `last_steps`.

    Assumes: the parameters are the same at every step, with a fixed denominator, and who is a
    candidate does not depend on anyone's data.
    Guarantees: step t is charged as an unsampled Gaussian with multiplier z / m_t, so the first T
    charges compose to the privacy of the first T rounds, even for someone who knows the cohorts.
    """

    name = "ftrl"
    title = "DP-FTRL"
    neighbours = ZERO_OUT
    most_rounds = _MOST_STEPS
    keeps_secrets = True
    takes_whoever_is_online = True
    correlated_noise = True
    amplified_only_by_sampling = True

    min_separation: int
    max_participations: int
    decays: Sequence[float] | None = None  # None, with `scales`, for the paper's
    scales: Sequence[float] | None = None

    def __post_init__(self) -> None:
        require_count("min_separation", self.min_separation)
        require_count("max_participations", self.max_participations)
        if self.decays is None and self.scales is None:
            return
        decays, scales = tuple(self.decays or ()), tuple(self.scales or ())
        falls = all(0 < decay < 1 for decay in decays) and math.fsum(scales) <= 1
        if not (len(decays) == len(scales) > 0 and falls and all(scale >= 0 for scale in scales)):
            raise InputError(
                "DP-FTRL needs decays between 0 and 1, and as many scales that are not negative "
                "and add up to at most 1. Restore the run's files from a copy."
            )
        object.__setattr__(self, "decays", decays)
        object.__setattr__(self, "scales", scales)

    @property
    def limits(self) -> Limits:
        """How often a user may take part."""
        return Limits(
            min_separation=self.min_separation, max_participations=self.max_participations
        )

    @property
    def buffer_parameters(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The decays and the scales, from which both the noise and the charges follow."""
        if self.decays is None:
            return DECAYS, SCALES
        return np.array(self.decays), np.array(self.scales)

    def influence(self, first: int, rounds: int) -> NDArray[np.float64]:
        """Return m_t = sum over j < k of c_(t - j b), for so many steps t from `first`.

        Assumes: the limits hold, updates have norm at most 1, and c >= 0 never rises.
        Guarantees: one user moves the first T rows of C N by at most sqrt(sum of m_t^2 for t < T),
        which they reach by taking part as early and as often as they may.
        """
        require_number("rounds", first + rounds, zero=True, most=_MOST_STEPS)
        steps = np.arange(first, first + rounds)[:, None]
        period, most = self.min_separation, self.max_participations
        earlier = np.minimum((steps - 1) // period + 1, most)  # participations before step t
        decays, scales = self.buffer_parameters
        rate = np.log(decays)
        # For each buffer, the earlier turns add a geometric series that starts at the latest one.
        since_latest = np.where(earlier, steps - 1 - (earlier - 1) * period, 0)
        latest = np.exp(rate * since_latest)
        series = scales * latest * np.expm1(rate * earlier * period) / np.expm1(rate * period)
        takes_part_now = (steps % period == 0) & (steps // period < most)  # which adds c_0 = 1
        return np.asarray(series.sum(axis=1) + takes_part_now[:, 0])

    def most_influence(self, step: int) -> float:
        """Return the most that one user can move one row of C N: by taking part as late as may be.

        Their turns are then 0, b, 2b, ... steps before it, as at the step of an early user's turn.
        """
        turns = min(step // self.min_separation + 1, self.max_participations)
        return float(self.influence((turns - 1) * self.min_separation, 1)[0])

    def sensitivity(self, rounds: int) -> float:
        """Return how far one user can move the whole run's C N, in clip norms."""
        return float(np.linalg.norm(self.influence(0, rounds)))

    @classmethod
    def for_run(cls, size: RunSize, options: Mapping[str, Any]) -> Self:
        """Choose the tightest limits that can still fill every cohort, and fit the noise to them.

        The paper's parameters stay unless the fit leaves less noise at any ε, and also costs no
        more at any noise multiplier.
        """
        cohorts = max(size.users // math.ceil(size.users_per_round), 1)
        separation = options.get("min_separation", cohorts)
        require_count("min_separation", separation)
        turns = options.get("max_participations", max(math.ceil(size.rounds / separation), 1))
        published = cls(min_separation=separation, max_participations=turns)
        if size.rounds < 2:
            return published
        rounds = fitted_rounds(size.rounds)
        possible_turns = min(turns, math.ceil(rounds / separation))
        decays, scales = fit_buffers(rounds, min(separation, rounds), possible_turns)
        fitted = replace(published, decays=decays, scales=scales)
        cost = fitted.sensitivity(size.rounds) / published.sensitivity(size.rounds)
        noise = fitted.summed_noise(size.rounds) / published.summed_noise(size.rounds)
        return fitted if cost <= 1 and cost * noise < 1 else published

    def scaled_down(self, size: RunSize) -> Self:
        """Keep the noise, and take the limits with which fewer users can fill every cohort."""
        own = self.for_run(size, {})
        return replace(own, decays=self.decays, scales=self.scales)

    def summed_noise(self, rounds: int) -> float:
        """Return what is left of the noise once later rounds have cancelled their part."""
        return summed_noise(*as_fraction(*self.buffer_parameters), rounds)

    def round_costs(
        self, sampling_rate: float, noise_multiplier: float, first_step: int, rounds: int
    ) -> Counter[tuple[float, ...]]:
        """Return what each step adds to the run's one Gaussian mechanism."""
        influences = np.maximum(self.influence(first_step, rounds), _LEAST_INFLUENCE).tolist()
        return Counter((1.0, noise_multiplier / influence) for influence in influences)

    def total_cost(self, size: RunSize, noise_multiplier: float) -> Costs:
        """Return that one Gaussian mechanism."""
        if size.rounds == 0:
            return {}
        return {(1.0, noise_multiplier / self.sensitivity(size.rounds)): 1}

    @classmethod
    def largest_cohort(cls, users: int, options: Mapping[str, Any]) -> int:
        """Return how many users are rested in each round."""
        return max(users // int(options.get("min_separation") or 1), 1)

    def filled_share(self, size: RunSize) -> float:
        """Return all the turns that the users may take, over the places in all cohorts."""
        if size.rounds == 0:
            return 1.0
        turns = min(self.max_participations, math.ceil(size.rounds / self.min_separation))
        return min(size.users * turns / (size.users_per_round * size.rounds), 1.0)

    def choose_cohort(
        self, parameters: RoundParameters, candidates: Candidates, secrets: Secrets, stream: Stream
    ) -> NDArray[np.intp]:
        """Choose at random among the candidates that the limits allow, and record their turn."""
        if candidates.keys is None:
            raise ValueError("DP-FTRL needs the candidates' keys, to count their turns.")
        rows = _rows_of(candidates.keys, secrets)
        counts, last_steps = secrets.arrays["counts"], secrets.arrays["last_steps"]
        allowed = np.flatnonzero(self.limits.allow(counts[rows], secrets.step - last_steps[rows]))
        shuffled = allowed[np.argsort(stream.words(len(allowed)))]
        chosen = np.sort(shuffled[: math.ceil(candidates.users_per_round)])
        counts[rows[chosen]] += 1
        last_steps[rows[chosen]] = secrets.step
        return chosen

    def correlate(self, noise: NDArray[np.float64], secrets: Secrets) -> NDArray[np.float64]:
        """Return this step's row of C^-1 g, given its row of g."""
        decays, scales = self.buffer_parameters
        buffers = secrets.arrays.get("buffers", np.zeros((len(decays), 1)))
        correlated: NDArray[np.float64] = noise - scales @ buffers
        secrets.arrays["buffers"] = decays[:, None] * buffers + correlated
        return correlated

    def secret_bytes(self, coordinates: int, users: int) -> int:
        """Return the size of the buffers and of three numbers for each user."""
        return 8 * (len(self.buffer_parameters[0]) * coordinates + 3 * users)

    def limits_for_devices(self, release: Release) -> Mapping[str, Any] | None:
        """Return the step and the limits, as the ledger has them."""
        return release.details

    @classmethod
    def could_have_made(cls, release: Release) -> bool:
        """Say whether the release has a step's details, and claims nothing for sampling."""
        return super().could_have_made(release) and release.sampling_rate == 1

    @classmethod
    def repeated_cost(cls, release: Release) -> tuple[float, ...]:
        """Return the most that a step in this place can cost, whatever the history before it."""
        details = release.details or {}
        influence = cls.from_constants(details).most_influence(details["step"])
        return (1.0, details["noise_multiplier"] / influence)

    def describe(self) -> str:
        """Return the limits."""
        turns = "turn" if self.max_participations == 1 else "turns"
        return (
            f"at most {self.max_participations:,} {turns} a user, "
            f"{self.min_separation:,} or more rounds apart"
        )

    def noise_model(self) -> NoiseModel:
        """Return the audit's own account of the correlation."""
        return _CorrelatedNoise()


def _rows_of(keys: NDArray[np.uint64], secrets: Secrets) -> NDArray[np.intp]:
    """Return where these users' turns are recorded, adding a row for each who is new."""
    known = secrets.arrays.get("keys", np.zeros(0, np.uint64))
    new = np.setdiff1d(keys, known)
    places = np.searchsorted(known, new)
    secrets.arrays["keys"] = np.insert(known, places, new)
    for name in ("counts", "last_steps"):
        column = secrets.arrays.get(name, np.zeros(0, np.int64))
        secrets.arrays[name] = np.insert(column, places, 0)
    return np.searchsorted(secrets.arrays["keys"], keys)


class _CorrelatedNoise(NoiseModel):
    """For audits only: multiplies by C directly, where the mechanism has its inverse and m_t."""

    def __init__(self) -> None:
        self._memories: dict[str, NDArray[np.float64]] = {}

    def cohort_rate(self, release: Release, parameters: RoundParameters) -> float:
        return parameters.sampling_rate  # the release is charged as unsampled

    def least_separation(self, release: Release) -> int:
        return int(release.constants["min_separation"])

    def decorrelate(
        self, release: Release, noise: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], float]:
        details = release.details or {}
        turn, since = divmod(details["step"], details["min_separation"])
        takes_part = since == 0 and turn < details["max_participations"]
        influence = self._times_c(details, "turns", np.array([float(takes_part)]))[0]
        multiplier = release.noise_multiplier * max(influence, _LEAST_INFLUENCE)
        return self._times_c(details, "noise", noise), multiplier

    def _times_c(
        self, details: Mapping[str, Any], sequence: str, step: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return the next row of C times a sequence, given the sequence's next step."""
        decays, scales = np.array([details.get("decays", DECAYS), details.get("scales", SCALES)])
        memory = self._memories.get(sequence, np.zeros((len(decays), 1)))
        self._memories[sequence] = decays[:, None] * memory + step
        row: NDArray[np.float64] = step + scales @ memory
        return row
