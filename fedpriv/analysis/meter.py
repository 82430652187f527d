"""Measuring each round's noise, and how far one user moves it, against what its release says.

Unlike the attacker, the meter sees the cohort and the sum before noise. That is why it can tell a
fault of a percent from chance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from scipy.signal import correlate

from fedpriv.analysis import checks
from fedpriv.analysis.canaries import Canaries, canary_key
from fedpriv.analysis.checks import Check
from fedpriv.analysis.claimed_noise import standardise
from fedpriv.federation.populations.population import OpenRound
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.mechanism import NoiseModel
from fedpriv.privacy.release import Release

_KEPT_COORDINATES, _KEPT_ROUNDS = 4096, 2048  # to compare a round's noise with earlier rounds'
_MOST_COMPARED = 1 << 22  # coordinates of the first round's noise that are compared with each other
_FLOAT32_STEP = 2.0**-24


class NoiseMeter:
    """Tests noise that should be standard normal, and fresh on every coordinate of every round."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        self._sizes = [size for size in sizes if size]
        size = sum(sizes)
        self._by_coordinate, self._by_round = np.zeros(size), list[float]()
        self._kept = rng.choice(size, min(size, _KEPT_COORDINATES), replace=False)
        self._signs = np.zeros((_KEPT_ROUNDS, len(self._kept)), np.float32)
        self._between_rounds, self._pairs, self._within_round = 0.0, 0, 0.0

    def add(self, noise: NDArray[np.float64], rounding: NDArray[np.float64]) -> None:
        """Take in a round's noise, and the most that rounding can have taken from each draw."""
        earlier = len(self._by_round)
        energy = (abs(noise) + rounding) ** 2
        self._by_coordinate += energy
        self._by_round.append(float(energy.sum()))

        signs = np.sign(noise[self._kept]).astype(np.float32)
        agreements = abs(self._signs[:earlier] @ signs)
        self._between_rounds = float(agreements.max(initial=self._between_rounds))
        self._pairs += len(agreements)
        self._signs[earlier % _KEPT_ROUNDS] = signs
        if earlier == 0:
            first = np.sign(noise[:_MOST_COMPARED])
            by_distance = correlate(first, first, method="fft")[len(first) :]
            self._within_round = float(abs(by_distance).round().max(initial=0))

    def checks(self) -> dict[str, Check]:
        """Return the tests that the rounds so far allow."""
        rounds, size = len(self._by_round), len(self._by_coordinate)
        by_tensor = np.add.reduceat(self._by_coordinate, [0, *accumulate(self._sizes[:-1])])
        compared = min(size, _MOST_COMPARED)
        found = {
            "noise": checks.enough_noise(sum(self._by_round), rounds * size),
            "noise_in_one_round": checks.enough_noise(self._by_round, size),
            "noise_on_one_tensor": checks.enough_noise(by_tensor, np.multiply(self._sizes, rounds)),
            "noise_on_one_coordinate": checks.enough_noise(self._by_coordinate, rounds),
            "reuse_within_a_round": checks.fresh_noise(self._within_round, compared, compared),
        }
        if self._pairs:
            found["reuse_between_rounds"] = checks.fresh_noise(
                self._between_rounds, len(self._kept), self._pairs
            )
        return found


@dataclass
class _Slope:
    """How much of a known vector is in what is left over, pooled over rounds."""

    found: float = 0.0
    length: float = 0.0  # the known vectors' squared length
    variance: float = 0.0  # of `found`
    fourth_powers: float = 0.0  # of the known vectors; a slope of 1 adds this to `variance`

    def add(self, known: NDArray[np.float64], left_over: NDArray[np.float64]) -> None:
        products = known * left_over
        self.found += float(products.sum())
        self.length += float(known @ known)
        # Whichever of the two has random signs, this is the variance given everything else.
        self.variance += float(products @ products)
        self.fourth_powers += float(known**2 @ known**2)


def _shift(*stages: _Slope) -> Check:
    """Test the stages' excesses together. Small ones add up."""
    return checks.bounded_shift(
        excess=sum(stage.found / stage.length for stage in stages),
        error=math.hypot(*(math.sqrt(stage.variance) / stage.length for stage in stages)),
        error_per_excess=max(math.sqrt(stage.fourth_powers) / stage.length for stage in stages),
    )


class Meter:
    """Takes in every round of a run whose users from `first_canary` on are the `present` ones."""

    def __init__(
        self,
        canaries: Canaries,
        present: Sequence[int],
        first_canary: int,
        sizes: Sequence[int],
        answers: Callable[[int, int, int], bool],
    ) -> None:
        """`answers` gets a canary's key, the round's number and its seed."""
        self._canaries, self._present, self._first = canaries, present, first_canary
        self._answers = answers
        self._noise_model: NoiseModel | None = None
        self._noise = NoiseMeter(sizes, np.random.default_rng([canaries.seed, 2]))
        # A canary's shift has two stages: into the clipped sum, and from there into the release.
        self._into_sum, self._into_release = _Slope(), _Slope()
        self._sampled, self._last_signs = 0, np.zeros(0, np.float32)
        self._last_turns: dict[int, int] = {}  # by canary
        self._least_gap = math.inf  # between two turns of one canary
        self.releases: list[Release] = []

    def __call__(self, opened: OpenRound, average: Update) -> None:
        """Take in one round with its secrets, and its noised average."""
        finished, model = opened.round, opened.start
        self.releases.append(finished.release)
        if finished.release.noise_multiplier == 0:
            return
        self._noise_model = self._noise_model or finished.mechanism.noise_model()
        signal, noise = standardise(finished, average, self._noise_model)
        self._noise.add(noise, rounding=_FLOAT32_STEP * abs(signal))
        self._into_release.add(signal, noise)

        sampled = opened.cohort[opened.cohort >= self._first].tolist()
        self._sampled += len(sampled)
        for user in sampled:
            gap = len(self.releases) - self._last_turns.get(user, -math.inf)
            self._least_gap, self._last_turns[user] = min(self._least_gap, gap), len(self.releases)
        canaries, signs = self._canaries, self._canaries.round_signs(model)
        if np.array_equal(signs, self._last_signs):
            return  # the model has not moved, so real users' updates would not average out
        self._last_signs, sent = signs, np.zeros(len(signs))
        for user in sampled:
            if self._answers(canary_key(user), len(self.releases), finished.local_seed):
                sent += signs * canaries.direction(self._present[user - self._first])
        total = finished.sum.total[canaries.support] / finished.release.clip_norm
        # Each coordinate counts alike, or under per-layer clipping a tiny tensor would drown all.
        self._into_sum.add(sent / canaries.magnitudes, (total - sent) / canaries.magnitudes)

    def checks(self) -> dict[str, Check]:
        """Return the tests of a finished run, all of whose rounds had noise."""
        found, first = self._noise.checks(), self.releases[0]
        if self._into_sum.length and self._into_release.length:
            found["shift"] = _shift(self._into_sum, self._into_release)
            found["clipping"] = _shift(self._into_sum)  # which the noise does not blur
        if first.sampling_rate < 1:
            chances = len(self._present) * sum(one.sampling_rate > 0 for one in self.releases)
            found["sampling"] = checks.rare_sampling(self._sampled, chances, first.sampling_rate)
        separation = self._noise_model.least_separation(first) if self._noise_model else 1
        if separation > 1 and self._least_gap < math.inf:
            found["separation"] = checks.spaced_turns(self._least_gap, separation)
        return found
