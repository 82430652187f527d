"""Sampling users."""

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.randomness import Stream


def poisson_sample(population: int, sampling_rate: float, stream: Stream) -> NDArray[np.intp]:
    """Return the ascending indices of one round's cohort, which may be empty.

    Guarantees: each user is in it independently, with probability at most `sampling_rate` (and
    less than 2**-64 below it), whatever the size of the population.
    """
    if sampling_rate == 1:
        return np.arange(population)
    return np.flatnonzero(stream.words(population) < np.uint64(int(sampling_rate * 2**64)))


def fixed_size_sample(population: int, sampling_rate: float, stream: Stream) -> NDArray[np.intp]:
    """Return a cohort of exactly the expected size. No accountant here covers it."""
    size = max(round(sampling_rate * population), 1)
    return np.sort(np.argsort(stream.words(population))[:size])


SAMPLERS = {"poisson": poisson_sample, "fixed": fixed_size_sample}
