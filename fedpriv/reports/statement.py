"""The privacy statement of a run. Its figures come from the ledger."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from fedpriv.accounting.accountants import account, format_delta, format_epsilon
from fedpriv.accounting.known_cohorts import known_cohorts_epsilon
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.charge import Charge
from fedpriv.reports.runs import StoredRun

_OTHER_DELTAS = (1e-3, 1e-5, 1e-7, 1e-9)
_MECHANISMS = {"round": "poisson", "vocabulary": "set-union", "basis": "none"}


@dataclass(frozen=True, kw_only=True)
class Statement:
    """What a privacy officer signs off on. docs/guarantee.md explains each part."""

    summary: str
    epsilon: float
    delta: float
    accountant: str
    unit: str
    neighbours: str
    seeded: bool
    other_guarantees: list[dict[str, Any]]
    known_cohorts_epsilon: float
    shared_ledger: dict[str, Any] | None
    releases: list[dict[str, Any]]
    trust_model: str
    assumptions: list[str]
    not_covered: list[str]


def make_statement(run: StoredRun) -> Statement:
    """Return the statement of everything that the run has been charged for so far."""
    spent, schedule, charges = run.guarantee, run.ledger.schedule(), list(run.ledger)
    seeded = any(charge.release.seeded for charge in charges)
    ftrl = any(charge.release.ftrl for charge in charges)
    shared = _shared(run)
    others = (account(schedule, delta) for delta in _OTHER_DELTAS if delta != spent.delta)
    on_devices = "devices" in run.manifest.caveats
    return Statement(
        summary=_plain_words(
            spent.epsilon, spent.delta, run.settings.users or 1, seeded=seeded, ftrl=ftrl
        ),
        **vars(spent),
        unit=(
            "one user: everything on one enrolled device"
            if run.manifest.on_devices
            else "one user: all of the data under one user id"
        ),
        neighbours=(
            "one user's updates are replaced by zeros, while who takes part when stays the same"
            if ftrl
            else "one user, with all of their data, is added or removed"
        ),
        seeded=seeded,
        other_guarantees=[vars(other) for other in others if other.epsilon < math.inf],
        known_cohorts_epsilon=known_cohorts_epsilon(schedule, spent.delta),
        shared_ledger=shared,
        releases=list(_grouped(charges, run.manifest.id)),
        trust_model=(
            "The server is trusted. It sees each device's clipped update before adding the noise."
            if on_devices
            else "The machines that ran the simulation are trusted. They see the users' data."
        )
        + " The guarantee holds against anyone who sees every round's model.",
        assumptions=list(_assumptions(run, charges)),
        not_covered=list(_not_covered(run, shared is not None)),
    )


def _plain_words(epsilon: float, delta: float, users: int, *, seeded: bool, ftrl: bool) -> str:
    if epsilon == math.inf:
        return (
            "This model is NOT PRIVATE. Some of its training had no noise, or too little for any "
            "guarantee, so it may reveal what individual people contributed."
        )
    rounded = float(format_epsilon(epsilon))
    factor = (
        f"{math.ceil(100 * math.exp(rounded)) / 100:,.2f}" if rounded < 14 else f"e^{rounded:g}"
    )
    strength = "strong" if rounded <= 1 else "moderate" if rounded <= 10 else "very weak"
    if delta * users > 1:
        strength = "doubtful"
    text = (
        "Each person's influence on this model was limited, and then hidden in random noise. "
        f"Anything that someone could conclude from the model is at most {factor} times as likely "
        f"with one person's data as without it, give or take a chance of {format_delta(delta)}. "
        f"As a rule of thumb that is a {strength} guarantee (ε = {format_epsilon(epsilon)}; "
        "lower is stronger). The model can still learn what many people have in common."
    )
    if delta * users > 1:
        text += " The chance is above one in the number of users, so someone may be fully exposed."
    if ftrl:
        text += " That a person took part at all is not hidden."
    if seeded:
        text += (
            " But this run was SEEDED: its noise can be reproduced and subtracted, so it protects "
            "no real person."
        )
    return text


def _grouped(charges: list[Charge], own: str) -> Iterator[dict[str, Any]]:
    """Yield consecutive charges that are alike as one entry. Adaptive clip norms give a range."""

    def likeness(charge: Charge) -> dict[str, Any]:
        release, ftrl = charge.release, dict(charge.release.ftrl or {})
        ftrl.pop("step", None)
        return {
            "kind": release.kind,
            "run": charge.run,
            "imported": charge.run != own,
            "mechanism": "ftrl" if ftrl else _MECHANISMS[release.kind],
            **{name: getattr(release, name) for name in ("sampling_rate", "noise_multiplier")},
            **{
                name: getattr(release, name)
                for name in ("extra_delta", "clipping", "estimator", "seeded")
            },
            "clip_norm": None if release.clipping == "adaptive" else release.clip_norm,
            **ftrl,
        }

    for shared, members in groupby(charges, likeness):
        norms = [charge.release.clip_norm for charge in members]
        yield shared | {"count": len(norms), "clip_norm": [min(norms), max(norms)]}


def _shared(run: StoredRun) -> dict[str, Any] | None:
    if run.settings.ledger is None or not Path(run.settings.ledger).is_file():
        return None
    shared = Ledger(run.settings.ledger)
    if not shared.covers(run.ledger):
        return None
    total = shared.guarantee(shared.cap.delta if shared.cap else run.guarantee.delta)
    cap = None if shared.cap is None else shared.cap.epsilon
    return {"releases": len(shared), **vars(total), "cap": cap}


def _assumptions(run: StoredRun, charges: list[Charge]) -> Iterator[str]:
    if any(charge.release.sampling_rate < 1 for charge in charges):
        yield "Who was sampled in each round stays secret."
    yield "The random numbers behind the noise and the sampling stay secret."
    counted = "at least one was counted in the data" if run.manifest.counted else "none was counted"
    yield f"The number of users and their total weight are public; {counted}."
    yield "One person has one id or device, and each update depends on their data alone."
    if "devices" in run.manifest.caveats:
        yield "Whether a device is online depends on no other user and on nobody's data."
    if "closed-early" in run.manifest.caveats:
        yield "Closing rounds early did not change who was online in later ones."
    if "public" in run.manifest.caveats:
        how = (
            "Some could not be checked by id"
            if "unnamed-public" in run.manifest.caveats
            else "Ids were checked"
        )
        yield f"Nothing of a private user's is in the public data. {how}."
    yield "Floating-point noise is close enough to Gaussian."


def _not_covered(run: StoredRun, shared: bool) -> Iterator[str]:
    if run.settings.ledger is not None and not shared:
        yield "The shared ledger's total: it is not here, or has lost some of this run's charges."
    yield "Held-out and validation users, and any other data that the model was scored on."
    if "public" in run.manifest.caveats:
        yield "Everyone in the public data."
    yield "Tuning, and other runs or forks on the same users that are not in this run's ledger."
    present = "This run has them" if run.folder.diagnostics.exists() else "This folder holds none"
    yield f"Diagnostics, which are exact. {present}."
    yield "Timing: how long rounds took, and when files were written."
    yield "The data behind a pretrained model, a vocabulary file or a Task's first weights."
