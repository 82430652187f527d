"""The privacy statement of a run. Its figures come from the ledger."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from fedpriv.accounting.accountants import (
    Guarantee,
    account,
)
from fedpriv.accounting.caveats import (
    MASKED,
    are_all_masked,
    common_neighbours,
    gives_privacy,
    is_void,
    mechanism_assumptions,
)
from fedpriv.accounting.charge import Charge
from fedpriv.accounting.detection import detection_rate
from fedpriv.accounting.known_cohorts import known_cohorts_epsilon
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.privacy.release import ZERO_OUT, Costs
from fedpriv.reports.markup import fill
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.statements import two_servers
from fedpriv.reports.statements.plain_words import Circumstances, plain_words
from fedpriv.reports.statements.statement_text import NEIGHBOURS, statement_sections, statement_text
from fedpriv.runs.output.disclosures import run_caveats
from fedpriv.runs.store.scope import scoped_charges, stored_scope
from fedpriv.versions import package_version

_OTHER_DELTAS = (1e-3, 1e-5, 1e-7, 1e-9)
_OTHER_RELEASES = {"vocabulary": "set-union", "word_pairs": "gaussian", "basis": "none"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Statement:
    """What a privacy officer signs off on. docs/guarantee.md explains each part."""

    run_id: str | None  # None for a ledger of several runs
    version: str  # of the fedpriv that made the statement
    model_sha256: str | None  # None for a ledger, or if neither the file nor its hash is there
    provenance: list[str]  # sentences on the code that trained, and on that hash
    summary: str
    data: str
    private: bool
    epsilon: float
    delta: float
    accountant: str
    detection_rate: float | None  # of any attacker at 1% false alarms, at most; None if not private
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
    bands: int | None  # of the last release; None unless that had banded noise
    trust_model: str
    assumptions: list[str]
    not_covered: list[str]
    server_sees_updates: bool = True  # false only if every release was aggregated with a helper
    # ε against the "server", the "helper" and "outsiders", where it holds against a server at all.
    epsilon_against: dict[str, float] | None = None
    who_sees_what: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        """Return a field by its key in `fedpriv statement --json`."""
        return vars(self)[key]

    def __repr__(self) -> str:
        return statement_text(self, "Privacy statement")

    def _repr_html_(self) -> str:
        sections = statement_sections(self)
        return fill(
            "cell.html", title="Privacy statement", lead=self.summary, table=None, sections=sections
        )


def make_statement(run: StoredRun) -> Statement:
    """Return the statement of everything that the run has been charged for so far."""
    charges = scoped_charges(run.manifest, run.folder, run.ledger)
    caveats, shared = run_caveats(run.manifest, run.ledger, run.folder), _shared_ledger(run)
    spent, own = run.guarantee, run.manifest.id
    holder = "all of the data under one user id"
    if run.manifest.on_devices:
        holder = "everything on one enrolled device"
    own_scope = stored_scope(run.manifest, run.folder)
    is_masked = are_all_masked([own_scope, *(charge.scope for charge in charges)])
    trust, trust_model = _trust(caveats, is_masked)
    about, identity = _circumstances(run, caveats, trust), run.identity
    fields = statement_fields(charges, run.ledger.costs(), spent, caveats, about, own)
    if identity.is_model_changed:
        fields["summary"] = f"{identity.describe_model()} {fields['summary']}"
    if is_masked:
        fields |= two_servers.parties(
            run.ledger.costs(),
            spent,
            run.manifest.helper,
            runs={own, *(charge.run for charge in charges)},
        )
    return Statement(
        **fields,
        run_id=own,
        model_sha256=identity.model_sha256,
        provenance=[
            f"The run was trained by {identity.describe_software()}.",
            identity.describe_model(),
        ],
        unit=unit(caveats, holder),
        shared_ledger=None if shared is None else asdict(_total(shared, spent.delta)),
        shared_ledger_path=run.settings.privacy.ledger,
        trust_model=trust_model,
        assumptions=list(assumptions(charges, caveats, "none was counted", shared or ())),
        not_covered=[*_not_covered_of_run(run, caveats, shared), *not_covered(caveats)],
    )


def statement_fields(
    charges: list[Charge],
    costs: Costs,
    spent: Guarantee,
    caveats: Mapping[str, str],
    about: Circumstances,
    own: str | None,
) -> dict[str, Any]:
    """Return what a statement derives from its charges. `own` is its run's id, if it has one."""
    others = (account(costs, delta) for delta in _OTHER_DELTAS if delta != spent.delta)
    private = gives_privacy(spent.epsilon, caveats)
    detection = detection_rate(costs, spent) if private else 1.0
    summary = plain_words(spent, detection, caveats, about)
    if not charges and own is None:
        summary = "Nothing has been charged to this ledger, so it vouches for no trained model."
    return {
        "version": package_version(),
        "summary": summary,
        "data": about.data,
        "private": private,
        "detection_rate": detection if private else None,
        **vars(spent),
        "neighbours": NEIGHBOURS[common_neighbours(charges)],
        "seeded": "seeded" in caveats,
        "caveats": list(caveats),
        "caveat_notes": list(caveats.values()),
        "other_guarantees": [vars(other) for other in others if other.epsilon < math.inf],
        "known_cohorts_epsilon": (
            known_cohorts_epsilon(costs, spent.delta)
            if _bounds_known_cohorts(charges)
            else math.inf
        ),
        "known_cohorts_neighbours": NEIGHBOURS[ZERO_OUT],
        "releases": list(_grouped(charges, own)),
        "bands": charges[-1].release.constants.get("bands") if charges else None,
    }


def unit(caveats: Collection[str], holder: str) -> str:
    """Return what is protected, where `holder` says which data are one user's."""
    if "partition" in caveats:
        return "one made-up user: the examples that a partition dealt to them, and no real person"
    return f"one user: {holder}"


def _bounds_known_cohorts(charges: list[Charge]) -> bool:
    return all(charge.mechanism.amplified_only_by_sampling for charge in charges)


def _trust(caveats: Collection[str], is_masked: bool) -> tuple[str, str]:
    """Return who has to be trusted: in plain words, and as the trust model."""
    if is_masked:
        return two_servers.trust(caveats), two_servers.TRUST_MODEL
    others = " The guarantee holds against anyone who sees every round's model."
    if "devices" in caveats:
        return (
            "It relies on the server, which saw each device's update before adding the noise, "
            "and must keep secret who took part in each round.",
            "The server is trusted. It sees each device's clipped update before adding the noise."
            + others,
        )
    return (
        "It does not hold against the machines that ran the simulation, which saw the data "
        "and who took part in each round.",
        "The machines that ran the simulation are trusted. They see the users' data." + others,
    )


def _circumstances(run: StoredRun, caveats: Collection[str], trust: str) -> Circumstances:
    users = run.constants.users
    people = "made-up users" if "partition" in caveats else "users"
    own = run.family.describe_training_data(run.settings)
    source = "on their own devices"
    if not run.manifest.on_devices:
        source = f"from {run.family.describe_source(run.settings)}"
    data = f"The model was trained on {own} of {users:,} {people}, {source}."
    if "public" in caveats:
        data += " It also learnt from public data, in which nobody is protected."
    if run.settings.privacy.helper and not run.manifest.on_devices:
        data += " The simulation added a helper's noise too, for which ε takes no credit."
    if run.projection:
        data += (
            f" It is a projection for {run.projection['users']:,} users, whose ε is not this "
            "model's."
        )
    return Circumstances(data=data, trust=trust, users=users)


def _grouped(charges: list[Charge], own: str | None) -> Iterator[dict[str, Any]]:
    """Yield consecutive charges that are alike as one entry. Adaptive clip norms give a range."""

    def likeness(charge: Charge) -> dict[str, Any]:
        release = charge.release
        return {
            "kind": release.kind,
            "run": charge.run,
            "imported": own not in (None, charge.run),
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
        releases = [charge.release for charge in members]
        norms = [release.clip_norm for release in releases]
        yield shared | {
            "count": len(releases),
            "prepaid": sum(release.sampling_rate == 0 for release in releases),
            "clip_norm": [min(norms), max(norms)],
        }


def _shared_ledger(run: StoredRun) -> Ledger | None:
    if run.settings.privacy.ledger is None or not Path(run.settings.privacy.ledger).is_file():
        return None
    shared = Ledger(run.settings.privacy.ledger)
    return shared if shared.covers(run.ledger) else None


def _total(shared: Ledger, delta: float) -> Total:
    return Total.of(shared, shared.cap.delta if shared.cap else delta)


def assumptions(
    charges: list[Charge], caveats: Collection[str], counted: str, shared: Iterable[Charge] = ()
) -> Iterator[str]:
    """Yield what ε rests on. `counted` is said of the constants if no caveat is about them.

    `shared` are the charges of a shared ledger whose total the statement gives too.
    """
    is_sampled = any(charge.release.sampling_rate < 1 for charge in charges)
    if is_sampled or not _bounds_known_cohorts(charges):
        yield "Who was sampled in each round stays secret."
    yield from mechanism_assumptions(charges)
    yield "The random numbers behind the noise and the sampling stay secret."
    if "counted" in caveats:
        counted = "at least one was counted in the data"
    elif "unrecorded" in caveats:
        counted = "whether an earlier run counted them is unknown"
    yield f"The number of users and their total weight are public; {counted}."
    if "partition" in caveats:
        yield (
            "The partition is fixed and the same in every run that ε includes, and each update "
            "depends on one made-up user's data alone."
        )
    else:
        yield "One person has one id or device, and each update depends on their data alone."
    if "imported" in caveats:
        yield "This run's settings were not chosen from the results of the runs that it builds on."
    if "devices" in caveats or MASKED in caveats:
        yield "Whether a device is online depends on no other user and on nobody's data."
    if MASKED in caveats:
        yield from two_servers.ASSUMPTIONS
    if "closed_early" in caveats:
        yield "Closing rounds early did not change who was online in later ones."
    if "public" in caveats:
        how = (
            "Some could not be checked by id" if "unnamed_public" in caveats else "Ids were checked"
        )
        yield f"Nothing of a private user's is in the public data. {how}."
    if "generated" in caveats:
        yield "The teacher's training data and its prompts are public."
    if "unnamed_test" in caveats:
        yield "No training user is in the test data, which could not be checked by id."
    quoted = [*charges, *shared]
    if not (quoted and all(charge.release.exact_noise for charge in quoted)):
        yield "Floating-point noise is close enough to Gaussian."


def _not_covered_of_run(
    run: StoredRun, caveats: Collection[str], shared: Ledger | None
) -> Iterator[str]:
    if run.settings.privacy.ledger is not None and shared is None:
        yield "The shared ledger's total: it is not here, or has lost some of this run's charges."
    known = {charge.id for charge in run.ledger}
    if lost := sum(c.run == run.manifest.id and c.id not in known for c in shared or ()):
        yield (
            f"{lost:,} more releases of this run, which only the shared ledger lists: this folder "
            "is an older copy. Resuming the run takes them on."
        )
    if "devices" in caveats or MASKED in caveats:
        yield (
            "Updates lost while the server or its network was overloaded. Whose update is lost "
            "then depends on who else took part."
        )
    if "zero_out" in caveats and run.manifest.uses("min_tokens") and not run.manifest.on_devices:
        yield "Whether a user has enough words (--min-tokens) to take part at all."


def not_covered(caveats: Collection[str]) -> Iterator[str]:
    """Yield what no ε of some charges with these caveats covers."""
    if MASKED in caveats:
        yield from two_servers.not_covered(caveats)
    yield "Held-out and validation users, and any other data that the model was scored on."
    if "public" in caveats:
        yield "Everyone in the public data."
    if "partition" in caveats:
        yield "Real people, since a partition may deal one person's examples to many users."
    if is_void(caveats):
        yield "Users who trained and are also in the test data."
    yield "Tuning, and other runs or forks on the same users that are not in this ledger."
    present = "Some were written" if "diagnostics" in caveats else "None is recorded"
    yield f"Diagnostics, which are exact. {present}."
    yield "Timing: how long rounds took, and when files were written."
    yield "The data behind a pretrained model, a vocabulary file or a Task's first weights."
