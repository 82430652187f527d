"""A statement as headed lists of sentences, for the terminal and for the page."""

import textwrap
from functools import partial
from typing import TYPE_CHECKING, Any

from fedpriv.accounting.accountants import Guarantee, format_epsilon, is_private
from fedpriv.accounting.total import Total
from fedpriv.errors import printable
from fedpriv.privacy.registry import mechanism_named
from fedpriv.privacy.release import ADD_OR_REMOVE, ZERO_OUT

if TYPE_CHECKING:
    from fedpriv.reports.statements.statement import Statement

NEIGHBOURS = {
    ADD_OR_REMOVE: "one user, with all of their data, is added or removed",
    ZERO_OUT: (
        "one user's data are replaced by none, so that their updates are replaced by zeros, while "
        "who takes part when stays the same"
    ),
}


def statement_text(statement: "Statement", title: str) -> str:
    """Return the whole statement as wrapped lines."""
    wrap = partial(textwrap.fill, width=88, break_on_hyphens=False)
    lines = [title, "", wrap(statement.summary)]
    for heading, items in statement_sections(statement).items():
        bullets = (wrap(item, initial_indent="- ", subsequent_indent="  ") for item in items)
        lines += ["", heading, *bullets]
    return printable("\n".join(lines))


def statement_sections(statement: "Statement") -> dict[str, list[str]]:
    """Return everything but the plain summary."""
    guarantee = [
        f"{Guarantee(statement.epsilon, statement.delta, statement.accountant)}.",
        f"The unit is {statement.unit}.",
        f"Two data sets are neighbours when {statement.neighbours}.",
        f"The releases were {'SEEDED' if statement.seeded else 'not seeded'}.",
    ]
    if statement.private:
        guarantee.append(_known_cohorts(statement))
    if statement.other_guarantees:
        pairs = "; ".join(str(Guarantee(**other)) for other in statement.other_guarantees)
        guarantee.append(f"Equally true: {pairs}.")
    shared = statement.shared_ledger
    subject = f"the run {statement.run_id}" if statement.run_id else "a whole ledger"
    sections = {
        "Guarantee": guarantee,
        "Who sees what": statement.who_sees_what,
        "Caveats": statement.caveat_notes,
        "Shared ledger": [] if shared is None else _shared_total(Total(**shared), statement),
        "Charged releases": list(map(_release, statement.releases)) or ["None yet."],
        "Trust model": [statement.trust_model],
        "Assumptions": statement.assumptions,
        "Not covered": statement.not_covered,
        "This statement": [
            f"It is of {subject}, and was made by fedpriv {statement.version}.",
            *statement.provenance,
        ],
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _known_cohorts(statement: "Statement") -> str:
    epsilon = statement.known_cohorts_epsilon
    verdict = "" if is_private(epsilon) else " (not private)"
    return (
        f"Against someone who knows the cohorts, ε = {format_epsilon(epsilon)}{verdict} at the "
        "same δ. They see who took part, so that ε is not for adding or removing a user; it holds "
        f"when {statement.known_cohorts_neighbours}."
    )


def _shared_total(total: Total, statement: "Statement") -> list[str]:
    place = statement.shared_ledger_path or "the ledger that was given"
    return [
        f"The shared ledger's {total.releases:,} releases cost {total.guarantee}, when "
        f"{NEIGHBOURS[total.neighbours]}.",
        *total.notes,
        total.describe_cap(),
        f"These figures are from {place}, and from no copy of it.",
    ]


def _release(group: dict[str, Any]) -> str:
    noise = f"noise multiplier {group['noise_multiplier']:g}"
    origin = f" (from the earlier run {group['run'][:8]})" if group["imported"] else ""
    if group["kind"] == "vocabulary":
        extra = f"an extra δ of {group['extra_delta']:.3g}"
        return f"{group['count']} × a vocabulary by set union: {noise}, {extra}{origin}."
    if group["kind"] == "word_pairs":
        clipping = f"each user's counts clipped at {group['clip_norm'][1]:g}"
        return f"{group['count']} × a word-pair table of all training users: {noise}, {clipping}."
    if group["kind"] == "basis":
        return f"{group['count']} × a basis from private users' updates, without noise."
    mechanism = mechanism_named(group["mechanism"]).from_constants(group)
    if mechanism.independent_rounds:
        how = f"sampling rate {group['sampling_rate']:.6g}, {group['estimator']} estimator"
    else:
        how = " with ".join(filter(None, (mechanism.title, mechanism.describe())))
    if mechanism.prepays_steps:
        paying = group["count"] - group["prepaid"]
        how += f", which costs {paying:,} × sampling rate {group['sampling_rate']:.6g}"
    norms = " to ".join(dict.fromkeys(f"{norm:g}" for norm in group["clip_norm"]))
    clipping = (
        "no clipping" if group["clipping"] == "none" else f"{group['clipping']} clipping at {norms}"
    )
    return f"{group['count']:,} × a round: {how}, {noise}, {clipping}{origin}."
