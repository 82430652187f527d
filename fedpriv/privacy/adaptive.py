"""Adaptive clipping: the bound follows a quantile of the update norms (Andrew et al. 2021)."""

import math
from dataclasses import dataclass

from fedpriv.errors import InputError, require_number
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Stream

_RATE = 0.2
_LEAST_NORM, _MOST_NORM = 1e-10, 1e10


@dataclass(frozen=True, kw_only=True)
class QuantileTracker:
    """The public constants of the noised count of users whose update was within the bound."""

    quantile: float
    count_noise_std: float
    users_per_round: float

    def __post_init__(self) -> None:
        require_number("clip_quantile", self.quantile, most=1)
        require_number("clip_count_noise", self.count_noise_std)

    def update_multiplier(self, noise_multiplier: float) -> float:
        """Return the multiplier for the updates that leaves room for the count.

        Assumes: one user moves the votes by at most 1/2.
        Guarantees: the noised update and the noised count together are one Gaussian mechanism with
        `noise_multiplier`, since 1/z^2 = 1/z_update^2 + 1/(2 count_noise_std)^2.
        """
        share = noise_multiplier / (2 * self.count_noise_std)
        if share >= 1:
            raise InputError(
                f"Adaptive clipping counts the clipped users with noise {self.count_noise_std:g}, "
                f"which alone costs more than a noise multiplier of {noise_multiplier:g} allows. "
                f"Set `clip_count_noise` well above {noise_multiplier / 2:g}, raise "
                "`users_per_round`, or set `clipping` to flat."
            )
        return noise_multiplier / math.sqrt(1 - share**2)

    def next_clip_norm(self, clip_norm: float, votes: float, stream: Stream) -> float:
        """Return the bound for the next round: lower if too many updates were within this one."""
        noised = votes + float(gaussian_noise(1, self.count_noise_std, stream)[0])
        within = min(max(0.5 + noised / self.users_per_round, -1.0), 2.0)
        moved = clip_norm * math.exp(-_RATE * (within - self.quantile))
        # As with the update, rounding drops the bits that say the most about the noise.
        return float(f"{min(max(moved, _LEAST_NORM), _MOST_NORM):.6g}")
