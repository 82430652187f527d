"""The paper's small-cohort method: the ε that a run's noise would buy in a larger federation.

A cohort r times as large gets the same noise on its average from an r times larger multiplier.
That run was not made, so its ε is a projection, and never stands without the true one.
"""

from collections import Counter
from typing import Any

from fedpriv.accounting.accountants import Guarantee, account, default_delta
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.release import Release
from fedpriv.runs.store.manifest import Manifest


def projected_epsilon(manifest: Manifest, ledger: Ledger) -> dict[str, Any] | None:
    """Return the projected ε that the run's settings ask for, if any, from its ledger."""
    privacy, constants = manifest.run_settings.privacy, manifest.constants
    users = privacy.projected_users
    cohort = constants.projected_users_per_round or privacy.projected_users_per_round
    if users is None or cohort is None:
        return None
    own = [charge.release for charge in ledger if charge.run == manifest.id]
    costs: Counter[tuple[float, ...]] = Counter()
    for charge in ledger:
        release = charge.release
        # An earlier run's rounds keep their true cost, unless they had this run's cohort.
        is_alike = charge.run == manifest.id or (own and _divisor(release) == _divisor(own[-1]))
        if release.kind == "round" and is_alike:
            noise = release.noise_multiplier * cohort / (release.sampling_rate * constants.users)
            costs[cohort / users, noise] += 1
        else:
            costs[release.cost] += 1
    extra = sum(charge.release.extra_delta for charge in ledger)  # as of a private vocabulary
    delta = privacy.delta or default_delta(users) + extra
    guarantee = account(costs, delta, privacy.accountant)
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


def describe_projected_epsilon(projection: dict[str, Any]) -> str:
    """Return the projected ε as a phrase that says what it is."""
    guarantee = Guarantee(
        projection["projected_epsilon"], projection["delta"], projection["accountant"]
    )
    text = (
        f"projected {guarantee}, had {projection['users_per_round']:,.0f} of "
        f"{projection['users']:,} users trained each round with the same noise"
    )
    if guarantee.delta > 1 / projection["users"]:
        text += " (δ is above 1 / users)"
    return text
