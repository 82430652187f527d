"""A statement as headed lists of sentences, for the terminal and for the page."""

import math
from typing import Any

from fedpriv.accounting.accountants import Guarantee, format_epsilon
from fedpriv.reports.statement import Statement


def statement_sections(statement: Statement) -> dict[str, list[str]]:
    """Return everything but the plain summary."""
    guarantee = [
        f"{Guarantee(statement.epsilon, statement.delta, statement.accountant)}.",
        f"The unit is {statement.unit}.",
        f"Two data sets are neighbours when {statement.neighbours}.",
        f"The run was {'SEEDED' if statement.seeded else 'not seeded'}.",
    ]
    if statement.epsilon < math.inf:
        known = format_epsilon(statement.known_cohorts_epsilon)
        guarantee.append(f"Against someone who knows the cohorts, ε = {known} at the same δ.")
    if statement.other_guarantees:
        pairs = "; ".join(str(Guarantee(**other)) for other in statement.other_guarantees)
        guarantee.append(f"Equally true: {pairs}.")
    if shared := statement.shared_ledger:
        total = Guarantee(shared["epsilon"], shared["delta"], shared["accountant"])
        cap = "It has no cap" if shared["cap"] is None else f"Its cap is ε = {shared['cap']:g}"
        guarantee.append(
            f"The shared ledger's {shared['releases']:,} releases cost {total}. {cap}."
        )
    return {
        "Guarantee": guarantee,
        "Charged releases": list(map(_release, statement.releases)) or ["None yet."],
        "Trust model": [statement.trust_model],
        "Assumptions": statement.assumptions,
        "Not covered": statement.not_covered,
    }


def _release(group: dict[str, Any]) -> str:
    noise = f"noise multiplier {group['noise_multiplier']:g}"
    origin = f" (from the earlier run {group['run'][:8]})" * group["imported"]
    if group["kind"] == "vocabulary":
        extra = f"an extra δ of {group['extra_delta']:.3g}"
        return f"{group['count']} × a vocabulary by set union: {noise}, {extra}{origin}."
    if group["kind"] == "basis":
        return f"{group['count']} × a basis from private users' updates, without noise."
    how = f"sampling rate {group['sampling_rate']:.6g}, {group['estimator']} estimator"
    if group["mechanism"] == "ftrl":
        limits = (group["max_participations"], group["min_separation"])
        how = "DP-FTRL with at most {} turns a user, {} or more rounds apart".format(*limits)
    norms = " to ".join(dict.fromkeys(f"{norm:g}" for norm in group["clip_norm"]))
    clipping = (
        "no clipping" if group["clipping"] == "none" else f"{group['clipping']} clipping at {norms}"
    )
    return f"{group['count']:,} × a round: {how}, {noise}, {clipping}{origin}."
