"""The sizes of exact noise, worked out in rational numbers.

A continuous Gaussian of variance σ² - 4, followed by a discrete one of variance 4 around it, gives
the discrete Gaussian of variance σ² up to a factor of 1 ± 1.1e-34 a coordinate. So noise with
σ² ≥ z²s² + 4, on integers of sensitivity s, is that close to post-processing of the Gaussian
mechanism with the multiplier z, and is charged as that.
"""

import math
from fractions import Fraction

from fedpriv.errors import InputError
from fedpriv.privacy.discrete_gaussian import LARGEST_SIGMA

_MOST_BITS = 24  # so that float64 holds the sum of 2^29 users, and a user's squared norm, exactly


def sigma_for(squared_multiplier: Fraction, sensitivity: Fraction) -> int:
    """Return the least integer σ with σ² ≥ z²s² + 4."""
    return math.isqrt(math.ceil(squared_multiplier * sensitivity**2 + 4) - 1) + 1


def bits_for(squared_multiplier: Fraction) -> int:
    """Return the most bits that a sensitivity may have, for its noise to fit the sampler."""
    for bits in range(_MOST_BITS, 0, -1):
        if sigma_for(squared_multiplier, Fraction(2**bits)) <= LARGEST_SIGMA:
            return bits
    raise InputError("That is too much noise to be exact. Lower it, or set `noise` to float.")
