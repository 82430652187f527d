"""Simulated devices that sleep and drop out. Each user's fate follows from their own key."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio spreads any keys evenly


@dataclass(frozen=True, kw_only=True)
class Availability:
    """Each user is online for the same share of the day, in one of twelve adjacent time zones."""

    share: float = 1.0
    rounds_per_day: int = 24
    dropout: float = 0.0

    def online(self, keys: NDArray[np.uint64], number: int) -> NDArray[np.bool_]:
        """Say who is online in a round."""
        zones = (keys * _SCATTER) / 2.0**65
        return np.asarray((number / self.rounds_per_day + zones) % 1 < self.share)

    def answers(self, key: int, number: int, seed: int) -> bool:
        """Say whether a chosen user's update arrives."""
        if self.share < 1 and not self.online(np.array([key], np.uint64), number)[0]:
            return False
        return not self.dropout or np.random.default_rng([seed, key, 1]).random() >= self.dropout
