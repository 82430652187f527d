"""The small print of a run."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from fedpriv.accounting.accountants import MOST_PRIVATE_EPSILON, Guarantee, is_private
from fedpriv.accounting.caveats import (
    RECORDED,
    common_neighbours,
    find_caveats,
    gives_privacy,
    mechanism_titles,
)
from fedpriv.accounting.ledger import Ledger
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Distillation, Manifest
from fedpriv.runs.store.scope import scoped_charges, stored_scope
from fedpriv.runs.tasks.classification.sources import has_test_data

FILE_NAMES = (
    "The run folder and its reports list the data files by name. If those are users' ids, they "
    "reveal who took part; give the files' folder, or a pattern in quotes, instead."
)


def run_caveats(manifest: Manifest, ledger: Ledger, folder: RunFolder | None) -> dict[str, str]:
    """Return the code and the sentence of each caveat on a run's own ε."""
    charges = scoped_charges(manifest, folder, ledger)
    caveats = find_caveats(charges, stored_scope(manifest, folder))
    if "generated" in caveats:
        caveats["generated"] = _generated(manifest.distillations)
    if imported := sum(charge.run != manifest.id for charge in charges):
        caveats["imported"] = (
            f"ε includes {imported:,} releases from earlier runs. It assumes that this run's "
            "settings were not chosen from their results; a shared ledger's cap (--ledger-cap) "
            "holds without that."
        )
    if len(manifest.settings["data"]) > 1 and not manifest.on_devices:
        caveats["file_names"] = FILE_NAMES
    return caveats


def privacy_facts(
    manifest: Manifest, ledger: Ledger, folder: RunFolder | None, spent: Guarantee
) -> dict[str, Any]:
    """Return a run's guarantee with all that qualifies it, as the keys of a JSON object."""
    caveats = run_caveats(manifest, ledger, folder)
    return {
        **vars(spent),
        "private": gives_privacy(spent.epsilon, caveats),
        "neighbours": common_neighbours(ledger),
        "seeded": "seeded" in caveats,
        "caveats": list(caveats),
    }


def disclosures(
    manifest: Manifest, ledger: Ledger, folder: RunFolder | None, epsilon: float, *, evaluated: bool
) -> Iterator[str]:
    """Yield what a reader of the run's ε also needs to know."""
    settings, constants = manifest.run_settings, manifest.constants
    privacy = settings.privacy
    releases, caveats = [charge.release for charge in ledger], run_caveats(manifest, ledger, folder)
    if (cohort := constants.projected_users_per_round) and privacy.projected_users:
        yield (
            f"PROJECTION: this run stands for one with {cohort:,.0f} of "
            f"{privacy.projected_users:,} users a round, which was not made. Its scores forecast "
            "that run's; its own model has only its true ε."
        )
    if epsilon == math.inf:
        yield "NOT PRIVATE: a release behind this model had no noise, or δ is too small."
    elif not is_private(epsilon):
        yield f"NOT PRIVATE: an ε above {MOST_PRIVATE_EPSILON:g} promises nothing."
    yield from caveats.values()
    if privacy.schedule or privacy.clipping == "adaptive":
        yield "The clip norm and the noise changed during the run; the ledger has every round's."
    if settings.start.init_round is not None and privacy.ledger is None:
        yield "Other forks of the same run are not counted; one shared ledger would add them."
    if any(release.kind == "vocabulary" for release in releases):
        yield "ε and δ include the private vocabulary."
    histories = {charge.release.history[0]: charge for charge in ledger if charge.release.history}
    if len(histories) > 1:
        titles = mechanism_titles(histories.values())
        yield f"ε composes {len(histories)} {titles} mechanisms, each with its own secrets."
    if "devices" in caveats and any(
        c.release.sampling_rate < 1 or not c.mechanism.amplified_only_by_sampling for c in ledger
    ):
        yield "ε does not hold against anyone who saw the cohorts, as in the server's traffic."
    if privacy.helper and not manifest.on_devices:
        yield "This simulation added a helper's noise too, but masked nothing. ε is one server's."
    if constants.count_share is not None:
        yield "ε includes the noised counts of the updates that arrived."
    if any(release.kind == "basis" for release in releases):
        yield "The basis was computed from private users' exact updates."
    if "public" in caveats and privacy.ledger is not None:
        yield "The shared ledger's ε does not hold for public users, whatever other runs did."
    if constants.delta > 1 / constants.users:
        yield "δ is above 1 / users, which allows a whole user's data to be exposed."
    if evaluated and not manifest.uses("held_out"):
        yield "Whoever's data the task evaluates on is not protected."
    elif evaluated and manifest.uses("test_data") and has_test_data(settings):
        is_held_out = settings.holdout.held_out or settings.holdout.validation
        also = ", and those held out of the training data," if is_held_out else ""
        yield f"The users in the test data{also} are not protected."
    elif evaluated:
        scored = "validation and evaluation" if settings.holdout.validation else "evaluation"
        yield f"The users held out for {scored} are not protected."
    elif manifest.uses("held_out"):
        yield "Nothing was evaluated on held-out users."
    yield "Tuning and other runs on these users are not counted in this run's own ε."


def public_notes(
    caveats: Collection[str], distillations: Iterable[Distillation] = ()
) -> Iterator[str]:
    """Yield what is true of a model that public data went into, given a manifest's caveats."""
    if "public" in caveats:
        yield RECORDED["public"]
    if "unnamed-public" in caveats:
        yield RECORDED["unnamed_public"]
    if "generated" in caveats:
        yield _generated(distillations)


def _generated(distillations: Iterable[Distillation]) -> str:
    return " ".join([*map(str, distillations), RECORDED["generated"]])
