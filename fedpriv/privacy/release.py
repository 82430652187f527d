"""What the accountant needs to know about one published quantity."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Release:
    """One Poisson-sampled Gaussian release. It holds public constants and no user data.

    The first two fields decide its privacy cost; the others record how it was made.
    """

    sampling_rate: float
    noise_multiplier: float
    noise_std: float
    clip_norm: float
    clipping: str
    estimator: str
    seeded: bool
