"""Finding common words privately: weighted Gaussian set union (Gopi et al. 2020)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import require_count, require_number
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Charger, Release


@dataclass(frozen=True, kw_only=True)
class SetUnion:
    """The public constants of one selection."""

    noise_std: float
    extra_delta: float
    words_per_user: int
    randomness: Randomness = field(default_factory=Randomness)

    def __post_init__(self) -> None:
        require_number("noise_std", self.noise_std)
        require_number("extra_delta", self.extra_delta, most=0.5)
        require_count("words_per_user", self.words_per_user)

    @property
    def threshold(self) -> float:
        """The level that no word of one user alone passes, but with chance `extra_delta`."""

        def level(words: int) -> float:
            chance_each = -math.expm1(math.log1p(-self.extra_delta) / words)
            return 1 / math.sqrt(words) - self.noise_std * NormalDist().inv_cdf(chance_each)

        return max(map(level, range(1, self.words_per_user + 1)))

    @property
    def release(self) -> Release:
        """The description of what `select` publishes."""
        return Release(
            kind="vocabulary",
            sampling_rate=1.0,
            noise_multiplier=self.noise_std,
            extra_delta=self.extra_delta,
            noise_std=self.noise_std,
            clip_norm=1.0,
            clipping="flat",
            estimator="sum",
            seeded=self.randomness.seed is not None,
        )

    def select(
        self, users: Iterable[NDArray[Any]], words: int, charge: Charger
    ) -> NDArray[np.intp]:
        """Return the ids, below `words`, whose noisy totals pass the threshold, largest first.

        Each user names their most frequent words, and gives each of n the weight 1 / sqrt(n).

        Assumes: each array holds one user's words, and the caller publishes the chosen words but
        not their ids.
        Guarantees: for one user added or removed, the totals of words that others use too move by
        at most 1 in L2 norm, which makes a Gaussian mechanism with multiplier `noise_std`; and a
        word of that user alone is chosen with probability at most `extra_delta`.
        """
        stream = self.randomness.stream("vocabulary", charge(self.release))
        totals = np.zeros(words)
        for used in users:
            distinct, first, counts = np.unique(used, return_index=True, return_counts=True)
            # Ties go to the word that this user wrote first: ids may depend on other users.
            named = distinct[np.lexsort((first, -counts))[: self.words_per_user]]
            totals[named] += 1 / math.sqrt(max(len(named), 1))
        candidates = np.flatnonzero(totals)
        noisy = totals[candidates] + gaussian_noise(len(candidates), self.noise_std, stream)
        return candidates[np.argsort(-noisy)[: int((noisy > self.threshold).sum())]]
