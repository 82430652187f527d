"""The paper's small-cohort method: the ε that a run's noise would buy in a larger federation.

A cohort r times as large gets the same noise on its average from an r times larger multiplier.
That run was not made, so its ε is a projection, and never stands without the true one.
"""

from collections import Counter
from typing import Any

from fedpriv.accounting.accountants import Guarantee, account, default_delta
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.release import Release
from fedpriv.runs.store.folder import Manifest


def project(manifest: Manifest, ledger: Ledger) -> dict[str, Any] | None:
    """Return the projection that the run's settings ask for, if any, from its ledger."""
    values = manifest.settings | (manifest.resolved or {})
    users, cohort = values.get("projected_users"), values.get("projected_users_per_round")
    if users is None or cohort is None:
        return None
    schedule: Counter[tuple[float, ...]] = Counter()
    own = [_divisor(charge.release) for charge in ledger if charge.run == manifest.id][-1:]
    for charge in ledger:
        # An earlier run's rounds keep their true cost, unless they had this run's cohort.
        alike = charge.run == manifest.id or [_divisor(charge.release)] == own
        rate, noise, *_ = cost = charge.release.cost
        if charge.release.kind == "round" and alike:
            cost = (cohort / users, noise * cohort / (rate * values["users"]))
        schedule[cost] += 1
    extra = sum(charge.release.extra_delta for charge in ledger)  # as of a private vocabulary
    delta = manifest.settings["delta"] or default_delta(users) + extra
    guarantee = account(schedule, delta, values["accountant"])
    return {
        "users": users,
        "users_per_round": cohort,
        "projected_epsilon": guarantee.epsilon,
        "delta": delta,
        "accountant": guarantee.accountant,
    }


def _divisor(release: Release) -> str:
    scale = release.noise_multiplier * release.clip_norm / (release.noise_std or 1)
    return f"{release.sampling_rate:.6g} {scale:.6g}"


def describe_projection(projection: dict[str, Any]) -> str:
    """Return the projection as a phrase that says what it is."""
    guarantee = Guarantee(
        *(projection[key] for key in ("projected_epsilon", "delta", "accountant"))
    )
    loose: bool = guarantee.delta > 1 / projection["users"]
    return (
        f"projected {guarantee}, had {projection['users_per_round']:,.0f} of "
        f"{projection['users']:,} users trained each round with the same noise"
        + " (δ is above 1 / users)"
        * loose
    )
