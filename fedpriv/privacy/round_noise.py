"""A round's noise, which is drawn when it opens and added when it closes: none, floats or exact."""

from collections.abc import Callable
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import ClippedSum, Update
from fedpriv.privacy.discrete_gaussian import discrete_gaussian
from fedpriv.privacy.exact import bits_for, sigma_for
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream

Correlate = Callable[[NDArray[np.float64]], NDArray[np.float64]]


class RoundNoise(Protocol):
    """Noise for the coordinates of an update, and for any count of arrivals."""

    def add(self, summed: ClippedSum, divisor: float) -> tuple[Update, int | None]:
        """Return the noised average, and the noised count if the parameters ask for one."""


def draw_noise(
    parameters: RoundParameters, size: int, correlate: Correlate, stream: Stream
) -> RoundNoise:
    """Return the noise that these parameters describe, for an update of this size."""
    if parameters.noise_multiplier == 0:
        return _NoNoise(parameters)
    if parameters.exact_noise:
        return _ExactNoise(parameters, size, stream)
    return _FloatNoise(parameters, size, correlate, stream)


class _NoNoise:
    def __init__(self, parameters: RoundParameters) -> None:
        self._counts = parameters.arrivals is not None

    def add(self, summed: ClippedSum, divisor: float) -> tuple[Update, int | None]:
        return summed.total / divisor, summed.nonprivate_users if self._counts else None


class _FloatNoise:
    def __init__(
        self, parameters: RoundParameters, size: int, correlate: Correlate, stream: Stream
    ) -> None:
        coordinates = size + (parameters.arrivals is not None)
        self._parameters = parameters
        noise_std = parameters.noise_std * parameters.noise_excess  # a simulation plays the helper
        self._noise = correlate(gaussian_noise(coordinates, noise_std, stream))

    def add(self, summed: ClippedSum, divisor: float) -> tuple[Update, int | None]:
        parameters, average, count = self._parameters, summed.total / divisor, None
        if parameters.arrivals is not None:
            average *= parameters.arrivals.update_factor
            last = self._noise[-1] / parameters.noise_std * parameters.update_multiplier
            count = parameters.arrivals.noised(summed.nonprivate_users, last)
        average += self._noise[: len(average)]
        # Rounding drops the low bits, which say the most about how the noise was drawn.
        return average.astype(np.float32), count


class _ExactNoise:
    """Adds integers to integers. Whatever is then done in floating point is post-processing.

    With a count of share c, the update gets the multiplier z / sqrt(1 - c²) and the count z / c,
    which together are one Gaussian mechanism with the multiplier z.

    Assumes: the divisor is public, and the rounds' noise is independent.
    """

    def __init__(self, parameters: RoundParameters, size: int, stream: Stream) -> None:
        self._arrivals, clipping = parameters.arrivals, parameters.clipping
        sigma = sigma_for(parameters.squared_sum_multiplier, clipping.steps)
        self._noise = discrete_gaussian(size, sigma, stream)
        if self._arrivals is not None:
            squared = parameters.squared_count_multiplier(self._arrivals)
            self._count_steps = 2 ** bits_for(squared)  # that one user moves the count by
            sigma = sigma_for(squared, Fraction(self._count_steps))
            self._count_noise = int(discrete_gaussian(1, sigma, stream)[0])

    def add(self, summed: ClippedSum, divisor: float) -> tuple[Update, int | None]:
        step, count = summed.clipping.step, None
        whole = (summed.total / step).astype(np.int64)
        if not np.array_equal(whole * step, summed.total):
            raise RuntimeError("A sum for exact noise has not been made of whole steps.")
        average = (whole + self._noise) * (step / divisor)
        if self._arrivals is not None:
            average *= self._arrivals.update_factor
            noised = summed.nonprivate_users * self._count_steps + self._count_noise
            count = round(Fraction(noised, self._count_steps))
        return average.astype(np.float32), count
