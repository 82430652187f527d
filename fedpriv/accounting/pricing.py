"""What each release in a ledger costs. A release that is not known here has no price."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from fedpriv.errors import InputError, shown
from fedpriv.privacy.blt import Limits
from fedpriv.privacy.release import Release

# The clipping and the estimators for which each kind's noise multiplier is a true one.
_ACCOUNTABLE = {
    "round": (("flat", "per-layer", "adaptive"), ("fixed", "clipped")),
    "vocabulary": (("flat",), ("sum",)),
    "basis": ((), ()),  # which never has noise
}
_FTRL_KEYS = {"id", "step", "noise_multiplier", "min_separation", "max_participations"}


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
    if release.sampling_rate == 0:
        return "sampling_rate"
    if release.ftrl is not None and not _is_ftrl_step(release):
        return "ftrl"
    clippings, estimators = _ACCOUNTABLE[release.kind]
    if release.noise_multiplier > 0 and release.clipping not in clippings:
        return "clipping"
    if release.noise_multiplier > 0 and release.estimator not in estimators:
        return "estimator"
    return None


def _is_ftrl_step(release: Release) -> bool:
    has_keys = isinstance(release.ftrl, dict) and release.ftrl.keys() == _FTRL_KEYS
    return has_keys and release.sampling_rate == 1


@dataclass
class Pricing:
    """Gives the cost of each release of a ledger, in their order.

    DP-FTRL's charges bound one history of a mechanism, in which each step happens once. A ledger
    refuses a step that it has, but one of an earlier version may hold some twice. From the first
    repeat on, each step of that mechanism costs the most that any step in its place could.
    """

    next_steps: dict[str, int] = field(default_factory=dict)  # by the mechanism's id
    repeated: set[str] = field(default_factory=set)  # the mechanisms with more than one history

    def copy(self) -> "Pricing":
        """Return a pricing on which releases can be tried."""
        return Pricing(dict(self.next_steps), set(self.repeated))

    def repeats(self, release: Release) -> bool:
        """Say whether the release is a step that its mechanism has already taken."""
        step = release.ftrl
        return step is not None and step["step"] < self.next_steps.get(step["id"], 0)

    def add(self, release: Release) -> tuple[float, ...]:
        """Take note of the next release, and return its cost."""
        require_known(release)
        if (step := release.ftrl) is None:
            return release.cost
        if self.repeats(release):
            self.repeated.add(step["id"])
        else:
            self.next_steps[step["id"]] = step["step"] + 1
        return _worst_cost(step) if step["id"] in self.repeated else release.cost


def _worst_cost(step: dict[str, Any]) -> tuple[float, float]:
    limits = Limits(
        min_separation=step["min_separation"], max_participations=step["max_participations"]
    )
    return 1.0, step["noise_multiplier"] / limits.most_influence(step["step"])
