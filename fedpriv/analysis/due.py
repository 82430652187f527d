"""What a release says that its round must have done.

These are the papers' formulas, written out a second time on purpose. They use the declared
constants but none of the privacy core's arithmetic, so that a fault there cannot cancel itself.
"""

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.blt import DECAYS, SCALES
from fedpriv.privacy.estimators import ClippedDenominator, FixedDenominator
from fedpriv.privacy.round import Round


class Toeplitz:
    """Multiplies a sequence by DP-FTRL's matrix C, one step at a time."""

    def __init__(self) -> None:
        self._memory = np.zeros((len(DECAYS), 1))

    def __call__(self, step: NDArray[np.float64]) -> NDArray[np.float64]:
        row: NDArray[np.float64] = step + SCALES @ self._memory
        self._memory = DECAYS[:, None] * self._memory + step
        return row


class Due:
    """Follows the rounds of one run, in order."""

    def __init__(self) -> None:
        self._noise, self._influence = Toeplitz(), Toeplitz()

    def standardise(
        self, finished: Round, average: NDArray[np.floating]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Split a release into its signal and its noise, in units of the noise that is due.

        In a sound run the noise is then standard normal, and independent of all else.
        """
        release, mechanism = finished.release, finished.mechanism
        match mechanism.estimator:
            case FixedDenominator(total_weight):
                divisor = release.sampling_rate * total_weight
                if release.ftrl is not None:  # it is charged as unsampled
                    divisor = mechanism.sampling_rate * total_weight
                sensitivity = release.clip_norm / divisor
            case ClippedDenominator(min_total_weight):
                floor = release.sampling_rate * min_total_weight
                divisor, sensitivity = (
                    max(floor, finished.sum.weight),
                    2 * release.clip_norm / floor,
                )
            case _:
                raise ValueError(f"no noise is due under the {release.estimator} estimator")
        signal = finished.sum.total / divisor
        noise, multiplier = average - signal, release.noise_multiplier
        if mechanism.tracker is not None:  # the count of clipped users has had its share
            multiplier = (multiplier**-2 - (2 * mechanism.tracker.count_noise_std) ** -2) ** -0.5
        if release.ftrl is not None:
            turn, since = divmod(release.ftrl["step"], release.ftrl["min_separation"])
            takes_part = since == 0 and turn < release.ftrl["max_participations"]
            multiplier *= self._influence(np.array([float(takes_part)]))[0]
            noise = self._noise(noise)
        return signal / (multiplier * sensitivity), noise / (multiplier * sensitivity)
