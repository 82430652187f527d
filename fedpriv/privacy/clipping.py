"""Bounding what one user can add to a sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from fedpriv.errors import require_choice, require_number
from fedpriv.privacy.updates import SparseUpdate
from fedpriv.privacy.updates import Update as Update

CLIPPING_MODES = ("flat", "per-layer", "adaptive", "none")
_MARGIN = 1 - 1e-6  # far more than float64 rounding can add back


@dataclass(frozen=True)
class Clipping:
    """FlatClip, or PerLayerClip with the bound shared equally among the tensors.

    Within a round, "adaptive" is flat. "none" bounds nothing, so it never gets noise.
    For exact noise, `bits` makes every update whole steps, of which the bound has up to 2^bits.
    """

    clip_norm: float
    mode: str = "flat"
    bits: int | None = field(default=None, repr=False)  # devices hash the repr, and never have any

    def __post_init__(self) -> None:
        require_number("clip_norm", self.clip_norm)
        require_choice("clipping", self.mode, CLIPPING_MODES)

    @property
    def step(self) -> float:
        """The size of a step. It is a power of two, so float64 adds whole steps exactly."""
        return math.ldexp(1, math.frexp(self.clip_norm)[1] - (self.bits or 0))

    @property
    def steps(self) -> Fraction:
        """The bound, in steps."""
        return Fraction(self.clip_norm) / Fraction(self.step)

    def bounds(self, sizes: Sequence[int]) -> list[tuple[slice, float]]:
        """Return the parts of an update that are clipped separately, each with its bound.

        `sizes` are the tensors' lengths. The bounds' squares sum to `clip_norm` squared.
        """
        edges = [0, *accumulate(sizes)] if self.mode == "per-layer" else [0, sum(sizes)]
        bound = math.inf if self.mode == "none" else self.clip_norm / math.sqrt(len(edges) - 1)
        return [(slice(start, stop), bound) for start, stop in pairwise(edges)]


def user_weight(examples: float, weight_cap: float | None) -> float:
    """Return min(examples / weight_cap, 1); without a cap every user weighs 1."""
    return 1.0 if weight_cap is None else _clamp_weight(examples / weight_cap)


class ClippedSum:
    """A running float64 sum of clipped, weighted updates. It is not private until noised."""

    def __init__(self, clipping: Clipping, sizes: Sequence[int]) -> None:
        self.clipping = clipping
        self.sizes = list(sizes)
        self.total = np.zeros(sum(sizes))
        self.weight = 0.0
        self.votes = 0.0  # +1/2 for each user who was within the bound, -1/2 for each who was not
        self.nonprivate_users = 0
        self.nonprivate_clipped_users = 0

    def add(self, update: Update | SparseUpdate, weight: float, vote: float | None = None) -> None:
        """Clip one user's update, then weight it and add it.

        A user who has clipped their own update gives their `vote` too.

        Assumes: it is called at most once for each user.
        Guarantees: whatever the arguments hold, `total` moves by at most w * clip_norm,
        `weight` by w, for some w in [0, 1], and `votes` by at most 1/2. A malformed or non-finite
        update moves none.
        """
        update = SparseUpdate.of(update)
        if not update.fits(len(self.total), self.sizes[0]):
            return
        update = update.merged()  # a row listed n times would add sqrt(n) times its apparent norm
        unlisted = update.table_size - update.listed_size
        bounds = self.clipping.bounds([self.sizes[0] - unlisted, *self.sizes[1:]])
        norms = [update.norm(part) for part, _ in bounds]
        if (scales := self.admit(norms, weight, vote)) is None:
            return
        scaled_parts = [(part, scale) for (part, _), scale in zip(bounds, scales, strict=True)]
        if self.clipping.bits is not None:
            self._add_whole_steps(update, scaled_parts)
            return
        for part, scale in scaled_parts:
            update.add_to(self.total, part, scale)

    def _add_whole_steps(self, update: SparseUpdate, parts: list[tuple[slice, float]]) -> None:
        """Truncate towards zero, which cannot lengthen an update, and check its norm exactly."""
        whole, step = update.values.astype(np.float64), self.clipping.step
        for part, scale in parts:
            whole[part] *= scale / step
        np.trunc(whole, out=whole)
        # A float64 sum of squared integers is exact until it passes 2^53, far beyond this bound.
        if whole @ whole <= math.floor(self.clipping.steps**2):
            replace(update, values=whole).add_to(self.total, slice(0, len(whole)), step)

    def admit(
        self, norms: Sequence[float], weight: float, vote: float | None = None
    ) -> list[float] | None:
        """Count one user, and return the factor for each part of their update; None rejects it.

        This is the whole rule of `add`, for an update that lies elsewhere, such as on a GPU.

        Assumes: `norms` are the float64 norms of the parts that `Clipping.bounds` names, and the
        caller adds those parts to `total`, times these factors and in float64. The clipping has
        no `bits`.
        Guarantees: what `add` does.
        """
        if not all(map(math.isfinite, norms)):
            return None
        weight = _clamp_weight(weight)
        limits = [bound * _MARGIN for _, bound in self.clipping.bounds([1] * len(norms))]
        pairs = list(zip(norms, limits, strict=True))
        clipped = any(norm > limit for norm, limit in pairs)
        self.weight += weight
        if vote is None:
            vote = -0.5 if clipped else 0.5
        if vote in (0.5, -0.5):
            self.votes += vote
        self.nonprivate_users += 1
        self.nonprivate_clipped_users += clipped
        return [weight * (limit / norm) if norm > limit else weight for norm, limit in pairs]

    def merge(self, other: "ClippedSum") -> None:
        """Add a sum that the server's own worker made of other users."""
        if other.clipping != self.clipping:
            raise RuntimeError("A worker clipped to another bound than the noise is scaled to.")
        self.total += other.total
        self.weight += other.weight
        self.votes += other.votes
        self.nonprivate_users += other.nonprivate_users
        self.nonprivate_clipped_users += other.nonprivate_clipped_users


def _clamp_weight(weight: float) -> float:
    return min(max(weight, 0.0), 1.0) if math.isfinite(weight) else 0.0
