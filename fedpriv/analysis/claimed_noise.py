"""The noise that a round's charge claims, which an audit measures the real noise against.

These are the papers' formulas, written out a second time on purpose. They use the declared
constants but none of the privacy core's arithmetic, so that a fault there cannot cancel itself.
"""

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.estimators import ClippedDenominator, FixedDenominator
from fedpriv.privacy.mechanism import NoiseModel
from fedpriv.privacy.round import Round


def standardise(
    finished: Round, average: NDArray[np.floating], model: NoiseModel
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Split a release into its signal and its noise, in units of the claimed noise.

    `model` must have seen the run's earlier rounds. In a sound run the noise is then standard
    normal, and independent of all else.
    """
    release, parameters = finished.release, finished.parameters
    rate = model.cohort_rate(release, parameters)
    match parameters.estimator:
        case FixedDenominator(total_weight):
            divisor = rate * total_weight
            sensitivity = release.clip_norm / divisor
        case ClippedDenominator(min_total_weight):
            floor = rate * min_total_weight
            divisor = max(floor, finished.sum.weight)
            sensitivity = 2 * release.clip_norm / floor
        case _:
            raise ValueError(f"the {release.estimator} estimator claims no noise")
    signal = finished.sum.total / divisor
    noise, multiplier = model.decorrelate(release, average - signal)
    if parameters.tracker is not None:  # the count of clipped users has had its share
        multiplier = (multiplier**-2 - (2 * parameters.tracker.count_noise_std) ** -2) ** -0.5
    multiplier *= parameters.noising_servers**0.5  # each of them claims that much
    return signal / (multiplier * sensitivity), noise / (multiplier * sensitivity)
