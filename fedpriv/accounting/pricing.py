"""What each release in a ledger costs. A release that is not known here has no price."""

import math
from dataclasses import dataclass, field
from numbers import Real

from fedpriv.errors import InputError, shown
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.privacy.release import Release

# The clipping and the estimators for which each kind's noise multiplier is a true one.
_ACCOUNTABLE = {
    "round": (("flat", "per-layer", "adaptive"), ("fixed", "clipped")),
    "vocabulary": (("flat",), ("sum",)),
    "word_pairs": (("flat",), ("sum",)),
    "basis": ((), ()),  # which never has noise
}


def require_known(release: Release) -> None:
    """Refuse a release that the accountants would mistake for a sampled Gaussian mechanism."""
    if unknown := _first_unknown(release):
        raise InputError(
            f"No accountant here knows a release whose {unknown} is "
            f"{shown(getattr(release, unknown))}, so no ε can be given. If a later version of "
            "fedpriv made it, upgrade fedpriv."
        )


def _first_unknown(release: Release) -> str | None:
    if not isinstance(release.kind, str) or release.kind not in _ACCOUNTABLE:
        return "kind"
    for name, most in (("sampling_rate", 1), ("noise_multiplier", math.inf), ("extra_delta", 1)):
        value = getattr(release, name)
        if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
            return name
    if release.mechanism not in MECHANISMS:
        return "mechanism"
    if release.sampling_rate == 0 and not MECHANISMS[release.mechanism].prepays_steps:
        return "sampling_rate"
    if not MECHANISMS[release.mechanism].could_have_made(release):
        return "details"
    clippings, estimators = _ACCOUNTABLE[release.kind]
    if release.noise_multiplier > 0 and release.clipping not in clippings:
        return "clipping"
    if release.noise_multiplier > 0 and release.estimator not in estimators:
        return "estimator"
    return None


@dataclass
class Pricing:
    """Gives the cost of each release of a ledger, in their order.

    A mechanism with secrets bounds one history, in which each step happens once. A ledger refuses
    a step that it has, but one of an earlier version may hold some twice. From the first repeat
    on, each step of that history has the mechanism's `repeated_cost`. A step that does not
    follow from its history is refused too, and has no bound.
    """

    next_steps: dict[str, int] = field(default_factory=dict)  # by the history's id
    repeated: set[str] = field(default_factory=set)  # the ids of histories that have forked
    first: dict[str, Release] = field(default_factory=dict)  # of each history

    def copy(self) -> "Pricing":
        """Return a pricing on which releases can be tried."""
        return Pricing(dict(self.next_steps), set(self.repeated), dict(self.first))

    def repeats(self, release: Release) -> bool:
        """Say whether the release is a step that its history has already taken."""
        if release.history is None:
            return False
        history, step = release.history
        return step < self.next_steps.get(history, 0)

    def strays(self, release: Release) -> bool:
        """Say whether a step changes its history's constants, or nothing has paid for it."""
        if release.history is None:
            return False
        history, step = release.history
        first = self.first.get(history, release)
        if (release.constants, release.clip_norm) != (first.constants, first.clip_norm):
            return True
        # With another divisor, this step's noise would not hide the earlier steps' updates.
        if not math.isclose(release.noise_std, first.noise_std):
            return True
        return release.sampling_rate == 0 and step > self.next_steps.get(history, 0)

    def add(self, release: Release) -> tuple[float, ...]:
        """Take note of the next release, and return its cost."""
        require_known(release)
        if release.history is None:
            return release.cost
        if self.strays(release):
            return (1.0, 0.0)
        history, step = release.history
        self.first.setdefault(history, release)
        if self.repeats(release):
            self.repeated.add(history)
        else:
            self.next_steps[history] = step + 1
        if history in self.repeated:
            return MECHANISMS[release.mechanism].repeated_cost(release)
        return release.cost
