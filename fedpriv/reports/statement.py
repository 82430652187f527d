"""The privacy statement of a run. Its figures come from the ledger."""

import hashlib
import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from fedpriv.accounting.accountants import account, format_delta, format_epsilon, is_private
from fedpriv.accounting.caveats import mechanism_assumptions
from fedpriv.accounting.charge import Charge
from fedpriv.accounting.known_cohorts import known_cohorts_epsilon
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.privacy.release import ADD_OR_REMOVE, ZERO_OUT
from fedpriv.reports.runs import StoredRun
from fedpriv.runs.output.disclosures import run_caveats
from fedpriv.runs.store.scope import scoped_charges

_OTHER_DELTAS = (1e-3, 1e-5, 1e-7, 1e-9)
_OTHER_RELEASES = {"vocabulary": "set-union", "basis": "none"}
NEIGHBOURS = {
    ADD_OR_REMOVE: "one user, with all of their data, is added or removed",
    ZERO_OUT: (
        "one user's data are replaced by none, so that their updates are replaced by zeros, while "
        "who takes part when stays the same"
    ),
}


@dataclass(frozen=True, kw_only=True)
class Statement:
    """What a privacy officer signs off on. docs/guarantee.md explains each part."""

    run_id: str
    version: str  # of the fedpriv that made the statement
    model_sha256: str | None  # None in a folder that was shared without its model
    summary: str
    private: bool
    epsilon: float
    delta: float
    accountant: str
    unit: str
    neighbours: str
    seeded: bool
    caveats: list[str]
    caveat_notes: list[str]  # a sentence for each of those codes
    other_guarantees: list[dict[str, Any]]
    known_cohorts_epsilon: float
    known_cohorts_neighbours: str
    shared_ledger: dict[str, Any] | None
    shared_ledger_path: str | None  # as the run stored it; a copied project still names the old one
    releases: list[dict[str, Any]]
    trust_model: str
    assumptions: list[str]
    not_covered: list[str]


def make_statement(run: StoredRun) -> Statement:
    """Return the statement of everything that the run has been charged for so far."""
    spent, costs = run.guarantee, run.ledger.costs()
    charges = scoped_charges(run.manifest, run.folder, run.ledger)
    caveats, shared = run_caveats(run.manifest, run.ledger, run.folder), _shared_ledger(run)
    others = (account(costs, delta) for delta in _OTHER_DELTAS if delta != spent.delta)
    return Statement(
        run_id=run.manifest.id,
        version=version("fedpriv"),
        model_sha256=_sha256(run.folder.model),
        summary=_plain_words(spent.epsilon, spent.delta, run.constants.users, caveats),
        private=is_private(spent.epsilon),
        **vars(spent),
        unit=(
            "one user: everything on one enrolled device"
            if run.manifest.on_devices
            else "one user: all of the data under one user id"
        ),
        neighbours=NEIGHBOURS[run.privacy["neighbours"]],
        seeded="seeded" in caveats,
        caveats=list(caveats),
        caveat_notes=list(caveats.values()),
        other_guarantees=[vars(other) for other in others if other.epsilon < math.inf],
        known_cohorts_epsilon=(
            known_cohorts_epsilon(costs, spent.delta)
            if _bounds_known_cohorts(charges)
            else math.inf
        ),
        known_cohorts_neighbours=NEIGHBOURS[ZERO_OUT],
        shared_ledger=None if shared is None else asdict(_total(shared, spent.delta)),
        shared_ledger_path=run.settings.privacy.ledger,
        releases=list(_grouped(charges, run.manifest.id)),
        trust_model=(
            "The server is trusted. It sees each device's clipped update before adding the noise."
            if "devices" in caveats
            else "The machines that ran the simulation are trusted. They see the users' data."
        )
        + " The guarantee holds against anyone who sees every round's model.",
        assumptions=list(_assumptions(charges, caveats)),
        not_covered=list(_not_covered(run, caveats, shared)),
    )


def _bounds_known_cohorts(charges: list[Charge]) -> bool:
    return all(charge.mechanism.amplified_only_by_sampling for charge in charges)


def _sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain_words(epsilon: float, delta: float, users: int, caveats: Collection[str]) -> str:
    if epsilon == math.inf:
        return (
            "This model is NOT PRIVATE. Some of its training had no noise, or too little for any "
            "guarantee, so it may reveal what individual people contributed."
        )
    if not is_private(epsilon):
        return (
            f"This model is NOT PRIVATE. Its training had so little noise (ε = "
            f"{format_epsilon(epsilon)}) that it may reveal what individual people contributed."
        )
    rounded = float(format_epsilon(epsilon))
    factor = (
        f"{math.ceil(100 * math.exp(rounded)) / 100:,.2f}" if rounded < 14 else f"e^{rounded:g}"
    )
    if delta * users > 1:
        strength = "doubtful"
    elif rounded <= 1:
        strength = "strong"
    elif rounded <= 10:
        strength = "moderate"
    else:
        strength = "very weak"
    compared = (
        "with one person's data as it would be had that person taken part with no data"
        if "zero_out" in caveats
        else "with one person's data as without it"
    )
    text = (
        "Each person's influence on this model was limited, and then hidden in random noise. "
        f"Anything that someone could conclude from the model is at most {factor} times as likely "
        f"{compared}, give or take a chance of {format_delta(delta)}. "
        f"As a rule of thumb that is a {strength} guarantee (ε = {format_epsilon(epsilon)}; "
        "lower is stronger). The model can still learn what many people have in common."
    )
    if delta * users > 1:
        text += " The chance is above one in the number of users, so someone may be fully exposed."
    if "zero_out" in caveats:
        text += " That a person took part at all is not hidden, and ε does not cover removing them."
    if "held_out" in caveats:
        text += " Some of these people had no protection in an earlier run that this one builds on."
    if "seeded" in caveats:
        text += (
            " But training was SEEDED: its noise can be reproduced and subtracted, so it protects "
            "no real person."
        )
    return text


def _grouped(charges: list[Charge], own: str) -> Iterator[dict[str, Any]]:
    """Yield consecutive charges that are alike as one entry. Adaptive clip norms give a range."""

    def likeness(charge: Charge) -> dict[str, Any]:
        release = charge.release
        return {
            "kind": release.kind,
            "run": charge.run,
            "imported": charge.run != own,
            "mechanism": _OTHER_RELEASES.get(release.kind, release.mechanism),
            "sampling_rate": release.sampling_rate,
            "noise_multiplier": release.noise_multiplier,
            "extra_delta": release.extra_delta,
            "clipping": release.clipping,
            "estimator": release.estimator,
            "seeded": release.seeded,
            "clip_norm": None if release.clipping == "adaptive" else release.clip_norm,
            "neighbours": charge.mechanism.neighbours,
            "scope": None if charge.scope is None else asdict(charge.scope),
            **({"id": release.history[0]} if release.history else {}),
            **release.constants,
        }

    for shared, members in groupby(charges, likeness):
        norms = [charge.release.clip_norm for charge in members]
        yield shared | {"count": len(norms), "clip_norm": [min(norms), max(norms)]}


def _shared_ledger(run: StoredRun) -> Ledger | None:
    if run.settings.privacy.ledger is None or not Path(run.settings.privacy.ledger).is_file():
        return None
    shared = Ledger(run.settings.privacy.ledger)
    return shared if shared.covers(run.ledger) else None


def _total(shared: Ledger, delta: float) -> Total:
    return Total.of(shared, shared.cap.delta if shared.cap else delta)


def _assumptions(charges: list[Charge], caveats: Collection[str]) -> Iterator[str]:
    is_sampled = any(charge.release.sampling_rate < 1 for charge in charges)
    if is_sampled or not _bounds_known_cohorts(charges):
        yield "Who was sampled in each round stays secret."
    yield from mechanism_assumptions(charges)
    yield "The random numbers behind the noise and the sampling stay secret."
    counted = "none was counted"
    if "counted" in caveats:
        counted = "at least one was counted in the data"
    elif "unrecorded" in caveats:
        counted = "whether an earlier run counted them is unknown"
    yield f"The number of users and their total weight are public; {counted}."
    yield "One person has one id or device, and each update depends on their data alone."
    if "imported" in caveats:
        yield "This run's settings were not chosen from the results of the runs that it builds on."
    if "devices" in caveats:
        yield "Whether a device is online depends on no other user and on nobody's data."
    if "closed_early" in caveats:
        yield "Closing rounds early did not change who was online in later ones."
    if "public" in caveats:
        how = (
            "Some could not be checked by id" if "unnamed_public" in caveats else "Ids were checked"
        )
        yield f"Nothing of a private user's is in the public data. {how}."
    yield "Floating-point noise is close enough to Gaussian."


def _not_covered(run: StoredRun, caveats: Collection[str], shared: Ledger | None) -> Iterator[str]:
    if run.settings.privacy.ledger is not None and shared is None:
        yield "The shared ledger's total: it is not here, or has lost some of this run's charges."
    known = {charge.id for charge in run.ledger}
    if lost := sum(c.run == run.manifest.id and c.id not in known for c in shared or ()):
        yield (
            f"{lost:,} more releases of this run, which only the shared ledger lists: this folder "
            "is an older copy. Resuming the run takes them on."
        )
    yield "Held-out and validation users, and any other data that the model was scored on."
    if "public" in caveats:
        yield "Everyone in the public data."
    if "zero_out" in caveats and run.manifest.uses("min_tokens") and not run.manifest.on_devices:
        yield "Whether a user has enough words (--min-tokens) to take part at all."
    yield "Tuning, and other runs or forks on the same users that are not in this run's ledger."
    present = "Some were written" if "diagnostics" in caveats else "None is recorded"
    yield f"Diagnostics, which are exact. {present}."
    yield "Timing: how long rounds took, and when files were written."
    yield "The data behind a pretrained model, a vocabulary file or a Task's first weights."
