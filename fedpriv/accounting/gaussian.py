"""The exact privacy of the Gaussian mechanism, for rounds in which everyone takes part."""

import math

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri

_TOLERANCE = 1e-10


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Solve delta = Phi(mu/2 - eps/mu) - e^eps Phi(-mu/2 - eps/mu) for eps, rounding up.

    `mu` is sensitivity over noise; T rounds at noise multiplier z have mu = sqrt(T) / z.
    """

    def excess(epsilon: float) -> float:
        subtracted = math.exp(min(epsilon + log_ndtr(-mu / 2 - epsilon / mu), 0.0))
        return float(ndtr(mu / 2 - epsilon / mu)) - subtracted - delta

    if excess(0.0) <= 0:
        return 0.0
    enough = mu * (mu / 2 - float(ndtri(delta)) + 1)  # here the first term alone is below delta
    root = brentq(excess, 0.0, enough, xtol=_TOLERANCE / 10, rtol=_TOLERANCE / 10, maxiter=500)
    return float(root) * (1 + _TOLERANCE) + _TOLERANCE


def gaussian_noise_multiplier(epsilon: float, delta: float) -> float:
    """Return the noise multiplier at which one unsampled release costs (epsilon, delta)."""
    return float(brentq(lambda noise: gaussian_epsilon(1 / noise, delta) - epsilon, 1e-4, 1e12))
