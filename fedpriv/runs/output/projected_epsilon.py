"""The paper's small-cohort method: the ε that a run's noise would buy in a larger federation.

A cohort r times as large gets the same noise on its average from an r times larger multiplier.
That run was not made, so its ε is a projection, and never stands without the true one.
"""

from collections import Counter
from typing import Any

from fedpriv.accounting.accountants import Guarantee, account, default_delta
from fedpriv.accounting.caveats import common_neighbours
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.mechanism import RunSize
from fedpriv.privacy.release import ZERO_OUT, Costs, Release
from fedpriv.runs.store.manifest import Manifest


def projected_epsilon(manifest: Manifest, ledger: Ledger) -> dict[str, Any] | None:
    """Return the projected ε that the run's settings ask for, if any, from its ledger."""
    privacy, constants = manifest.run_settings.privacy, manifest.constants
    users = privacy.projected_users
    cohort = constants.projected_users_per_round or privacy.projected_users_per_round
    if users is None or cohort is None:
        return None
    if constants.projected_constants is None:
        costs = _of_independent_rounds(manifest, ledger, users, cohort)
    else:
        costs = _of_correlated_rounds(manifest, ledger, users, cohort)
    extra = sum(charge.release.extra_delta for charge in ledger)  # as of a private vocabulary
    delta = privacy.delta or default_delta(users) + extra
    guarantee = account(costs, delta, privacy.accountant)
    return {
        "users": users,
        "users_per_round": cohort,
        "projected_epsilon": guarantee.epsilon,
        "delta": delta,
        "accountant": guarantee.accountant,
        "mechanism": constants.mechanism.name,
        "neighbours": common_neighbours(ledger),
    }


def _of_independent_rounds(manifest: Manifest, ledger: Ledger, users: int, cohort: float) -> Costs:
    own = [charge.release for charge in ledger if charge.run == manifest.id]
    costs: Counter[tuple[float, ...]] = Counter()
    for charge in ledger:
        release = charge.release
        # An earlier run's rounds keep their true cost, unless they had this run's cohort.
        is_alike = charge.run == manifest.id or (own and _divisor(release) == _divisor(own[-1]))
        if release.kind == "round" and release.details is None and is_alike:
            small = release.sampling_rate * manifest.constants.users
            costs[cohort / users, release.noise_multiplier * cohort / small] += 1
        else:
            costs[release.cost] += 1
    return costs


def _of_correlated_rounds(manifest: Manifest, ledger: Ledger, users: int, cohort: float) -> Costs:
    constants = manifest.constants
    large = constants.mechanism.from_constants(constants.projected_constants or {})
    # The multiplier came from the large one by a division, whose rounding this undoes.
    noise = round(constants.noise_multiplier * cohort / constants.users_per_round, 10)
    costs: Counter[tuple[float, ...]] = Counter()
    histories: Counter[str] = Counter()  # of rounds; a run that lost its secrets has several
    for charge in ledger:
        if charge.run == manifest.id and charge.release.history:
            histories[charge.release.history[0]] += 1
        else:
            costs[charge.release.cost] += 1
    for rounds in histories.values():
        costs.update(large.total_cost(RunSize(users, cohort, rounds), noise))
    return costs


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
    if projection["neighbours"] == ZERO_OUT:
        text += " (for replacing a user's updates by zeros)"
    if guarantee.delta > 1 / projection["users"]:
        text += " (δ is above 1 / users)"
    return text
