"""Counting word pairs privately: one Gaussian release of a whole table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import require_number
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Charger, Release
from fedpriv.privacy.updates import SparseUpdate

_CLIPPING = Clipping(clip_norm=1.0)


@dataclass(frozen=True, kw_only=True)
class PairCounter:
    """The public constants of one table of word pairs. Every user takes part."""

    noise_multiplier: float
    randomness: Randomness = field(default_factory=Randomness)

    def __post_init__(self) -> None:
        require_number("noise_multiplier", self.noise_multiplier, zero=True)

    @property
    def release(self) -> Release:
        """The description of what `count` publishes."""
        return Release(
            kind="word_pairs",
            sampling_rate=1.0,
            noise_multiplier=self.noise_multiplier,
            noise_std=self.noise_multiplier * _CLIPPING.clip_norm,
            clip_norm=_CLIPPING.clip_norm,
            clipping=_CLIPPING.mode,
            estimator="sum",
            seeded=self.randomness.seed is not None,
        )

    def count(
        self, users: Iterable[NDArray[np.integer[Any]]], cells: int, charge: Charger
    ) -> NDArray[np.float64]:
        """Return the noisy total of each of so many cells.

        Each array lists the cell of every pair that one user wrote. The user adds the square roots
        of their counts, scaled to norm 1, so that a pair which many people use outweighs one that
        a few repeat.

        Assumes: each user has one array, which depends on their data alone; and which pair has
        which cell is public.
        Guarantees: for one user added or removed, the totals move by at most 1 in L2 norm, whatever
        the arrays hold. Every cell gets noise, also those that nobody listed, so this is a
        Gaussian mechanism with `noise_multiplier`, and needs no threshold and no extra delta.
        """
        release = self.release
        stream = self.randomness.stream("word_pairs", charge(release))
        clipped = ClippedSum(_CLIPPING, [cells])
        for pairs in users:
            used, counts = np.unique(pairs, return_counts=True)
            roots = np.sqrt(counts / counts.sum())
            clipped.add(SparseUpdate(table_shape=(cells, 1), rows=used, values=roots), weight=1.0)
        return clipped.total + gaussian_noise(cells, release.noise_std, stream)
