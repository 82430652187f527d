"""Made-up users who send known vectors, added to a task's real ones."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import Update
from fedpriv.training.recipe import Recipe, Trainer

_MOST_COORDINATES = 1 << 15
_EXCESS = 100.0  # a canary sends this many clip norms, so that a failure to clip shows
_HEAVY = 10**9  # examples, for the full weight


def canary_key(user: int) -> int:
    """Return the number that identifies the canary at this position among the users."""
    return 2**63 + user


@dataclass(frozen=True, kw_only=True)
class Canaries:
    """Unit vectors on a random part of the model's coordinates.

    Their signs change with the model, and so from round to round. A fixed vector could not tell
    noise that is reused from noise that is fresh.
    """

    seed: int
    size: int  # of the model
    support: NDArray[np.intp]
    magnitudes: NDArray[np.float32]

    @classmethod
    def draw(cls, sizes: Sequence[int], clipping: str, rng: np.random.Generator) -> "Canaries":
        """Return vectors that are as long as this way of clipping lets any be."""
        size = sum(sizes)
        support = np.sort(rng.choice(size, min(size, _MOST_COORDINATES), replace=False))
        magnitudes = np.zeros(len(support), np.float32)
        # The bounds are worked out here, or a fault in the privacy core's would lengthen these too.
        parts = sizes if clipping == "per-layer" else [size]
        for start, stop in pairwise([0, *accumulate(parts)]):
            inside = (support >= start) & (support < stop)
            magnitudes[inside] = 1 / np.sqrt(len(parts) * max(inside.sum(), 1))
        return cls(seed=int(rng.integers(2**63)), size=size, support=support, magnitudes=magnitudes)

    def direction(self, canary: int) -> NDArray[np.float32]:
        """Return a canary's vector on the support, before the round's signs."""
        return self.magnitudes * self._signs(0, canary)

    def round_signs(self, model: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return the signs for the round that starts from this model."""
        return self._signs(1, zlib.crc32(model[self.support].astype(np.float32).tobytes()))

    def _signs(self, *key: int) -> NDArray[np.float32]:
        bits = np.random.default_rng([self.seed, *key]).integers(
            2, size=len(self.support), dtype=bool
        )
        return np.where(bits, np.float32(1), np.float32(-1))


@dataclass(frozen=True, kw_only=True)
class CanaryTrainer:
    """Trains the real users as ever. The `present` canaries are the users after them."""

    real: Trainer
    users: int
    canaries: Canaries
    present: list[int]

    @property
    def backend(self) -> str:
        """The real trainer's."""
        return self.real.backend

    def key(self, user: int) -> int:
        """Return the number that identifies the user."""
        return self.real.key(user) if user < self.users else canary_key(user)

    def examples(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""
        return self.real.examples(user) if user < self.users else _HEAVY

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Return a real user's update, or a canary's vector."""
        if user < self.users:
            return self.real.update(start, user, recipe, rng)
        canaries, clipping = self.canaries, recipe.clipping
        length = clipping.clip_norm * (1 if clipping.mode == "none" else _EXCESS)
        update = np.zeros(canaries.size, np.float32)
        vector = canaries.direction(self.present[user - self.users]) * canaries.round_signs(start)
        update[canaries.support] = length * vector
        return update
